"""Runs a model's chat template, as it is."""

import json
import re
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from stepfuse.actors.chat.messages import IMAGE, Turn
from stepfuse.config.errors import ConfigError, RequestError, loggable
from stepfuse.config.loading import is_inline_template, read_text

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
"""What templates use as a marker, such as `<|im_end|>` or `[TOOL_CALLS]`."""
QUESTION, THOUGHT = {"role": "user", "content": "probe question"}, "probe thought"
"""What the probes of a template ask, and what they have the assistant think."""


class Template:
    def __init__(self, tokenizer: Any, override: str | None, in_parts: bool) -> None:
        """`tokenizer` is mlx-lm's wrapper. `override` is a Jinja template, or a file with one.
        With `in_parts`, the template takes content as a list, even where it has no image."""
        self.tokenizer, self._in_parts = tokenizer, in_parts
        self.overridden = override is not None
        self.present: bool = tokenizer.has_chat_template or self.overridden
        if override is not None:
            inline = is_inline_template(override)
            tokenizer.chat_template = override if inline else read_text(Path(override).expanduser())
            tokenizer._chat_template = None  # some families have a renderer in Python
        named = tokenizer.chat_template or ""
        self.source = "".join(named.values()) if isinstance(named, dict) else str(named)
        # mlx-lm's wrapper turns thinking on, whatever a Jinja template's own default is.
        in_python = tokenizer._chat_template or tokenizer._thinking_kwarg != "enable_thinking"
        self._apply = (tokenizer if in_python else tokenizer._tokenizer).apply_chat_template
        self._no_tools: list[Any] | None = None
        if self.overridden and self.attempt([QUESTION], chat_template=THOUGHT) != THOUGHT:
            # The model's own code writes its prompts, and reads no template.
            from transformers import PreTrainedTokenizerBase

            self._apply = partial(PreTrainedTokenizerBase.apply_chat_template, tokenizer._tokenizer)
        if self.present and not self.attempt([QUESTION]):
            self._no_tools = []  # some templates loop over the tools without a test
        if self.present and QUESTION["content"] not in self.attempt([QUESTION]):
            # One that was made for images may find no text in a plain string.
            listed = QUESTION | {"content": _parts(QUESTION["content"])}
            self._in_parts |= QUESTION["content"] in self.attempt([listed])
        if self.overridden:
            try:
                self.render([QUESTION])
            except RequestError as error:
                raise ConfigError(f"model.chat_template: {error}") from None

    def render(self, turns: Sequence[Turn], tools: Sequence[Any] = (), **variables: Any) -> str:
        turns = [
            turn | {"content": _parts(turn["content"])}
            if self._in_parts or IMAGE in (turn.get("content") or "")
            else turn
            for turn in turns
        ]
        if tools and "<|/tool|>" in self.source and "'tools' in message" in self.source:
            turns = _with_tools_in_system(turns, tools)
        no_tools = [] if "documents" in variables else self._no_tools
        variables = {"add_generation_prompt": True, "tools": tools or no_tools} | variables
        try:
            return str(self._apply(turns, tokenize=False, **variables))
        except Exception as error:  # a template is a program, and can raise anything
            problem = "the chat template refused the messages"
            raise loggable(RequestError(f"{problem}: {error}", "messages"), problem) from None

    def attempt(self, turns: Sequence[Turn], tools: Sequence[Any] = (), **variables: Any) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            return self.render(turns, tools, **variables)
        except RequestError:
            return ""


def shared_start(first: str, second: str) -> str:
    """The text that both begin with, cut between tags and never inside one."""
    return "".join(_shared(_atoms(first), _atoms(second)))


def shared_end(first: str, second: str) -> str:
    """The text that both end with, cut between tags and never inside one."""
    return "".join(_shared(_atoms(first)[::-1], _atoms(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _atoms(text: str) -> list[str]:
    return re.findall(f"{TAG.pattern}|.", text, re.DOTALL)


def _with_tools_in_system(turns: Sequence[Turn], tools: Sequence[Any]) -> list[Turn]:
    """Phi-4-mini's template looks for the tools in the system message."""
    listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    if turns[0]["role"] == "system":
        return [turns[0] | {"tools": listed}, *turns[1:]]
    return [{"role": "system", "content": "", "tools": listed}, *turns]


def _parts(content: str | list[dict[str, str]]) -> list[dict[str, str]]:
    if not isinstance(content, str):
        return content
    parts: list[dict[str, str]] = []
    for text in content.split(IMAGE):
        parts += [*[{"type": "text", "text": text}] * bool(text), {"type": "image"}]
    return parts[:-1] or [{"type": "text", "text": ""}]
