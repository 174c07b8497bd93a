"""Holds one choice's deltas until the reader takes them, and tells its actor how many fit."""

import time
from collections.abc import Callable

import anyio

from stepfuse.actors.metrics import Metrics
from stepfuse.actors.types import Delta

# When this many of a choice's deltas are unread, its actor pauses and its row gives up its place.
BUFFER = 32


class ChoiceBuffer:
    def __init__(self, put: Callable[[Delta], None], metrics: Metrics, arrived: float) -> None:
        """`put` adds a delta to the queue that all of a stream's choices share."""
        self.free = BUFFER
        self._put, self._metrics = put, metrics
        self._latency, self._last = metrics.first_token, arrived
        self._freed: anyio.Event | None = None

    def add(self, deltas: list[Delta]) -> None:
        """Never waits, so one step's deltas may overfill it."""
        if deltas and deltas[0].tokens:
            self._latency.observe((now := time.monotonic()) - self._last)
            self._latency, self._last = self._metrics.inter_token, now
        self.free -= len(deltas)
        for delta in deltas:
            self._put(delta)

    def note_read(self) -> None:
        self.free += 1
        if self._freed and self.free > 0:
            self._freed.set()
            self._freed = None

    async def wait_for_room(self) -> None:
        if self.free <= 0:
            self._freed = anyio.Event()
            await self._freed.wait()
