"""Groups the wake-ups that carry tokens to readers, so that many rows cost few writes."""

import asyncio
from collections.abc import Callable

# Waking a row and writing to its client takes the event loop 100 to 200 µs, for one token or for
# ten, and the engine needs the same interpreter. So with many rows, tokens are written in groups.
_HOLD_PER_ROW, _LONGEST_HOLD = 0.0005, 0.15


class Pacer:
    """Holds wake-ups back and makes them together: the more rows run, the less often."""

    def __init__(self) -> None:
        self.rows = 1
        self._held: dict[Callable[[], None], None] = {}
        self._released_at = 0.0

    def hold(self, wake: Callable[[], None]) -> None:
        if not self._held:
            due = self._released_at + min(self.rows * _HOLD_PER_ROW, _LONGEST_HOLD)
            asyncio.get_running_loop().call_at(due, self._release)
        self._held[wake] = None

    def _release(self) -> None:
        held, self._held, self._released_at = self._held, {}, asyncio.get_running_loop().time()
        for wake in held:
            wake()
