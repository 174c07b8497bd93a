"""Sorts a choice's tokens into reasoning, content and tool calls."""

from stepfuse.actors.grammar.guide import Part, Rules
from stepfuse.actors.grammar.markers import Marker
from stepfuse.actors.text.reply import StopMatcher, Trimmer, utf8_decoder
from stepfuse.actors.tools.reader import CallReader
from stepfuse.actors.types import ToolCall

Sorted = tuple[str, str, list[ToolCall]]
"""Reasoning, content and calls."""


class Sorter:
    """Stop strings apply to content alone, so that they can't break a call."""

    def __init__(
        self, rules: Rules, stops: tuple[str, ...], drop_space: bool, calls: CallReader | None
    ) -> None:
        self.called = False
        self._rules, self._calls, self._drop_space = rules, calls, drop_space
        self._decoder, self._stops = utf8_decoder(), StopMatcher(stops)
        self._stops_on_space = any(stop[-1].isspace() for stop in stops)  # it can't be held back
        self._part = Part.OPENING
        self._begin(Part.OPENING)

    @property
    def stopped(self) -> str | None:
        """The stop string that has come."""
        return self._stops.matched

    def feed(self, part: Part, token: int) -> Sorted:
        if part is not self._part:
            self._begin(part)
        vocabulary = self._rules.vocabulary
        if part is Part.CALLS and self._calls:
            calls = self._calls.feed(self._decoder.decode(vocabulary.spellings[token]))
            self.called |= bool(calls)
            return "", "", calls
        data = (vocabulary.spellings if token in self._marks else vocabulary.bytes)[token]
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._sorted(self._trimmer.feed(self._end.feed(self._decoder.decode(data))))

    def flush(self) -> Sorted:
        if self.stopped or self._part in (Part.CALL_START, Part.CALLS):
            return "", "", []
        rest = self._end.feed(self._decoder.decode(b"", final=True)) + self._end.flush()
        text = self._trimmer.feed(rest) + ("" if self._end.matched else self._trimmer.flush())
        reasoning, content, _ = self._sorted(text)
        return reasoning, content + self._stops.flush(), []

    def _sorted(self, text: str) -> Sorted:
        if self._part is Part.REASONING:
            return text, "", []
        # What a stop string might have begun with is content after all, once a call begins.
        return "", self._stops.feed(text) + (self._stops.flush() if self._end.matched else ""), []

    def _begin(self, part: Part) -> None:
        """Whitespace beside a marker belongs to the marker."""
        rules, after_reasoning = self._rules, self._part is Part.REASONING
        markers: tuple[Marker, ...] = ()
        if part is Part.REASONING and rules.reasoning:
            markers = rules.reasoning
            opening = "" if rules.reasoning_is_open else markers[0].text
            self._trimmer = Trimmer(leading=True, trailing=True, prefix=opening)
        else:
            if rules.call_start and (part is Part.CALL_START or not rules.content):
                markers = (rules.call_start,)
            self._trimmer = Trimmer(
                after_reasoning and not rules.content,
                trailing=bool(markers) and not self._stops_on_space,
            )
        self._part, self._end = part, StopMatcher([marker.text for marker in markers[-1:]])
        self._marks = {token for marker in markers for token in marker.tokens}
