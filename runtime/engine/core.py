"""The batch actor's hands: rows, their KV and the model. Only the device thread calls it."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import mlx.core as mx
from msgspec.structs import replace

from stepfuse.config.log import log
from stepfuse.config.presets import Composition
from stepfuse.runtime.cache.manager import KVCacheManager
from stepfuse.runtime.cache.staged import StagedStore
from stepfuse.runtime.engine.drafting import SCOPE, DraftState
from stepfuse.runtime.engine.execution import Logits, Samples, span_of
from stepfuse.runtime.engine.messages import (
    MAX_PROPOSED,
    Answer,
    Close,
    Costs,
    Draft,
    Drafted,
    EngineStats,
    Failure,
    MaskedSpan,
    Open,
    Outcome,
    Question,
    Report,
    Share,
    Step,
)
from stepfuse.runtime.engine.runner import ModelRunner
from stepfuse.runtime.engine.scheduler import Row, Work
from stepfuse.runtime.models.images import stamp
from stepfuse.runtime.models.lora import Lora
from stepfuse.runtime.models.packed import ForwardOutput, Span
from stepfuse.runtime.sampling.arrays import OnDevice
from stepfuse.runtime.sampling.sampler import Sampler


class Guess(NamedTuple):
    """The logits that follow a row's last sample, in case its next Step is just that token."""

    token: int
    logits: Logits


