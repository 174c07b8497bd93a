"""The batch actor's hands: rows, their KV and the model. Only the device thread calls it."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import mlx.core as mx

from stepfuse.config.log import log
from stepfuse.runtime.arrays import OnDevice
from stepfuse.runtime.execution import Logits, Samples, span_of
from stepfuse.runtime.forward import Forward, Graph, Span
from stepfuse.runtime.kv.memory import Memory, Sequence
from stepfuse.runtime.kv.store import Store
from stepfuse.runtime.sampling import Sampler
from stepfuse.runtime.scheduler import Row, Scheduler, Work
from stepfuse.runtime.steps import MAX_PROPOSED, Close, Failure, Load, Open, Outcome, Report, Step


class Guess(NamedTuple):
    """The logits that follow a row's last sample, in case its next Step is just that token."""

    token: int
    logits: Logits


class Engine:
    def __init__(
        self,
        forward: Forward,
        stores: list[Store],
        memory: Memory,
        scheduler: Scheduler,
        sampler: Sampler,
        arrays: OnDevice,
    ) -> None:
        self._forward, self._stores, self._memory = forward, stores, memory
        self._scheduler, self._sampler, self._arrays = scheduler, sampler, arrays
        self._rows: dict[int, Row] = {}
        self._ahead: Graph | None = None
        self._totals: Counter[str] = Counter()

    def step(self, messages: Iterable[tuple[int, Open | Step | Close]]) -> Report:
        """Take in messages, run one forward, and answer the Steps that it completes."""
        answers: dict[int, Outcome | Failure] = {}
        for row_id, message in messages:
            if refusal := self._receive(row_id, message):
                answers[row_id] = refusal
        rows = list(self._rows.values())
        involved = self._scheduler.queue(rows)
        try:
            if work := self._scheduler.plan(rows):
                involved = [item.row for item in work]
                answers |= {row.id: outcome for row, outcome in self._execute(work).items()}
            elif involved:
                raise MemoryError("the step doesn't fit in memory.kv_budget")
            if not self._ahead:
                self._memory.relax()
        except Exception as error:
            self._recover(error)
            for row in involved:
                row.suspect = True
            if len(involved) == 1:
                involved[0].step = None
                answers[involved[0].id] = Failure(f"the forward failed: {error}")
        return Report(answers, any(row.step for row in rows), self.load())

    def run_ahead(self) -> None:
        """Finish launching the next forward. Called while the last report is being delivered."""
        graph, self._ahead = self._ahead, None
        try:
            if graph:
                mx.async_eval(graph.everything)
        except Exception as error:
            self._recover(error)

    def load(self) -> Load:
        return Load(
            rows=len(self._rows),
            kv_bytes=self._memory.budget.used,
            cached_prefixes=len(self._memory.prefixes),
            preemptions=self._scheduler.preemptions,
            **self._totals,
        )

    def reset(self) -> None:
        """Forget all KV and all totals."""
        self._forget()
        self._totals.clear()

    def _receive(self, row_id: int, message: Open | Step | Close) -> Failure | None:
        if isinstance(message, Open):
            self._rows[row_id] = Row(row_id, message, Sequence(self._stores, message.scope))
        elif isinstance(message, Close):
            sequence = self._rows.pop(row_id).sequence
            try:
                self._memory.publish(sequence)
                self._memory.release(sequence)
                self._memory.relax()
            except Exception as error:
                self._recover(error)
        else:
            row = self._rows[row_id]
            if fault := _fault(row, message):
                return Failure(f"a step {fault}")
            row.step = message
            row.sequence.tokens.extend(message.known)
            if row.ahead and message.known == (row.ahead.token,) and not message.proposed:
                row.sequence.length += 1
            else:
                row.ahead = None
        return None

    def _execute(self, work: list[Work]) -> dict[Row, Outcome]:
        # In the order of their slots, rows are sliced rather than gathered.
        work.sort(key=lambda item: (bool(item.row.ahead), item.known, _slot(item.row)))
        parts = self._logits(work)
        if not parts:
            return {}
        samples = Samples(self._sampler, self._arrays, parts)
        rows = [item.row for item in work]
        guesses = self._start_ahead(rows, samples) if self._may_run_ahead(work) else None
        outcomes = samples.collect()
        for at, (row, outcome) in enumerate(outcomes.items()):
            if guesses is not None:
                row.ahead = Guess(outcome.tokens[0], Logits(guesses, range(at, at + 1)))
            first = outcome.target_length - outcome.rejected_at == row.open.prompt_length
            if first and any(store.forgets for store in self._stores):
                self._memory.publish(row.sequence)
        return outcomes

    def _logits(self, work: list[Work]) -> list[tuple[Work, Logits]]:
        parts = []
        fresh = [(item, *span_of(item)) for item in work if not item.row.ahead]
        if fresh:
            tokens = mx.array([token for *_, own in fresh for token in own], mx.int32)
            graph = self._build([span for _, span, _ in fresh], tokens)
            (mx.eval if graph.logits is None else mx.async_eval)(graph.everything)
            at = 0
            for item, span, _ in fresh:
                span.sequence.length += item.known
                if span.wanted and graph.logits is not None:
                    parts.append((item, Logits(graph.logits, range(at, at + span.wanted))))
                    at += span.wanted
        for item in work[len(fresh) :]:
            parts.append((item, item.row.ahead.logits))
            item.row.ahead = None
        return parts

    def _may_run_ahead(self, work: list[Work]) -> bool:
        if len(work) < len(self._scheduler.queue(list(self._rows.values()))):
            return False  # a row that sat this forward out should be in the next
        return all(
            completes and row.step and row.step.ahead and not row.proposed
            for row, _, completes in work
        ) and all(self._memory.reserve(row.sequence, row.sequence.length + 1) for row, *_ in work)

    def _start_ahead(self, rows: list[Row], samples: Samples) -> mx.array | None:
        spans = [Span(row.sequence, 1, 1) for row in rows]
        self._ahead = self._build(spans, self._arrays.to_device(samples.tokens))
        # Enough to keep a GPU busy while this step's tokens are awaited and sent on.
        self._arrays.start(self._ahead.early)
        return self._ahead.logits

    def _build(self, spans: list[Span], tokens: mx.array) -> Graph:
        graph = self._forward.build(spans, tokens)
        self._totals.update(
            forwards=1,
            compiled_forwards=graph.compiled,
            forward_rows=len(spans),
            forward_tokens=len(tokens),
        )
        return graph

    def _recover(self, error: Exception) -> None:
        """A failed forward may have left anything in the KV, which is only a cache."""
        log.error("a forward failed; its rows run again one by one", exc_info=error)
        self._forget()

    def _forget(self) -> None:
        self._ahead = None
        for row in self._rows.values():
            self._scheduler.preempt(row)
        self._memory.clear()


def _slot(row: Row) -> tuple[int, int]:
    holding = row.sequence.holdings[0]
    return holding.shelf.width, holding.cells[0].index


def _fault(row: Row, step: Step) -> str | None:
    if row.step:
        return "came before the last one was answered"
    if not step.known:
        return "needs a known token"
    if len(step.proposed) > MAX_PROPOSED:
        return f"can't have more than {MAX_PROPOSED} proposals"
    if len(step.masks) not in (0, len(step.proposed) + 1):
        return "needs one mask for each sampled position, or none"
    if step.score >= len(step.known):
        return "can't score its first known token"
    if step.score and row.open.sampling.logprobs is None:
        return "can't score tokens in a row without logprobs"
    return None
