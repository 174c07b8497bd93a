"""Learns a template's call syntax, by rendering probe calls and cutting out the fixed text."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from msgspec.structs import replace

from stepfuse.actors.chat.template import QUESTION, TAG, Template, shared_end, shared_start
from stepfuse.actors.chat.tools import families
from stepfuse.actors.chat.tools.syntax import ANY_ID, ANY_INDEX, Joint, Notation, Pairs, Syntax
from stepfuse.config.errors import RequestError

NAMES = _NAME, _OTHER = "probe_first", "probe_second"
_ANSWER = "probe answer"
_TEXT, _NUMBER = "probe_text", 424242
_SIMPLE = {"a_key": _TEXT, "b_key": _NUMBER}
_ARGUMENTS = _SIMPLE | {"c_key": [{"x": "y", "z": True}], "d_key": _TEXT}
_TYPES = {"a_key": "string", "b_key": "integer", "c_key": "array", "d_key": "string"}
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A probe."} for key, kind in _TYPES.items()},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A probe.", "parameters": _SCHEMA},
    }
    for name in NAMES
]


class CallStyle(NamedTuple):
    """What a template needs of the calls in a history."""

    arguments_as_text: bool = False
    named_ids: bool = False
    """An id is `functions.NAME:INDEX`, as Kimi's are."""

    def call(self, name: str, arguments: dict[str, Any], index: int, id: str) -> dict[str, Any]:
        given = json.dumps(arguments, ensure_ascii=False) if self.arguments_as_text else arguments
        id = f"functions.{name}:{index}" if self.named_ids else id
        return {"id": id, "type": "function", "function": {"name": name, "arguments": given}}


class Learnt(NamedTuple):
    syntax: Syntax | None
    """None if the template has none that we can follow."""
    style: CallStyle
    shows_tools: bool
    legacy: Syntax
    """The syntax of a checkpoint that records none."""


def learn(template: Template, ends: Sequence[str], reasoning_end: str) -> Learnt:
    """`ends` are the names of the EOS tokens."""
    parser, prompt = _mlx_lm_parser(template), template.attempt([QUESTION], TOOLS)
    shows_tools = all(name in prompt for name in NAMES)
    start = parser.tool_call_start if parser else ""
    for style in (CallStyle(), CallStyle(arguments_as_text=True), CallStyle(named_ids=True)):
        with suppress(ValueError, RequestError):
            probe = _Probe(template, style, ends, reasoning_end, start)
            exact = probe.syntax()
            followed = shows_tools and style == CallStyle() and _reads_back(parser, exact)
            syntax = families.with_variants(probe.generalised(exact), template.source)
            named = syntax.head.endswith("functions.") and ANY_INDEX in syntax.after_name.key
            legacy = exact if followed else families.HERMES
            return Learnt(syntax, style._replace(named_ids=named), shows_tools, legacy)
    described = families.described_in(prompt) if shows_tools else None
    return Learnt(described, CallStyle(), described is not None, families.HERMES)


def _mlx_lm_parser(template: Template) -> ModuleType | None:
    from mlx_lm.tokenizer_utils import _infer_tool_parser

    named = template.tokenizer.init_kwargs.get("tool_parser_type")
    name = _infer_tool_parser(template.tokenizer) if template.overridden else named
    return import_module(f"mlx_lm.tool_parsers.{name}") if name else None


def _reads_back(parser: ModuleType | None, syntax: Syntax) -> bool:
    """Checkpoints without a format used a template's syntax only if mlx-lm's parser agreed."""
    if not parser or parser.tool_call_start != syntax.start:
        return False
    text = syntax.write([(_NAME, _ARGUMENTS)]).removesuffix(parser.tool_call_end)
    try:
        parsed = parser.parse_tool_call(text, TOOLS)
        call = parsed[0] if isinstance(parsed, list) else parsed
        return bool((call["name"], call["arguments"]) == (_NAME, _ARGUMENTS))
    except Exception:  # a parser may raise anything
        return False


