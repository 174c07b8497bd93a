"""Reads calls as they are written, and gives their arguments as JSON, piece by piece.

The text is in symbols (see `Vocabulary.symbols`). It has passed the calls' grammar, so it is known
to be well formed.
"""

import json
import re
from collections.abc import Callable, Collection, Generator, Sequence
from typing import TypeVar

from stepfuse.actors.chat.filters import utf8_decoder
from stepfuse.actors.chat.tools.grammar import Parameter, Signature
from stepfuse.actors.chat.tools.strings import LONGEST_SCALAR, PYTHON_WORDS
from stepfuse.actors.chat.tools.syntax import ANY_ID, ANY_INDEX, BLANK, Pairs, Syntax, fixed_start
from stepfuse.actors.grammar.markers import overlap_start
from stepfuse.actors.types import ToolCall
from stepfuse.actors.vocabulary import Vocabulary

T = TypeVar("T")
_Reading = Generator[None, None, T]
"""It yields when it needs more text."""
_WORD = re.compile(r"[-+.0-9a-zA-Z]*")
_ESCAPES = {"\\'": "'", "\\x": "\\u00", '"': '\\"'}
"""What JSON has for the parts of a Python string that it lacks."""


class CallReader:
    def __init__(
        self,
        syntax: Syntax,
        signatures: list[Signature],
        vocabulary: Vocabulary,
        name_call: Callable[[int], str],
    ) -> None:
        self._syntax, self._signatures, self._name_call = syntax, signatures, name_call
        self._vocabulary, self._symbols = vocabulary, vocabulary.symbols_of
        self._text, self._index, self._decoder = "", -1, utf8_decoder()
        self._found: list[ToolCall] = []
        self._reading = self._calls()

    def feed(self, symbols: str) -> list[ToolCall]:
        self._text += symbols
        next(self._reading, None)
        found, self._found = self._found, []
        return found

    def _calls(self) -> _Reading[None]:
        syntax, lead = self._syntax, self._syntax.head
        leads = syntax.after_name if syntax.pairs else (syntax.after_name.key, *syntax.other_leads)
        # What follows a name begins with a symbol that no name has, but may be the last.
        nexts = {self._symbols(text)[:1] for text in leads}
        names = {self._symbols(s.name) + after: s for s in self._signatures for after in nexts}
        while True:
            yield from self._skip(lead)
            signature = names[(yield from self._peek(names))]
            yield from self._skip(signature.name)
            self._index += 1
            self._found.append(ToolCall(self._index, self._name_call(self._index), signature.name))
            if syntax.pairs:
                yield from self._pairs(syntax.pairs, signature.parameters)
            else:
                yield from self._skip_one_of(leads)
                yield from self._value()
                yield from self._skip(syntax.after_json.close)
            if syntax.between is None:
                return
            lead = syntax.between
            yield from self._peek([self._symbols(fixed_start(lead))])

    def _pairs(self, pairs: Pairs, parameters: dict[str | None, Parameter]) -> _Reading[None]:
        joint, opening = self._syntax.after_name, "{"
        befores = (pairs.before_json, pairs.before_string)
        keys = {self._symbols(n + b): n for n in parameters if n is not None for b in befores}
        while (yield from self._skip_one_of(joint)) == joint.key:
            if name := keys.get((yield from self._peek(keys, or_none=None in parameters))):
                key = self._take(len(self._symbols(name)))
            else:
                key = yield from self._until(self._symbols(pairs.before_json)[0])
            parameter = parameters.get(name, Parameter(bare=False))
            before = yield from self._skip_one_of(befores[: 1 + parameter.bare])
            self._give(f"{opening}{json.dumps(key, ensure_ascii=False)}: ")
            first = yield from self._next()
            if parameter.bare and before == pairs.before_string and first not in parameter.opens:
                yield from self._bare(pairs.string_ends, parameter.scalars)
                joint, opening = pairs.after_string, ", "
            else:
                yield from self._value()
                joint, opening = self._syntax.after_json, ", "
        self._give("{}" if opening == "{" else "}")

    def _bare(self, stops: Sequence[str], scalars: str = "") -> _Reading[None]:
        """A string with no escapes, up to the first of `stops`."""
        ends = list(map(self._symbols, stops))

        def found() -> int | None:
            return min((at for end in ends if (at := self._text.find(end)) >= 0), default=None)

        while scalars and found() is None and len(self._text) < LONGEST_SCALAR + len(ends[0]):
            yield
        if scalars and (size := found()) and re.fullmatch(scalars, self._text[:size]):
            word = self._take(size)
            self._give(PYTHON_WORDS.get(word, word))
            return
        self._give('"')
        while (size := found()) is None:
            text = self._take(min(overlap_start(self._text, end) for end in ends))
            self._give(json.dumps(text, ensure_ascii=False)[1:-1])
            yield
        self._give(json.dumps(self._take(size), ensure_ascii=False)[1:])

    def _value(self) -> _Reading[None]:
        """One value, in any of the notations."""
        pairs, nesting, wants_key = self._syntax.pairs, [], False
        quote = pairs.string_end if pairs and self._syntax.notation == "marked" else None
        while True:
            first = yield from self._next()
            if first in "[{,: \t\n":
                nesting += [first] if first in "[{" else []
                wants_key = nesting[-1:] == ["{"] and (
                    first in "{," or (wants_key and first != ":")
                )
                self._give(self._take(1))
                continue
            if first in "]}":
                del nesting[-1:]
                self._give(self._take(1))
            elif first in "\"'":
                yield from self._quoted(self._take(1))
            elif quote and first == self._symbols(quote)[0]:
                yield from self._skip(quote)
                yield from self._bare([quote])
                yield from self._skip(quote)
            elif wants_key:
                self._give(json.dumps((yield from self._until(":")), ensure_ascii=False))
            else:
                yield from self._word()
            if not nesting:
                return

    def _quoted(self, quote: str) -> _Reading[None]:
        plain = re.compile(rf'[^{quote}"\\]+|\\.|["{quote}]', re.DOTALL)
        self._give('"')
        while True:
            while not (piece := plain.match(self._text)):
                yield
            text = self._take(piece.end())
            self._give('"' if text == quote else _ESCAPES.get(text, text))
            if text == quote:
                return

    def _word(self) -> _Reading[None]:
        """A number, a boolean or null."""
        if word := next((word for word in PYTHON_WORDS if word[0] == self._text[0]), None):
            yield from self._skip(word)
            self._give(PYTHON_WORDS[word])
            return
        self._give(self._take(1))
        while True:
            yield from self._next()
            run = _WORD.match(self._text)
            self._give(self._take(run.end() if run else 0))
            if self._text:
                return

    def _next(self) -> _Reading[str]:
        while not self._text:
            yield
        return self._text[0]

    def _until(self, symbol: str) -> _Reading[str]:
        while symbol not in self._text:
            yield
        return self._take(self._text.index(symbol))

    def _peek(self, literals: Collection[str], or_none: bool = False) -> _Reading[str]:
        """The longest of them that comes next, as soon as no longer one can."""
        while True:
            text = self._text
            possible = [each for each in literals if text.startswith(each) or each.startswith(text)]
            longest = max(possible, key=len, default="")
            if (possible or or_none) and len(longest) <= len(text):
                return longest
            yield

    def _skip_one_of(self, texts: Sequence[str]) -> _Reading[str]:
        by_start = {self._symbols(fixed_start(text)): text for text in texts}
        found = by_start[(yield from self._peek(by_start))]
        yield from self._skip(found)
        return found

    def _skip(self, text: str) -> _Reading[None]:
        for part in BLANK.split(text):
            while part == ANY_INDEX and (yield from self._next()) in "0123456789":
                self._take(1)
            size = {ANY_INDEX: 0, ANY_ID: 9}.get(part, len(self._symbols(part)))
            while len(self._text) < size:
                yield
            self._take(size)

    def _take(self, size: int) -> str:
        taken, self._text = self._text[:size], self._text[size:]
        return taken

    def _give(self, symbols: str) -> None:
        if arguments := self._decoder.decode(self._vocabulary.bytes_of(symbols)):
            self._found.append(ToolCall(self._index, arguments=arguments))
