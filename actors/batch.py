"""The batch actor: passes every row's steps to its model's engine, and the outcomes back."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

import msgspec
import structlog
from anyio.lowlevel import checkpoint

from stepfuse.actors.mailbox import Mailbox
from stepfuse.actors.metrics import Metrics
from stepfuse.actors.pacing import Pacer
from stepfuse.config.errors import GenerationError, OverloadedError, RanksLost, UnavailableError
from stepfuse.config.log import log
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
    Pooled,
    Prefill,
    Question,
    Report,
    Step,
)
from stepfuse.runtime.engine.thread import DeviceThread

RowMessage = tuple[int, Question]
Mail = RowMessage | Report | Exception
"""What comes to the batch actor: a row's message, the engine's report, or the engine's end."""

# The rows that were just answered stay together, unless none of them is heard from for this long.
_PATIENCE = 0.003
_SECONDS_BETWEEN_PREFILL_LOGS = 5.0


class RowChannel:
    """A request actor's end of its row. Closing it frees the row."""

    def __init__(
        self,
        row_id: int,
        caller: str,
        inbox: Mailbox[Mail],
        costs: Costs,
        pacer: Pacer,
        request_id: object,
    ) -> None:
        self.sent = 0
        """How many of the row's tokens the engine has."""
        self.caller, self.costs, self.pacer = caller, costs, pacer
        self.began: float | None = None
        """When the engine first worked on it."""
        self._request_id, self._logged = request_id, (0.0, 0)
        # It never holds more outcomes than the row has granted.
        self._answers = Mailbox[list[Answer]]()
        self._id, self._inbox = row_id, inbox
        self._unread: deque[Answer] = deque()
        self._held: list[Answer] = []
        self._in_burst = False

    def send(self, message: Step | Grant | Draft) -> None:
        if not self._answers.closed:
            self._inbox.send((self._id, message))

    async def outcome(self) -> Outcome:
        outcome = await self._receive()
        assert isinstance(outcome, Outcome)
        self.sent = outcome.target_length
        return outcome

    async def pooled(self) -> Pooled:
        answer = await self._receive()
        assert isinstance(answer, Pooled)
        return answer

    async def ask(self, step: Step) -> Outcome:
        self.send(step)
        return await self.outcome()

    async def draft(
        self, known: tuple[int, ...], count: int, mask: bytes | None
    ) -> tuple[int, ...]:
        self.send(Draft(known=known, count=count, mask=mask))
        answer = await self._receive()
        assert isinstance(answer, Drafted)
        return answer.tokens

    def answer(self, answer: Answer, costs: Costs) -> None:
        """Passes it to the actor at once, unless it is from the middle of a burst."""
        self.costs, was_in_burst = costs, self._in_burst
        self._in_burst = isinstance(answer, Outcome) and answer.continues
        self._held.append(answer)
        if not (was_in_burst and self._in_burst):
            self._release()
        elif len(self._held) == 1:
            self.pacer.hold(self._release)

    def note_progress(self, prefill: Prefill) -> None:
        """Logs every few seconds how far a long prefill has come."""
        now, (then, done_then) = time.monotonic(), self._logged
        if self.began is None or prefill.done < done_then:  # or it was preempted
            self.began, self._logged = prefill.began, (now, prefill.done)
        elif now - then >= _SECONDS_BETWEEN_PREFILL_LOGS and prefill.done < prefill.total:
            self._logged, speed = (now, prefill.done), (prefill.done - done_then) / (now - then)
            log.info(
                "prefilling",
                request_id=self._request_id,
                tokens=prefill.done,
                of=prefill.total,
                tokens_per_second=round(speed),
            )

    def close(self) -> None:
        if not self._answers.closed:
            self._inbox.send((self._id, Close()))
            self._answers.close()

    def _release(self) -> None:
        held, self._held = self._held, []
        if held:
            self._answers.send(held)

    async def _receive(self) -> Outcome | Drafted | Pooled:
        if not self._unread:
            for answers in await self._answers.receive():
                self._unread += answers
            if not self._unread:
                raise GenerationError("the row is closed")
        answer = self._unread.popleft()
        if isinstance(answer, Failure):
            raise (UnavailableError if answer.may_pass else GenerationError)(answer.reason)
        return answer