class Engine:
    def __init__(
        self,
        runners: list[ModelRunner],
        composition: Composition,
        memory: KVCacheManager,
        sampler: Sampler,
        arrays: OnDevice,
    ) -> None:
        self.runners, self._target, self._drafter = runners, runners[0], runners[-1]
        self._composition, self.memory = composition, memory
        self._sampler, self._arrays = sampler, arrays
        self._draft_states: dict[int, DraftState] = {}
        self._ahead: ForwardOutput | None = None
        self._totals: Counter[str] = Counter()
        self._drafts_in_turn = self._queued = 0
        self._last_rows, self._spent_ahead = 1, 0.0

    def step(self, messages: Iterable[tuple[int, Question]]) -> Report:
        """Take in messages, run one forward, and answer the questions that it completes."""
        answers: dict[int, Answer] = {}
        for row_id, message in messages:
            if (at_once := self._receive(row_id, message)) is not None:
                answers[row_id] = at_once
        runner = self._next_runner()
        rows = list(runner.rows.values())
        involved = runner.scheduler.queue(rows)
        shares: list[Share] = []
        try:
            drafter_rows = [
                draft_state.row
                for draft_state in self._draft_states.values()
                if runner is self._target
            ]
            if work := runner.scheduler.plan(rows, drafter_rows):
                involved = [item.row for item in work]
                if runner is self._target:
                    shares = [item.share for item in work]
                    self._queued = sum(bool(row.step) for row in rows) - len(work)
                answers |= self._answer(runner, self._timed(runner, work))
            elif involved:
                answers |= self._give_up(runner, involved[:1], "it doesn't fit in memory.kv_budget")
            if not self._ahead:
                self.memory.relax()
        except Exception as error:
            self._recover(error, runner)
            if runner is not self._target:
                for row in involved:
                    self._draft_states[row.id].failed = True
            answers |= self._give_up(runner, involved, str(error))
        busy = any(runner.waiting for runner in self.runners)
        if not busy:
            self._queued = 0
        return Report(answers, busy, self.stats(), self._costs(), shares)

    def run_ahead(self) -> None:
        """Finish launching the next forward. Called while the last report is being delivered."""
        graph, self._ahead, began = self._ahead, None, time.perf_counter()
        try:
            if graph:
                mx.async_eval(graph.everything)
        except Exception as error:
            self._recover(error)
        self._spent_ahead = time.perf_counter() - began

    def stats(self) -> EngineStats:
        return EngineStats(
            rows=len(self._target.rows),
            queued_rows=self._queued,
            kv_bytes=self.memory.budget.used,
            cached_prefixes=len(self.memory.prefixes),
            preemptions=self._target.scheduler.preemptions,
            encoded_pictures=self._target.encoder.encoded if self._target.encoder else 0,
            **self._totals,
        )

    def reset(self) -> None:
        """Forget all KV and all totals."""
        self._forget()
        self._totals.clear()
        for runner in self.runners:
            runner.costs.clear()

    def keep_adapters(self, adapters: list[Lora]) -> None:
        self._target.loras.keep(adapters)

    def move_border(self, position: int) -> None:
        """Change `quantized_kv_start` while nothing is held, to warm up what lies past it."""
        self._target.scheduler.border = position
        for store in self._target.stores:
            if isinstance(store, StagedStore):
                store.border = position

    def close(self) -> None:
        """End every row, and let the prefix cache write what it holds."""
        for row_id in list(self._target.rows):
            self._close(row_id)
        self.memory.close()

    def _receive(self, row_id: int, message: Question) -> Answer | None:
        rows = self._target.rows
        if isinstance(message, Open):
            rows[row_id] = Row(row_id, message, self._target.sequence(message))
        elif isinstance(message, Close):
            self._close(row_id)
        elif rows[row_id].step or (
            row_id in self._draft_states and self._draft_states[row_id].row.step
        ):
            return Failure("a step came before the last one was answered")
        elif not (message.known or getattr(message, "masked_span", None)):
            return Failure("a step needs a known token")
        elif isinstance(message, Draft):
            if not self._composition.draft:
                return Failure("a draft needs composition.draft.model")
            if row_id not in self._draft_states:
                draft_state = DraftState(
                    rows[row_id],
                    self._drafter.stores,
                    self._composition.greedy_draft,
                    self._drafter.forward.rewind,
                )
                self._draft_states[row_id], self._drafter.rows[row_id] = (
                    draft_state,
                    draft_state.row,
                )
            if self._draft_states[row_id].failed:
                return Drafted(())
            _accept(self._draft_states[row_id].row, self._draft_states[row_id].begin(message))
        elif fault := _fault(rows[row_id], message, self._target.scheduler.border):
            return Failure(f"a step {fault}")
        else:
            _accept(rows[row_id], message)
        return None

    def _close(self, row_id: int) -> None:
        self._draft_states.pop(row_id, None)
        rows = [runner.rows.pop(row_id) for runner in self.runners if row_id in runner.rows]
        try:
            for row in reversed(rows):  # the target's prefix is the last to be evicted
                self.memory.publish(row.sequence)
                self.memory.release(row.sequence)
            self.memory.relax()
        except Exception as error:
            self._recover(error)

    def _next_runner(self) -> ModelRunner:
        """Steps wait for a catch-up and a round of drafts, so that all rows share a forward."""
        draft = self._composition.draft
        if draft and self._drafter.waiting:
            self._drafts_in_turn += 1
            if self._drafts_in_turn <= draft.num_draft_tokens + 1 or not self._target.waiting:
                return self._drafter
        self._drafts_in_turn = 0
        return self._target

    def _answer(self, runner: ModelRunner, outcomes: dict[Row, Outcome]) -> dict[int, Answer]:
        answers: dict[int, Answer] = {}
        for row, outcome in outcomes.items():
            draft_state = self._draft_states.get(row.id)
            if not draft_state:
                answers[row.id] = outcome
            elif runner is self._target:
                kept = draft_state.roll_back()
                answers[row.id] = replace(outcome, draft_length=kept)
            elif isinstance(following := draft_state.after(outcome.tokens[0]), Drafted):
                answers[row.id] = following
            else:
                _accept(row, following)
        return answers

    def _give_up(self, runner: ModelRunner, rows: list[Row], reason: str) -> dict[int, Answer]:
        """Rows that failed together run again one by one. A row can do without its drafts."""
        if runner is not self._target:
            return {row.id: self._draft_states[row.id].end() for row in rows}
        for row in rows:
            row.retry_alone = True
        if len(rows) != 1:
            return {}
        rows[0].step = None
        return {rows[0].id: Failure(f"the forward failed: {reason}")}

    def _costs(self) -> Costs:
        if not (target := self._target.costs.line()):
            return Costs()
        drafter = self._composition.draft and self._drafter.costs.line()
        return Costs(self._last_rows, *target, *(drafter or (target[0] / 10, target[1] / 10)))

    def _timed(self, runner: ModelRunner, work: list[Work]) -> dict[Row, Outcome]:
        began, prefills = time.perf_counter(), any(item.row.prefilling for item in work)
        tokens = sum((item.known or 1) + len(item.row.uncommitted) for item in work)
        outcomes = self._execute(runner, work)
        if not prefills:
            runner.costs.observe(tokens, time.perf_counter() - began + self._spent_ahead)
        if runner is self._target:
            self._last_rows = len(work)
        return outcomes

    def _execute(self, runner: ModelRunner, work: list[Work]) -> dict[Row, Outcome]:
        work.sort(key=lambda item: (bool(item.row.ahead), item.known, runner.place(item.row)))
        parts = self._logits(runner, work)
        for row, *_ in work:
            if row.sequence.length in row.sequence.stops:
                self.memory.publish(row.sequence)
        if not parts:
            return {}
        samples = Samples(self._sampler, self._arrays, parts)
        rows = [item.row for item in work]
        guesses = (
            self._start_ahead(runner, rows, samples) if self._may_run_ahead(runner, work) else None
        )
        outcomes = samples.collect()
        for at, (row, outcome) in enumerate(outcomes.items()):
            if guesses is not None:
                row.ahead = Guess(outcome.tokens[0], Logits(guesses, range(at, at + 1)))
            runner.forward.rewind(row.sequence)
            if not row.answered and runner.has_windows:
                self.memory.publish(row.sequence)  # while the prompt's end is still in its window
            row.answered = True
        return outcomes

    def _logits(self, runner: ModelRunner, work: list[Work]) -> list[tuple[Work, Logits]]:
        parts = []
        fresh = [(item, *span_of(item)) for item in work if not item.row.ahead]
        if fresh:
            tokens = mx.array([token for *_, own in fresh for token in own], mx.int32)
            graph = self._build(runner, [span for _, span, _ in fresh], tokens)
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

    def _may_run_ahead(self, runner: ModelRunner, work: list[Work]) -> bool:
        if not runner.forward.runs_ahead:
            return False
        if len(work) < len(runner.scheduler.queue(list(runner.rows.values()))):
            return False  # a row that sat this forward out should be in the next
        return all(
            completes and row.step and row.step.ahead and not row.proposed
            for row, _, completes in work
        ) and all(self.memory.reserve(row.sequence, row.sequence.length + 1) for row, *_ in work)

    def _start_ahead(
        self, runner: ModelRunner, rows: list[Row], samples: Samples
    ) -> mx.array | None:
        spans = [Span(row.sequence, 1, 1) for row in rows]
        self._ahead = self._build(runner, spans, self._arrays.to_device(samples.tokens))
        # Enough to keep a GPU busy while this step's tokens are awaited and sent on.
        self._arrays.start(self._ahead.early)
        return self._ahead.logits

    def _build(self, runner: ModelRunner, spans: list[Span], tokens: mx.array) -> ForwardOutput:
        graph = runner.forward.build(spans, tokens)
        if runner is not self._target:
            self._totals["draft_forwards"] += 1
            return graph
        self._totals.update(
            forwards=1,
            compiled_forwards=graph.compiled,
            forward_rows=len(spans),
            forward_tokens=len(tokens),
        )
        return graph

    def _recover(self, error: Exception, runner: ModelRunner | None = None) -> None:
        """A failed forward may have left anything in the KV, which is only a cache."""
        log.error("a forward failed", exc_info=error)
        self._forget(drafter_only=runner is not None and runner is not self._target)

    def _forget(self, drafter_only: bool = False) -> None:
        self._ahead = None
        for runner in [self._drafter] if drafter_only else self.runners:
            for row in runner.rows.values():
                runner.scheduler.preempt(row)
        self.memory.clear(SCOPE if drafter_only else "")