class _Probe:
    """Its methods raise ValueError where the rendering doesn't fit."""

    def __init__(
        self,
        template: Template,
        style: CallStyle,
        ends: Sequence[str],
        thought_end: str,
        start: str,
    ) -> None:
        self._template, self._style, self._ends = template, style, ends
        self._before, self._after = _cut(self._turn({"content": _ANSWER}), _ANSWER)
        opening = _cut(self._said(_SIMPLE), _NAME)[0]
        opening = (opening.rpartition(thought_end)[2] if thought_end else opening).lstrip()
        self._anchored = False
        if start and start in opening:
            self._start = start
        elif tag := TAG.match(opening):
            self._start = tag[0]
        else:
            words = re.split(r"[\[{]", opening)[0].rstrip()
            self._start, self._anchored = words or opening, not words
        if not self._start:
            raise ValueError("nothing marks a call")

    def syntax(self) -> Syntax:
        """With the probe's own numbers in it, and values in JSON."""
        text = self._calls(_SIMPLE)
        with suppress(ValueError):
            at = text.rindex("{", text.index(_NAME), text.index('"a_key"'))
            value, end = json.JSONDecoder().raw_decode(text, at)
            if value == _SIMPLE:
                return self._checked(self._with_json(text, text[at:end]))
        return self._checked(self._with_pairs(text))

    def generalised(self, exact: Syntax) -> Syntax:
        def counted(text: str) -> str:
            return re.sub(r"\b[01]\b", ANY_INDEX, text)

        return replace(
            exact,
            head=counted(exact.head),
            after_name=Joint(*map(counted, exact.after_name)),
            after_json=Joint(*map(counted, exact.after_json)),
            between=exact.between and counted(exact.between),
            notation=self._notation(exact),
        )

    def _checked(self, exact: Syntax) -> Syntax:
        def bare(text: str) -> str:
            return re.sub(r"[\s01]", "", text)

        calls = [_SIMPLE, {"b_key": _NUMBER, "d_key": _TEXT}][: 1 + (exact.between is not None)]
        if bare(exact.write(list(zip(NAMES, calls, strict=False)))) != bare(self._calls(*calls)):
            raise ValueError("the template writes other calls in another way")
        return exact

    def _with_json(self, text: str, whole: str) -> Syntax:
        head, lead, _ = _cut(text, _NAME, whole)
        (close,), between, tail = self._endings([(_SIMPLE, whole)])
        syntax = Syntax(self._start, head, Joint(lead, ""), Joint("", close), between, tail)
        return replace(
            syntax, compact=" " not in whole, indented="\n" in whole, anchored=self._anchored
        )

    def _with_pairs(self, text: str) -> Syntax:
        number, last_string = str(_NUMBER), {"b_key": _NUMBER, "d_key": _TEXT}
        head, first, before_string, after_string, before_json, _ = _cut(
            text, _NAME, "a_key", _TEXT, "b_key", number
        )
        after_json = _cut(self._calls(last_string), number, "d_key")[1]
        closes, between, tail = self._endings(
            [({}, _NAME), (_SIMPLE, number), (last_string, _TEXT)]
        )
        joint = Joint(after_string, closes[2])
        end = None if before_string == before_json + '"' else _first_tag(shared_start(*joint))
        if not (before_json and before_string):
            raise ValueError("nothing ends a key")
        pairs = Pairs(before_json, before_string, joint, end)
        compact = '"x":"y"' in self._calls(_ARGUMENTS)
        joints = Joint(first, closes[0]), Joint(after_json, closes[1])
        syntax = Syntax(self._start, head, *joints, between, tail, compact, pairs)
        return replace(syntax, anchored=self._anchored)

    def _notation(self, syntax: Syntax) -> Notation:
        if not syntax.pairs:
            return "json"
        text, quote = self._calls(_ARGUMENTS | {"b_key": True}), syntax.pairs.string_end
        if f"x:{quote}y{quote}" in text:
            return "marked"
        return "python" if "True" in text or syntax.after_name.key == "(" else "json"

    def _endings(
        self, cases: list[tuple[dict[str, Any], str]]
    ) -> tuple[list[str], str | None, str]:
        """The `close` after each case's last piece, and then `between` and `tail`."""
        finals = [_cut(self._calls(arguments), last)[1] for arguments, last in cases]
        try:
            onward = _cut(self._calls(cases[0][0], {}), cases[0][1], _OTHER)[1]
        except (ValueError, RequestError):
            return finals, None, ""
        shared = len(shared_start(finals[0], onward))
        tail = finals[0][shared:]
        return [final.removesuffix(tail) for final in finals], onward[shared:], tail

    def _calls(self, *arguments: dict[str, Any]) -> str:
        """The rendering of a turn with these calls, after the first start marker."""
        return _cut(self._said(*arguments), self._start)[1]

    def _said(self, *arguments: dict[str, Any]) -> str:
        """What a model would write in a turn with these calls."""
        named = enumerate(zip(NAMES, arguments, strict=False))
        calls = [self._style.call(name, each, at, ANY_ID) for at, (name, each) in named]
        text = self._turn({"content": "", "tool_calls": calls})
        text = text.removeprefix(shared_start(text, self._before))
        text = text.removesuffix(shared_end(text, self._after))
        named_at = text.index(_NAME)
        ends = [at for name in self._ends if (at := text.find(name, named_at)) >= 0]
        return text[: min(ends, default=None)].rstrip()

    def _turn(self, fields: dict[str, Any]) -> str:
        turns = [QUESTION, {"role": "assistant"} | fields]
        text = self._template.render(turns, TOOLS, add_generation_prompt=False)
        return _cut(text, QUESTION["content"])[1]


def _cut(text: str, *marks: str) -> list[str]:
    """The texts before, between and after `marks`."""
    pieces = []
    for mark in marks:
        piece, text = text.split(mark, 1)
        pieces.append(piece)
    return [*pieces, text]


def _first_tag(text: str) -> str:
    found = re.match(r"[^>]*>|.+", text, re.DOTALL)
    if not found:
        raise ValueError("nothing ends a string")
    return found[0]
