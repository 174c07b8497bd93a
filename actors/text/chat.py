"""Renders conversations with the model's chat template, and knows its markers."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from stepfuse.actors.grammar.markers import Marker
from stepfuse.actors.text.messages import IMAGE, turns_of
from stepfuse.actors.text.vocabulary import Vocabulary
from stepfuse.actors.tools import builtin
from stepfuse.actors.tools.syntax import Family, Syntax, learn
from stepfuse.config.errors import ConfigError, RequestError
from stepfuse.config.loading import read_text
from stepfuse.config.log import log

Reasoning = Literal["no", "may", "open"]
"""Whether a reply has none, may begin with some, or begins inside it."""

# Arguments of the renderer itself. A request must not set them, least of all its own template.
_RESERVED = {
    *("messages", "conversation", "chat_template", "tools", "documents", "tokenize", "padding"),
    *("add_generation_prompt", "continue_final_message", "truncation", "max_length", "self"),
    *("return_dict", "return_tensors", "return_assistant_tokens_mask", "tokenizer_kwargs"),
}


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, vocabulary: Vocabulary, override: str | None, in_parts: bool
    ) -> None:
        """`tokenizer` is mlx-lm's wrapper. `override` is a Jinja template, or a file with one.
        With `in_parts`, the template takes content as a list of texts and images."""
        self._tokenizer, self._vocabulary, self._in_parts = tokenizer, vocabulary, in_parts
        self.present = tokenizer.has_chat_template or override is not None
        if override is not None:
            inline = "{{" in override or "{%" in override
            tokenizer.chat_template = override if inline else read_text(Path(override).expanduser())
            tokenizer._chat_template = None  # some families have a renderer in Python
            try:
                self._apply([{"role": "user", "content": "Hello"}])
            except RequestError as error:
                raise ConfigError(f"model.chat_template: {error}") from None
        self.syntax = self._own_syntax(override is not None) or builtin.SYNTAX
        self.call_start = Marker(self.syntax.start, vocabulary)
        self.reasoning: tuple[Marker, Marker] | None = None
        if tokenizer.has_thinking:
            start, end = tokenizer.think_start, tokenizer.think_end
            self.reasoning = Marker(start, vocabulary), Marker(end, vocabulary)

    def render(
        self,
        messages: Any,
        tools: list[dict[str, Any]],
        kwargs: Mapping[str, Any],
        continues: bool = False,
    ) -> str:
        """With `continues`, the last message is the start of the reply."""
        if not self.present:
            problem = "the model has no chat template; send a prompt, or set model.chat_template"
            raise RequestError(problem, "messages")
        if reserved := sorted(_RESERVED & set(kwargs)):
            raise RequestError(
                f"chat_template_kwargs can't set {reserved[0]}", "chat_template_kwargs"
            )
        turns = turns_of(messages)
        try:
            turns, tools, kwargs = self._vocabulary.as_plain_text([turns, tools, dict(kwargs)])
        except RecursionError:
            raise RequestError("the request is nested too deeply", "messages") from None
        begun = turns.pop() if continues else {"role": "assistant", "content": ""}
        if (
            not turns
            or begun["role"] != "assistant"
            or begun.keys() & {"tool_calls", "reasoning_content"}
            or IMAGE in begun["content"]
        ):
            problem = "a reply can go on only from an assistant's text, after another message"
            raise RequestError(f"continue_final_message: {problem}", "continue_final_message")
        if self.syntax is builtin.SYNTAX:
            turns, tools = builtin.as_plain_turns(turns, tools, self._has_system_role), []
        prompt = self._apply(turns, add_generation_prompt=True, tools=tools or None, **kwargs)
        if begun["content"] and self.reasoning and self.reasoning_after(prompt) == "open":
            prompt += self.reasoning[1].text
        return prompt + str(begun["content"])

    def reasoning_after(self, prompt: str) -> Reasoning:
        if not self.reasoning or prompt.rstrip().endswith(self.reasoning[1].text):
            return "no"
        return "open" if prompt.rstrip().endswith(self.reasoning[0].text) else "may"

    def _apply(self, turns: list[dict[str, Any]], **kwargs: Any) -> str:
        if self._in_parts:
            turns = [turn | {"content": _parts(turn["content"])} for turn in turns]
        try:
            text: str = self._tokenizer.apply_chat_template(turns, tokenize=False, **kwargs)
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(
                f"the chat template refused the messages: {error}", "messages"
            ) from None
        return text

    @cached_property
    def _has_system_role(self) -> bool:
        with suppress(RequestError):
            turns = [{"role": "system", "content": "a probe"}, {"role": "user", "content": "Hello"}]
            return "a probe" in self._apply(turns)
        return False

    def _own_syntax(self, overridden: bool) -> Syntax | None:
        from mlx_lm.tokenizer_utils import _infer_tool_parser

        tokenizer, vocabulary = self._tokenizer, self._vocabulary
        named = tokenizer.init_kwargs.get("tool_parser_type")
        if not (name := _infer_tool_parser(tokenizer) if overridden else named):
            return None
        module = import_module(f"mlx_lm.tool_parsers.{name}")
        family = Family(module.tool_call_start, module.tool_call_end, module.parse_tool_call)
        ends = [vocabulary.spellings[token].decode(errors="replace") for token in vocabulary.eos]
        syntax = learn(lambda turns, tools: self._apply(turns, tools=tools), family, ends)
        if not syntax:
            log.warning(f"can't follow the template's {name} tool calls; using the built-in form")
        return syntax


def _parts(content: str) -> list[dict[str, str]]:
    parts: list[dict[str, str]] = []
    for text in content.split(IMAGE):
        parts += [*[{"type": "text", "text": text}] * bool(text), {"type": "image"}]
    return parts[:-1] or [{"type": "text", "text": ""}]
