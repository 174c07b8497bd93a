"""Keeps what a stream's reader has had, in memory that doesn't grow with the reply."""

import pickle
from collections.abc import Iterator

from stepfuse.actors.output import Output, joined
from stepfuse.actors.spool import Extent, Spool

# Outputs stay as objects until they take about this many bytes. Most replies end before that.
_RECENT_BYTES = 2**22
_LONG_BYTES = 2**18


class Transcript:
    """Each choice's outputs, in order."""

    def __init__(self, choices: int) -> None:
        self._recent: list[list[Output]] = [[] for _ in range(choices)]
        self._spooled: list[list[Extent]] = [[] for _ in range(choices)]
        self._spool = Spool()
        self._bytes = self._spooled_bytes = 0

    def __len__(self) -> int:
        return len(self._recent)

    @property
    def is_long(self) -> bool:
        """Going through it is too much work for the event loop."""
        return self._bytes > _LONG_BYTES

    def add(self, output: Output) -> None:
        self._recent[output.choice].append(output)
        self._bytes += output.size
        if self._bytes - self._spooled_bytes > _RECENT_BYTES:
            self._spooled_bytes = self._bytes
            for recent, spooled in zip(self._recent, self._spooled, strict=True):
                if recent:
                    spooled.append(self._spool.write(pickle.dumps(recent, 5)))
                    recent.clear()

    def of_choice(self, choice: int) -> Iterator[Output]:
        for extent in self._spooled[choice]:
            yield from pickle.loads(self._spool.read(extent))
        yield from self._recent[choice]

    def __iter__(self) -> Iterator[Output]:
        """One choice's after another's."""
        for choice in range(len(self)):
            yield from self.of_choice(choice)

    def whole_choices(self) -> Iterator[Output]:
        """Each choice's outputs as one, joined only when it is asked for."""
        return (joined(choice, self.of_choice(choice)) for choice in range(len(self)))
