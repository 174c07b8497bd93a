"""Holds a stream's outputs until the reader takes them, and tells each actor how many more fit."""

import asyncio
import time
from collections import deque

import anyio

from stepfuse.actors.metrics import Metrics
from stepfuse.actors.output import Output
from stepfuse.actors.pacing import Pacer

# When this many of a choice's outputs are unread, its actor pauses and its row gives up its place.
BUFFER = 32


class OutputQueue:
    """The unread outputs of all of a stream's choices, in order. Their buffers bound it."""

    def __init__(self) -> None:
        self.outputs: deque[Output] = deque()
        self.closed = False
        self._news = asyncio.Event()  # anyio's can't be cleared, and costs each wait a task switch

    def put(self, outputs: list[Output], pacer: Pacer | None) -> None:
        if outputs and not self.closed:
            self.outputs += outputs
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
        """Returns once it has an output or is closed, or when it is woken."""
        if not (self.outputs or self.closed):
            self._news.clear()
            await self._news.wait()

    def _announce(self) -> None:
        if self.outputs:  # a reader that wasn't waiting may have taken them
            self._news.set()


class ChoiceBuffer:
    """One choice's share of the queue."""

    def __init__(self, queue: OutputQueue, metrics: Metrics, arrived: float) -> None:
        self.free = BUFFER
        self.first_token_at: float | None = None
        self._queue, self._metrics = queue, metrics
        self._latency, self._last = metrics.first_token, arrived
        self._freed: anyio.Event | None = None

    def add(self, outputs: list[Output], pacer: Pacer | None = None) -> None:
        """Never waits, so one step's outputs may overfill it. No pacer delays the first token."""
        pacer = None if self._latency is self._metrics.first_token else pacer
        if outputs and outputs[0].tokens:
            self._latency.observe((now := time.monotonic()) - self._last)
            self._latency, self._last = self._metrics.inter_token, now
            self.first_token_at = self.first_token_at or now
        self.free -= len(outputs)
        self._queue.put(outputs, pacer)

    def note_read(self) -> None:
        self.free += 1
        if self._freed and self.free > 0:
            self._freed.set()
            self._freed = None

    async def wait_for_room(self) -> None:
        if self.free <= 0:
            self._freed = anyio.Event()
            await self._freed.wait()
