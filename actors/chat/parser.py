"""Turns the pieces of a choice's reply into reasoning, content and tool calls."""

from stepfuse.actors.chat.filters import StopMatcher, Stops, Trimmer, utf8_decoder
from stepfuse.actors.chat.tools.reader import CallReader
from stepfuse.actors.grammar.markers import Stage
from stepfuse.actors.grammar.state import Piece, Rules
from stepfuse.actors.types import ToolCall

Parsed = tuple[str, str, list[ToolCall]]
"""Reasoning, content and calls."""


class ReplyParser:
    """Stop strings apply to content alone, so that they can't break a call."""

    def __init__(
        self, rules: Rules, stops: Stops, drop_space: bool, calls: CallReader | None
    ) -> None:
        self.called = False
        self._rules, self._calls, self._drop_space = rules, calls, drop_space
        self._decoder, self._stops = utf8_decoder(), StopMatcher(stops)
        self._stops_on_space = stops.may_end_in_space  # it can't be held back
        self._tokens, self._reasoned = 0, False
        self._begin(rules.stages.first)

    @property
    def stopped(self) -> str | None:
        """The stop string that has come."""
        return self._stops.matched

    def feed(self, pieces: list[Piece]) -> Parsed:
        """Takes the pieces that one more token gave."""
        self._tokens += 1
        if len(pieces) == 1 and pieces[0][0] is self._stage is not Stage.CALLS:  # as most are
            return *self._sorted(self._text(self._rules.vocabulary.bytes_of(pieces[0][1]))), []
        return self._parsed(pieces)

    def flush(self, pieces: list[Piece]) -> Parsed:
        """Takes the last pieces, and gives all that was held back."""
        reasoning, content, _ = self._parsed(pieces)
        more = self._sorted(self._text(b"", final=True) + self._trimmer.flush())
        return reasoning + more[0], content + more[1] + self._stops.flush(), []

    def _parsed(self, pieces: list[Piece]) -> Parsed:
        texts, calls = [("", "")], []
        for stage, symbols in pieces:
            if stage is not self._stage:
                texts.append(self._sorted(self._text(b"", final=True)))
                # What a stop string might have begun with is content after all.
                texts.append(("", self._stops.flush()))
                self._begin(stage)
            if stage is not Stage.CALLS:
                texts.append(self._sorted(self._text(self._rules.vocabulary.bytes_of(symbols))))
            elif self._calls and not self.stopped:
                calls += self._calls.feed(symbols)
        self.called |= bool(calls)
        reasoning, content = map("".join, zip(*texts, strict=True))
        return reasoning, content, calls

    def _text(self, data: bytes, final: bool = False) -> str:
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._trimmer.feed(self._decoder.decode(data, final))

    def _sorted(self, text: str) -> tuple[str, str]:
        if self._stage is Stage.REASONING:
            return text, ""
        if self.stopped:
            return "", ""
        return "", self._stops.feed(text) if self._tokens > self._rules.min_tokens else text

    def _begin(self, stage: Stage) -> None:
        """Whitespace beside a marker belongs to the marker."""
        self._stage, rules = stage, self._rules
        if stage is Stage.REASONING:
            label = rules.vocabulary.decode(rules.stages.label)
            self._trimmer, self._reasoned = Trimmer(leading=True, trailing=True, prefix=label), True
            return
        may_end = bool(rules.stages.exits.get(stage)) and not self._stops_on_space
        free = not rules.content
        self._trimmer = Trimmer(leading=free and self._reasoned, trailing=free and may_end)