def _accept(row: Row, step: Step) -> None:
    row.step = step
    first = not row.sequence.tokens
    row.sequence.tokens.extend(step.known)
    stamp(row.sequence.tokens, row.sequence.images if first else ())
    if row.ahead and step.known == (row.ahead.token,) and not step.proposed:
        row.sequence.length += 1
    else:
        row.ahead = None


def _fault(row: Row, step: Step, border: int) -> str | None:
    if step.masked_span:
        return _span_fault(row, step, step.masked_span)
    if 0 <= border - len(row.sequence.tokens) - len(step.known) < len(step.proposed):
        return "can't have proposals past composition.kv.quantized_kv_start"
    if len(step.proposed) > MAX_PROPOSED:
        return f"can't have more than {MAX_PROPOSED} proposals"
    if len(step.masks) not in (0, len(step.proposed) + 1):
        return "needs one mask for each sampled position, or none"
    if step.score >= len(step.known):
        return "can't score its first known token"
    if step.score and row.open.sampling.logprobs is None:
        return "can't score tokens in a row without logprobs"
    return None


def _span_fault(row: Row, step: Step, masked_span: MaskedSpan) -> str | None:
    if step.proposed or step.score or step.ahead:
        return "with a block can't propose, score or run ahead"
    if len(step.known) % row.open.block_length:
        return "needs its known tokens in whole blocks"
    if not masked_span.masked or not all(
        0 <= at < len(masked_span.tokens) for at in masked_span.masked
    ):
        return "needs masked positions inside its block"
    if row.open.sampling.logprobs is None:
        return "with a block needs a row with logprobs, which are its confidence"
    return None
