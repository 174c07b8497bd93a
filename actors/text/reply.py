"""Turns a choice's bytes into text as they come, and ends it at a stop string."""

import codecs
from collections.abc import Sequence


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
        held = min(_overlap_start(text, stop) for stop in self._stops)
        self.rest = text[held:]
        return text[:held]

    def flush(self) -> str:
        text, self.rest = "" if self.matched else self.rest, ""
        return text


def _overlap_start(text: str, stop: str) -> int:
    at = max(len(text) - len(stop), -1)
    while (at := text.find(stop[0], at + 1)) >= 0:
        if stop.startswith(text[at:]):
            return at
    return len(text)


class ReplyText:
    def __init__(self, stops: Sequence[str], drop_leading_space: bool) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopMatcher(stops)
        self._drop_space = drop_leading_space

    @property
    def stopped(self) -> bool:
        return self._stops.matched is not None

    def feed(self, data: bytes) -> str:
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._stops.feed(self._decoder.decode(data))

    def flush(self) -> str:
        if self.stopped:
            return ""
        return self._stops.feed(self._decoder.decode(b"", final=True)) + self._stops.flush()
