"""Holds a stream's deltas until the reader takes them, and tells each actor how many more fit."""

import asyncio
import time
from collections import deque

import anyio

from stepfuse.actors.metrics import Metrics
from stepfuse.actors.pacing import Pacer
from stepfuse.actors.types import Delta

# When this many of a choice's deltas are unread, its actor pauses and its row gives up its place.
BUFFER = 32


class DeltaQueue:
    """The unread deltas of all of a stream's choices, in order. Their buffers bound it."""

    def __init__(self) -> None:
        self.deltas: deque[Delta] = deque()
        self.closed = False
        self._news = asyncio.Event()  # anyio's can't be cleared, and costs each wait a task switch

    def put(self, deltas: list[Delta], pacer: Pacer | None) -> None:
        if deltas and not self.closed:
            self.deltas += deltas
            if pacer:
                pacer.hold(self._announce)
            else:
                self._news.set()

    def close(self) -> None:
        self.closed = True
        self.wake()

    def wake(self) -> None:
        self._news.set()

    async def wait(self) -> None:
        """Returns once it has a delta or is closed, or when it is woken."""
        if not (self.deltas or self.closed):
            self._news.clear()
            await self._news.wait()

    def _announce(self) -> None:
        if self.deltas:  # a reader that wasn't waiting may have taken them
            self._news.set()


class ChoiceBuffer:
    """One choice's share of the queue."""

    def __init__(self, queue: DeltaQueue, metrics: Metrics, arrived: float) -> None:
        self.free = BUFFER
        self._queue, self._metrics = queue, metrics
        self._latency, self._last = metrics.first_token, arrived
        self._freed: anyio.Event | None = None

    def add(self, deltas: list[Delta], pacer: Pacer | None = None) -> None:
        """Never waits, so one step's deltas may overfill it. No pacer delays the first token."""
        pacer = None if self._latency is self._metrics.first_token else pacer
        if deltas and deltas[0].tokens:
            self._latency.observe((now := time.monotonic()) - self._last)
            self._latency, self._last = self._metrics.inter_token, now
        self.free -= len(deltas)
        self._queue.put(deltas, pacer)

    def note_read(self) -> None:
        self.free += 1
        if self._freed and self.free > 0:
            self._freed.set()
            self._freed = None

    async def wait_for_room(self) -> None:
        if self.free <= 0:
            self._freed = anyio.Event()
            await self._freed.wait()
