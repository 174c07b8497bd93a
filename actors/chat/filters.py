"""Filters for text that comes piece by piece. What they give doesn't depend on the cuts."""

import codecs
from collections.abc import Sequence

from ahocorasick import Automaton


class Stops:
    """A request's stop strings, with an Aho-Corasick automaton that finds them in one pass."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.may_end_in_space = any(stop[-1].isspace() for stop in stops)
        self.automaton = Automaton()
        for stop in stops:
            self.automaton.add_word(stop, stop)
        self.automaton.make_automaton()


class StopMatcher:
    """Passes text through, holding back what may yet turn out to begin a stop string."""

    def __init__(self, stops: Stops) -> None:
        self.matched: str | None = None
        self.rest = ""
        """The text that is held back, or after a match, the text that followed it."""
        self._stops = stops.automaton

    def feed(self, text: str) -> str:
        if not self._stops:
            return text
        text = self.rest + text
        # The stop that is complete first wins, so the result doesn't depend on how text is cut.
        # Of those that end together, the automaton gives the longest first.
        for last, stop in self._stops.iter(text):
            self.matched, self.rest = stop, text[last + 1 :]
            return text[: last + 1 - len(stop)]
        held = next(at for at in range(len(text) + 1) if self._stops.match(text[at:]))
        self.rest = text[held:]
        return text[:held]

    def flush(self) -> str:
        text, self.rest = "" if self.matched else self.rest, ""
        return text


class Trimmer:
    """Drops a `prefix` and `leading` whitespace, and holds `trailing` whitespace back."""

    def __init__(self, leading: bool, trailing: bool, prefix: str = "") -> None:
        self._leading, self._trailing, self._prefix = leading, trailing, prefix
        self._held = ""

    def feed(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if len(text) < len(self._prefix) and self._prefix.startswith(text):
            self._held = text
            return ""
        text, self._prefix = text.removeprefix(self._prefix), ""
        if self._leading:
            text = text.lstrip()
            self._leading = not text
        given = text.rstrip() if self._trailing else text
        self._held = text[len(given) :]
        return given

    def flush(self) -> str:
        return self._held


def utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")(errors="replace")
