"""How a model writes tool calls, learnt by rendering probe calls through its chat template.

mlx-lm names a family's markers, and its parser must read back what we would write. Calls are
`start head NAME ... close (between NAME ... close)* tail`, with the arguments either as one JSON
object or as pairs of a key and a value.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Render = Callable[[list[dict[str, Any]], list[dict[str, Any]]], str]
"""Renders messages and tools."""

ANY_ID = "pr0beCall"
"""Stands for nine letters or digits, where a family has the model write an id for each call."""


class Joint(NamedTuple):
    """The text after a name or a value."""

    key: str
    """If an argument follows, up to its key, or up to the JSON object."""
    close: str
    """If the call is over."""


class Pairs(NamedTuple):
    before_json: str
    before_string: str
    after_string: Joint
    string_end: str | None
    """The beginning of `after_string`, which ends a bare string. None if strings are JSON too."""


class Syntax(NamedTuple):
    start: str
    head: str
    after_name: Joint
    after_json: Joint
    between: str | None
    """None if the template takes one call at a time."""
    tail: str
    compact: bool = False
    pairs: Pairs | None = None

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """All that follows `start`."""
        written = [name + self._arguments(arguments) for name, arguments in calls]
        return self.head + (self.between or "").join(written) + self.tail

    def _arguments(self, arguments: dict[str, Any]) -> str:
        def dump(value: Any) -> str:
            separators = (",", ":") if self.compact else None
            return json.dumps(value, ensure_ascii=False, separators=separators)

        if not self.pairs:
            return self.after_name.key + dump(arguments) + self.after_json.close
        text, joint = "", self.after_name
        for key, value in arguments.items():
            bare = isinstance(value, str) and self.pairs.string_end is not None
            text += joint.key + key
            text += (
                self.pairs.before_string + value if bare else self.pairs.before_json + dump(value)
            )
            joint = self.pairs.after_string if bare else self.after_json
        return text + joint.close


class Family(NamedTuple):
    """What mlx-lm knows of a model's tool calls."""

    start: str
    end: str
    parse: Callable[[str, Any], Any]


_NAME, _OTHER, _QUESTION = "probe_first", "probe_second", "probe question"
_TEXT, _NUMBER = "probe_text", 424242
_ARGUMENTS = {"a_key": _TEXT, "b_key": _NUMBER, "c_key": [{"x": "y", "z": True}], "d_key": _TEXT}
_TYPES = {"a_key": "string", "b_key": "integer", "c_key": "array", "d_key": "string"}
_SCHEMA = {"type": "object", "properties": {k: {"type": t} for k, t in _TYPES.items()}}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A probe.", "parameters": _SCHEMA},
    }
    for name in (_NAME, _OTHER)
]


def learn(render: Render, family: Family, ends: Sequence[str]) -> Syntax | None:
    """None if the template ignores tools, or calls don't fit. `ends` are the EOS tokens' names."""
    try:
        syntax = _Probe(render, family, ends).syntax()
        text = syntax.write([(_NAME, _ARGUMENTS)]).removesuffix(family.end)
        parsed = family.parse(text, _TOOLS)
        call = parsed[0] if isinstance(parsed, list) else parsed
        return syntax if (call["name"], call["arguments"]) == (_NAME, _ARGUMENTS) else None
    except Exception:  # a template or a parser may raise anything
        return None


class _Probe:
    def __init__(self, render: Render, family: Family, ends: Sequence[str]) -> None:
        self._render, self._family, self._ends = render, family, ends

    def syntax(self) -> Syntax:
        start, arguments = self._family.start, {"a_key": _TEXT, "b_key": _NUMBER}
        text = self._calls(arguments)
        for compact in (False, True):
            whole = json.dumps(arguments, separators=(",", ":") if compact else None)
            if whole in text:
                head, lead, _ = _cut(text, _NAME, whole)
                (close,), between, tail = self._endings([(arguments, whole)])
                return Syntax(
                    start, head, Joint(lead, ""), Joint("", close), between, tail, compact
                )
        number, last_string = str(_NUMBER), {"b_key": _NUMBER, "d_key": _TEXT}
        head, first, before_string, after_string, before_json, _ = _cut(
            text, _NAME, "a_key", _TEXT, "b_key", number
        )
        after_json = _cut(self._calls(last_string), number, "d_key")[1]
        closes, between, tail = self._endings(
            [({}, _NAME), (arguments, number), (last_string, _TEXT)]
        )
        string_joint = Joint(after_string, closes[2])
        end = None if before_string == before_json + '"' else _first_tag(_shared(*string_joint))
        pairs = Pairs(before_json, before_string, string_joint, end)
        compact = '"x":"y"' in self._calls(_ARGUMENTS)
        joints = Joint(first, closes[0]), Joint(after_json, closes[1])
        return Syntax(start, head, *joints, between, tail, compact, pairs)

    def _endings(
        self, cases: list[tuple[dict[str, Any], str]]
    ) -> tuple[list[str], str | None, str]:
        """The `close` after each case's last piece, and then `between` and `tail`."""
        finals = [_cut(self._calls(arguments), last)[1] for arguments, last in cases]
        try:
            text = self._calls(cases[0][0], {})
            onward = _cut(text, cases[0][1], _OTHER)[1]
        except Exception:
            return finals, None, ""
        shared = len(_shared(finals[0], onward))
        tail = finals[0][shared:]
        return [final.removesuffix(tail) for final in finals], onward[shared:], tail

    def _calls(self, *arguments: dict[str, Any]) -> str:
        """The rendering of a turn with these calls, after the first start marker."""
        calls = [
            {"id": ANY_ID, "type": "function", "function": {"name": name, "arguments": each}}
            for name, each in zip((_NAME, _OTHER), arguments, strict=False)
        ]
        question = {"role": "user", "content": _QUESTION}
        text = self._render(
            [question, {"role": "assistant", "content": "", "tool_calls": calls}], _TOOLS
        )
        before, _, text = _cut(text, _QUESTION, self._family.start)
        if _OTHER not in before:
            raise ValueError("the template doesn't show the tools")
        if end := self._family.end:
            return text[: text.rindex(end) + len(end)]
        return text[: min(text.index(name) for name in self._ends if name in text)]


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


def _shared(first: str, second: str) -> str:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differences, min(len(first), len(second)))]
