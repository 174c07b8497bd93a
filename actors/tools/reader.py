"""Reads calls as they are written, and gives their arguments as JSON, piece by piece.

The text has passed the calls' grammar, so it is known to be well formed.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping
from typing import TypeVar

from stepfuse.actors.text.reply import overlap_start
from stepfuse.actors.tools.parameters import LONGEST_SCALAR, Parameter, Signature
from stepfuse.actors.tools.syntax import ANY_ID, Joint, Syntax
from stepfuse.actors.types import ToolCall

T = TypeVar("T")
_Reading = Generator[None, None, T]
"""It yields when it needs more text."""


class CallReader:
    def __init__(
        self, syntax: Syntax, signatures: list[Signature], name_call: Callable[[int], str]
    ) -> None:
        self._syntax, self._signatures, self._name_call = syntax, signatures, name_call
        self._text, self._index = "", -1
        self._found: list[ToolCall] = []
        self._reading = self._calls()

    def feed(self, text: str) -> list[ToolCall]:
        self._text += text
        next(self._reading, None)
        found, self._found = self._found, []
        return found

    def _calls(self) -> _Reading[None]:
        syntax, lead = self._syntax, self._syntax.head
        while True:
            yield from self._skip(lead)
            # What follows a name begins with a character that no name has, but may be the last.
            names = {s.name + syntax.after_name.key[:1]: s for s in self._signatures}
            names |= {
                s.name + syntax.after_name.close[:1]: s for s in self._signatures if syntax.pairs
            }
            signature = names[(yield from self._peek(names))]
            yield from self._skip(signature.name)
            self._index += 1
            self._found.append(ToolCall(self._index, self._name_call(self._index), signature.name))
            if syntax.pairs:
                yield from self._pairs(signature)
            else:
                yield from self._skip(syntax.after_name.key)
                yield from self._json()
                yield from self._skip(syntax.after_json.close)
            if syntax.between is None:
                return
            lead = syntax.between
            yield from self._peek({lead: None})

    def _pairs(self, signature: Signature) -> _Reading[None]:
        syntax, pairs = self._syntax, self._syntax.pairs
        assert pairs
        joint: Joint = syntax.after_name
        opening = "{"
        while True:
            ways: dict[str, tuple[Parameter, bool] | None] = {joint.close: None}
            for parameter in signature.parameters:
                key = joint.key + parameter.name
                ways |= {key + pairs.before_json: (parameter, False)} if parameter.schema else {}
                ways |= {key + pairs.before_string: (parameter, True)} if parameter.bare else {}
            literal = yield from self._peek(ways)
            yield from self._skip(literal)
            if not (way := ways[literal]):
                self._give("{}" if opening == "{" else "}")
                return
            parameter, bare = way
            self._give(f"{opening}{json.dumps(parameter.name, ensure_ascii=False)}: ")
            opening = ", "
            while not self._text:
                yield
            if bare and pairs.string_end and self._text[0] not in parameter.opens:
                yield from self._bare(pairs.string_end, parameter.scalars)
                joint = pairs.after_string
            else:
                yield from self._json()
                joint = syntax.after_json

    def _bare(self, end: str, scalars: str) -> _Reading[None]:
        while scalars and end not in self._text and len(self._text) < LONGEST_SCALAR + len(end):
            yield
        if scalars and re.match(f"({scalars}){re.escape(end)}", self._text):
            self._give(self._take(self._text.index(end)))
            return
        self._give('"')
        while True:
            over = end in self._text
            size = self._text.index(end) if over else overlap_start(self._text, end)
            self._give(json.dumps(self._take(size), ensure_ascii=False)[1:-1] + '"' * over)
            if over:
                return
            yield

    def _json(self) -> _Reading[None]:
        depth, quoted, escaped = 0, False, False
        while True:
            for at, character in enumerate(self._text):
                if quoted:
                    quoted = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                elif character in '"[{':
                    quoted, depth = character == '"', depth + (character != '"')
                elif depth:
                    depth -= character in "]}"
                elif character.isalnum() or character in "+-.":
                    continue
                else:  # a number or a word has ended
                    self._give(self._take(at))
                    return
                if not depth and not quoted:
                    self._give(self._take(at + 1))
                    return
            self._give(self._take(len(self._text)))
            yield

    def _peek(self, literals: Mapping[str, object]) -> _Reading[str]:
        """The longest of them that comes next, as soon as no longer one can."""
        while True:
            possible = [literal for literal in literals if _agree(literal, self._text)]
            if possible and len(longest := max(possible, key=len)) <= len(self._text):
                return longest
            yield

    def _skip(self, literal: str) -> _Reading[None]:
        while len(self._text) < len(literal):
            yield
        self._take(len(literal))

    def _take(self, size: int) -> str:
        taken, self._text = self._text[:size], self._text[size:]
        return taken

    def _give(self, arguments: str) -> None:
        if arguments:
            self._found.append(ToolCall(self._index, arguments=arguments))


def _agree(literal: str, text: str) -> bool:
    literal = literal.partition(ANY_ID)[0]
    return text.startswith(literal) or literal.startswith(text)
