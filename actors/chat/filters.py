"""Filters for text that comes piece by piece. What they give doesn't depend on the cuts."""

import codecs
from collections.abc import Sequence

from stepfuse.actors.grammar.markers import overlap_start


class StopMatcher:
    """Passes text through, holding back what may yet turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self.rest = ""
        """The text that is held back, or after a match, the text that followed it."""
        self._stops = stops

    def feed(self, text: str) -> str:
        if not self._stops:
            return text
        text = self.rest + text
        # The stop that is complete first wins, so the result doesn't depend on how text is cut.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start, self.matched = min(found)
            self.rest = text[end:]
            return text[:start]
        held = min(overlap_start(text, stop) for stop in self._stops)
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
