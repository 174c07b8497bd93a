"""Checks chat messages, and renders them with the model's template."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jinja2
import msgspec
from msgspec import Struct

from stepfuse.actors.checks import checked
from stepfuse.actors.text.vocabulary import Vocabulary
from stepfuse.config.errors import ConfigError, RequestError
from stepfuse.config.loading import read_text

# Arguments of the renderer itself. A request must not set them, least of all its own template.
_RESERVED = {
    *("messages", "conversation", "chat_template", "tools", "documents", "tokenize", "padding"),
    *("add_generation_prompt", "continue_final_message", "truncation", "max_length", "self"),
    *("return_dict", "return_tensors", "return_assistant_tokens_mask", "tokenizer_kwargs"),
}


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None
    audio: Any = None


class ChatTemplate:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, override: str | None) -> None:
        """`tokenizer` is mlx-lm's wrapper. `override` is a Jinja template, or a file with one."""
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self.present = tokenizer.has_chat_template or override is not None
        if override is not None:
            inline = "{{" in override or "{%" in override
            tokenizer.chat_template = override if inline else read_text(Path(override).expanduser())
            tokenizer._chat_template = None  # some families have a renderer in Python
            try:
                self.render([{"role": "user", "content": "Hello"}], {})
            except RequestError as error:
                raise ConfigError(f"model.chat_template: {error}") from None

    def render(self, messages: Any, kwargs: Mapping[str, Any]) -> str:
        if not self.present:
            problem = "the model has no chat template; send a prompt, or set model.chat_template"
            raise RequestError(problem, "messages")
        if reserved := sorted(_RESERVED & set(kwargs)):
            raise RequestError(
                f"chat_template_kwargs can't set {reserved[0]}", "chat_template_kwargs"
            )
        parsed = checked(messages, list[_Message], "messages")
        if not parsed:
            raise RequestError("messages: needs at least one message", "messages")
        turns = [_turn(message, f"messages[{at}]") for at, message in enumerate(parsed)]
        turns, kwargs = self._vocabulary.as_plain_text([turns, dict(kwargs)])
        try:
            text: str = self._tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, **kwargs
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise RequestError(
                f"the chat template refused the messages: {error}", "messages"
            ) from None
        return text


def _turn(message: _Message, where: str) -> dict[str, Any]:
    for name in ("tool_calls", "function_call", "audio"):
        if getattr(message, name):
            raise RequestError(f"{where}.{name} is not supported", f"{where}.{name}")
    content = message.refusal if message.content is None else message.content
    if content is None and message.role != "assistant":
        raise RequestError(f"{where}.content: is required", f"{where}.content")
    if isinstance(content, list):
        content = "\n".join(
            _text(part, f"{where}.content[{at}]") for at, part in enumerate(content)
        )
    turn = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content or "",
    }
    return turn | ({"name": message.name} if message.name else {})


def _text(part: _Part, where: str) -> str:
    if part.type not in ("text", "refusal"):
        raise RequestError(f"{where}: this model takes text only, and not {part.type}", where)
    text: str | None = msgspec.structs.asdict(part)[part.type]
    if text is None:
        raise RequestError(f"{where}.{part.type}: is required", f"{where}.{part.type}")
    return text
