"""The batch actor: takes steps from every row, has them fused into a forward, and answers each."""

import asyncio
from collections import Counter
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

import anyio
from anyio.streams.memory import MemoryObjectSendStream

from stepfuse.actors.metrics import Metrics
from stepfuse.config.errors import GenerationError, OverloadedError
from stepfuse.runtime.backends import startup
from stepfuse.runtime.engine.messages import (
    Answer,
    Close,
    Costs,
    Draft,
    Drafted,
    EngineStats,
    Failure,
    Open,
    Outcome,
    Question,
    Step,
)
from stepfuse.runtime.engine.thread import DeviceThread
from stepfuse.runtime.models.lora import Lora

if TYPE_CHECKING:
    from stepfuse.runtime.engine.core import Engine

Envelope = tuple[int, Question]

# The rows that were just answered stay together, unless none of them is heard from for this long.
_PATIENCE = 0.003
# Taking memory back from the system is slow, so a pause between two turns of a chat keeps it.
IDLE_SECONDS = 30
_CLOSED = Failure("the row is closed")


class RowChannel:
    """A request actor's end of its row. Closing it frees the row."""

    def __init__(
        self, row_id: int, caller: str, inbox: MemoryObjectSendStream[Envelope], costs: Costs
    ) -> None:
        self.sent = 0
        """How many of the row's tokens the engine has."""
        self.caller, self.costs = caller, costs
        # A row has one question out at a time. A future answers it at less cost than a stream.
        self._answer: asyncio.Future[Answer] | None = None
        self._id, self._inbox, self._open = row_id, inbox, True

    async def ask(self, step: Step) -> Outcome:
        outcome = await self._exchange(step)
        assert isinstance(outcome, Outcome)
        self.sent = outcome.target_length
        return outcome

    async def draft(
        self, known: tuple[int, ...], count: int, mask: bytes | None
    ) -> tuple[int, ...]:
        return (await self._exchange(Draft(known=known, count=count, mask=mask))).tokens

    def answer(self, answer: Answer, costs: Costs) -> bool:
        """Whether anyone still waited for it."""
        if not self._answer or self._answer.done():
            return False
        self.costs = costs
        self._answer.set_result(answer)
        return True

    def close(self) -> None:
        if self._open:
            self._open = False
            self._inbox.send_nowait((self._id, Close()))
            self.answer(_CLOSED, self.costs)

    async def _exchange(self, question: Step | Draft) -> Outcome | Drafted:
        answer: Answer = _CLOSED
        if self._open:
            self._answer = asyncio.get_running_loop().create_future()
            self._inbox.send_nowait((self._id, question))
            answer = await self._answer
        if isinstance(answer, Failure):
            raise GenerationError(answer.reason)
        return answer


class BatchActor:
    def __init__(self, engine: "Engine", device: DeviceThread, capacity: int) -> None:
        self.stats, self._costs = EngineStats(), Costs()
        self.device, self.metrics = device, Metrics()
        self._engine, self._capacity = engine, capacity
        self._held: Counter[str] = Counter()
        self._rows: dict[int, RowChannel] = {}
        self._ids = count()
        # A row has at most an Open, a Step and a Close on the way, so no send ever waits.
        self._inbox, self._received = anyio.create_memory_object_stream[Envelope](3 * capacity)

    def open(self, openings: list[Open], share: int | None) -> list[RowChannel]:
        """All of a request's rows, or none. Its caller may have `share` in all."""
        caller = openings[0].caller
        if share and self._held[caller] + len(openings) > share:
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
        self._held[caller] += len(rows)
        return [self._rows[row_id] for row_id in rows]

    async def keep_adapters(self, adapters: list[Lora]) -> None:
        await self.device.call(partial(self._engine.keep_adapters, adapters))

    async def run(self) -> None:
        answered: set[int] = set()
        busy = False
        while True:
            messages = await self._gather(answered, busy)
            step = partial(self._engine.step, messages)
            report = await self.device.call(step, then=self._engine.run_ahead)
            self.stats, self._costs, busy = report.stats, report.costs, report.busy
            if report.shares:
                self.metrics.forward(report.shares)
            answered = {
                row
                for row, answer in report.answers.items()
                # One that closed in the same breath as it asked is gone.
                if row in self._rows and self._rows[row].answer(answer, report.costs)
            }

    def close(self) -> None:
        for row in self._rows.values():
            row.close()
        self._inbox.close()
        self._received.close()

    async def _gather(self, awaited: set[int], busy: bool) -> list[Envelope]:
        messages: list[Envelope] = []

        def take(envelope: Envelope) -> None:
            messages.append(envelope)
            awaited.discard(envelope[0])
            if isinstance(envelope[1], Close):
                caller = self._rows.pop(envelope[0]).caller
                self._held[caller] -= 1
                if not self._held[caller]:
                    del self._held[caller]

        def take_waiting() -> None:
            for _ in range(self._received.statistics().current_buffer_used):
                take(self._received.receive_nowait())

        with anyio.move_on_after(_PATIENCE) as patience:
            while missing := len(awaited):
                take(await self._received.receive())
                take_waiting()
                if len(awaited) < missing:
                    patience.deadline = anyio.current_time() + _PATIENCE
        take_waiting()
        if not messages and not busy:
            with anyio.move_on_after(None if self._rows else IDLE_SECONDS):
                take(await self._received.receive())
            if not messages:
                await self.device.call(startup.give_back_memory)
                take(await self._received.receive())
            take_waiting()
        return messages
