"""The batch actor: passes every row's steps to the engine, and its outcomes back to each row."""

import asyncio
import math
from collections import Counter, deque
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

import anyio
from anyio.streams.memory import MemoryObjectSendStream

from stepfuse.actors.metrics import Metrics
from stepfuse.config.errors import GenerationError, OverloadedError
from stepfuse.runtime.engine.loop import EngineLoop
from stepfuse.runtime.engine.messages import (
    Answer,
    Close,
    Costs,
    Draft,
    Drafted,
    EngineStats,
    Failure,
    Grant,
    Open,
    Outcome,
    Question,
    Report,
    Step,
)
from stepfuse.runtime.engine.thread import DeviceThread
from stepfuse.runtime.models.lora import Lora

if TYPE_CHECKING:
    from stepfuse.runtime.engine.core import Engine

Envelope = tuple[int, Question]
Mail = Envelope | Report | Exception
"""What comes to the batch actor: a row's message, the engine's report, or the engine's end."""

# The rows that were just answered stay together, unless none of them is heard from for this long.
_PATIENCE = 0.003
# Waking a row and writing to its client takes the event loop 100 to 200 µs, for one token or for
# ten, and the engine needs the same interpreter. So with many rows, bursts' outcomes go in groups.
_HOLD_PER_ROW, _LONGEST_HOLD = 0.0005, 0.15


class RowChannel:
    """A request actor's end of its row. Closing it frees the row."""

    def __init__(
        self, row_id: int, caller: str, inbox: MemoryObjectSendStream[Mail], costs: Costs
    ) -> None:
        self.sent = 0
        """How many of the row's tokens the engine has."""
        self.caller, self.costs = caller, costs
        # It never holds more outcomes than the row has granted.
        self._answers, self._received = anyio.create_memory_object_stream[list[Answer]](math.inf)
        self._id, self._inbox, self._open = row_id, inbox, True
        self._unread: deque[Answer] = deque()
        self._held: list[Answer] = []
        self._in_burst = False

    def send(self, message: Step | Grant | Draft) -> None:
        if self._open:
            self._inbox.send_nowait((self._id, message))

    async def outcome(self) -> Outcome:
        outcome = await self._receive()
        assert isinstance(outcome, Outcome)
        self.sent = outcome.target_length
        return outcome

    async def ask(self, step: Step) -> Outcome:
        self.send(step)
        return await self.outcome()

    async def draft(
        self, known: tuple[int, ...], count: int, mask: bytes | None
    ) -> tuple[int, ...]:
        self.send(Draft(known=known, count=count, mask=mask))
        return (await self._receive()).tokens

    def answer(self, answer: Answer, costs: Costs) -> bool:
        """Returns whether the answer is held for `release`, as those in mid-burst are."""
        self.costs, was_in_burst = costs, self._in_burst
        self._in_burst = isinstance(answer, Outcome) and answer.continues
        self._held.append(answer)
        if not (is_held := was_in_burst and self._in_burst):
            self.release()
        return is_held

    def release(self) -> None:
        held, self._held = self._held, []
        if held and self._open:
            self._answers.send_nowait(held)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._inbox.send_nowait((self._id, Close()))
            self._answers.close()
            self._received.close()

    async def _receive(self) -> Outcome | Drafted:
        if not self._unread:
            try:
                self._unread += await self._received.receive()
            except (anyio.EndOfStream, anyio.ClosedResourceError):
                raise GenerationError("the row is closed") from None
        answer = self._unread.popleft()
        if isinstance(answer, Failure):
            raise GenerationError(answer.reason)
        return answer