class BatchActor:
    def __init__(self, device: DeviceThread, capacity: int) -> None:
        loop = asyncio.get_running_loop()
        self._call_soon, self._clock = loop.call_soon_threadsafe, loop.time
        self.engines = EngineLoop(self._post)
        """Only the device thread calls it."""
        self.device, self.metrics, self._capacity = device, Metrics(), capacity
        self._stats: dict[str, EngineStats] = {}
        self.on_memory_short: Callable[[int], None] = lambda _: None
        """Called when a row has found no room beside other models."""
        self._costs: dict[str, Costs] = {}
        self._rows_by_caller: Counter[str] = Counter()
        self._rows: dict[int, RowChannel] = {}
        self._ids = count()
        self._unsent: list[RowMessage] = []
        self._awaited: set[int] = set()
        self._engine_waits = False
        self._reports = 0
        self._pacer = Pacer()
        # No send ever waits. A row has a step and a few grants on the way at most, and the engine
        # reports only on work that it was given.
        self._inbox = Mailbox[Mail]()

    @property
    def stats(self) -> EngineStats:
        """Summed over all models."""
        each = map(msgspec.structs.astuple, self._stats.values())
        totals = map(sum, zip(*each, strict=True))
        return EngineStats(**dict(zip(EngineStats.__struct_fields__, totals, strict=False)))

    def stats_of(self, model: str) -> EngineStats:
        return self._stats.get(model, EngineStats())

    def open(self, openings: list[Open], max_choices: int | None) -> list[RowChannel]:
        """All of a request's rows, or none. Its caller may have `max_choices` in all."""
        caller, costs = openings[0].caller, self._costs.get(openings[0].model, Costs())
        if max_choices and self._rows_by_caller[caller] + len(openings) > max_choices:
            raise OverloadedError(
                f"your queue is full: server.limits.queue_per_caller is {max_choices} choices"
            )
        if len(self._rows) + len(openings) > self._capacity:
            raise OverloadedError(
                f"the queue is full: server.limits.queue is {self._capacity} choices"
            )
        rows = {next(self._ids): opening for opening in openings}
        request_id = structlog.contextvars.get_contextvars().get("request_id", openings[0].request)
        for row_id, opening in rows.items():
            self._rows[row_id] = RowChannel(
                row_id, caller, self._inbox, costs, self._pacer, request_id
            )
            self._inbox.send((row_id, opening))
        self._rows_by_caller[caller] += len(rows)
        return [self._rows[row_id] for row_id in rows]

    async def run(self) -> None:
        """Passes on the steps that have come, as one group, while it delivers each report."""
        self.device.run_loop(self.engines)
        try:
            while mail := await self._inbox.receive():
                self._take(mail)
                await self._gather()
                if self._unsent or self._engine_waits:
                    self._engine_waits = False
                    messages, self._unsent = self._unsent, []
                    self.device.submit(partial(self.engines.receive, messages, self._reports))
        finally:
            self.device.run_loop(None)

    def lose_ranks(self, error: RanksLost) -> None:
        """Ends it with that error, even if the device thread is stuck. Any thread may call it."""
        self._post(error)
        self.device.abandon(error)

    def close(self) -> None:
        for row in self._rows.values():
            row.close()
        self._inbox.close()

    def _post(self, mail: Mail) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            self._call_soon(self._inbox.send, mail)

    async def _gather(self) -> None:
        """Waits for the next steps of the awaited rows, so that they share a forward again."""
        deadline = self._clock() + _PATIENCE
        while (missing := len(self._awaited)) and self._clock() < deadline:
            self._take(await self._inbox.receive(deadline))
            if len(self._awaited) < missing:
                deadline = self._clock() + _PATIENCE
        if self._awaited:
            # The time may have gone to pooled masks, whose rows are two turns from sending.
            await checkpoint()
            await checkpoint()
            self._take(self._inbox.receive_nowait())
        self._awaited.clear()

    def _take(self, received: list[Mail]) -> None:
        for mail in received:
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
        self._reports += 1
        self._stats[report.model], self._costs[report.model] = report.stats, report.costs
        if report.weights_in_way:
            self.on_memory_short(report.weights_in_way)
        for shares in report.forwards:
            self.metrics.forward(shares, report.model)
        if isinstance(next(iter(report.answers.values()), None), Outcome):
            self._pacer.rows = report.costs.rows
        self._engine_waits |= bool(report.awaited)
        for row_id, prefill in report.prefills.items():
            if row := self._rows.get(row_id):
                row.note_progress(prefill)
        for row_id, answer in report.answers.items():
            if row := self._rows.get(row_id):  # it may have closed meanwhile
                row.answer(answer, report.costs)
        self._awaited.update(filter(self._rows.__contains__, report.awaited))

    def _forget(self, row_id: int) -> None:
        caller = self._rows.pop(row_id).caller
        self._rows_by_caller[caller] -= 1
        if not self._rows_by_caller[caller]:
            del self._rows_by_caller[caller]