class BatchActor:
    def __init__(self, engine: "Engine", device: DeviceThread, capacity: int) -> None:
        self.stats, self._costs = EngineStats(), Costs()
        self.device, self.metrics = device, Metrics()
        self._engine, self._capacity = engine, capacity
        self._rows_by_caller: Counter[str] = Counter()
        self._rows: dict[int, RowChannel] = {}
        self._ids = count()
        self._unsent: list[Envelope] = []
        self._awaited: set[int] = set()
        self._reports = 0
        self._holding: dict[RowChannel, None] = {}
        self._released_at = 0.0
        # No send ever waits. A row has a step and a few grants on the way at most, and the engine
        # reports only on work that it was given.
        self._inbox, self._received = anyio.create_memory_object_stream[Mail](math.inf)

    def open(self, openings: list[Open], share: int | None) -> list[RowChannel]:
        """All of a request's rows, or none. Its caller may have `share` in all."""
        caller = openings[0].caller
        if share and self._rows_by_caller[caller] + len(openings) > share:
            raise OverloadedError(
                f"your queue is full: server.limits.queue_per_caller is {share} choices"
            )
        if len(self._rows) + len(openings) > self._capacity:
            raise OverloadedError(
                f"the queue is full: server.limits.queue is {self._capacity} choices"
            )
        rows = {next(self._ids): opening for opening in openings}
        for row_id, opening in rows.items():
            self._rows[row_id] = RowChannel(row_id, caller, self._inbox, self._costs)
            self._inbox.send_nowait((row_id, opening))
        self._rows_by_caller[caller] += len(rows)
        return [self._rows[row_id] for row_id in rows]

    async def keep_adapters(self, adapters: list[Lora]) -> None:
        await self.device.call(partial(self._engine.keep_adapters, adapters))

    async def run(self) -> None:
        """Passes on the steps that have come, as one group, while it delivers each report."""
        loop = asyncio.get_running_loop()
        engine = EngineLoop(self._engine, lambda mail: loop.call_soon_threadsafe(self._post, mail))
        self.device.run_loop(engine)
        try:
            while True:
                self._take(await self._received.receive())
                expected = bool(self._awaited)
                await self._gather()
                if self._unsent or expected:
                    messages, self._unsent = self._unsent, []
                    self.device.submit(partial(engine.receive, messages, self._reports))
        finally:
            self.device.run_loop(None)

    def close(self) -> None:
        for row in self._rows.values():
            row.close()
        self._inbox.close()
        self._received.close()

    def _post(self, mail: Report | Exception) -> None:
        with suppress(anyio.ClosedResourceError):
            self._inbox.send_nowait(mail)

    async def _gather(self) -> None:
        """Waits for the next steps of the awaited rows, so that they share a forward again."""
        if not self._awaited:
            return
        with anyio.move_on_after(_PATIENCE) as patience:
            while missing := len(self._awaited):
                self._take(await self._received.receive())
                if len(self._awaited) < missing:
                    patience.deadline = anyio.current_time() + _PATIENCE
        self._awaited.clear()

    def _take(self, first: Mail) -> None:
        """Takes this mail, and all that waits behind it."""
        waiting = range(self._received.statistics().current_buffer_used)
        for mail in (first, *(self._received.receive_nowait() for _ in waiting)):
            if isinstance(mail, tuple):
                self._unsent.append(mail)
                self._awaited.discard(mail[0])
                if isinstance(mail[1], Close):
                    self._forget(mail[0])
            elif isinstance(mail, Report):
                self._deliver(mail)
            else:
                raise mail

    def _deliver(self, report: Report) -> None:
        self.stats, self._costs, self._reports = report.stats, report.costs, self._reports + 1
        for shares in report.forwards:
            self.metrics.forward(shares)
        was_holding = bool(self._holding)
        for row_id, answer in report.answers.items():
            # The row may have closed meanwhile.
            if (row := self._rows.get(row_id)) and row.answer(answer, report.costs):
                self._holding[row] = None
        self._awaited.update(report.awaited)
        if self._holding and not was_holding:
            due = self._released_at + min(len(self._holding) * _HOLD_PER_ROW, _LONGEST_HOLD)
            if due > (loop := asyncio.get_running_loop()).time():
                loop.call_at(due, self._release)
            else:
                self._release()

    def _release(self) -> None:
        rows, self._holding = self._holding, {}
        self._released_at = asyncio.get_running_loop().time()
        for row in rows:
            row.release()

    def _forget(self, row_id: int) -> None:
        caller = self._rows.pop(row_id).caller
        self._rows_by_caller[caller] -= 1
        if not self._rows_by_caller[caller]:
            del self._rows_by_caller[caller]
