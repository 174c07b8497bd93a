"""What every drafter does: it keeps a copy of each row, catches up with it, and samples."""

import time
from collections import Counter
from typing import Any, NamedTuple

import mlx.core as mx

from stepfuse.config.log import log
from stepfuse.runtime.cache.manager import KVCacheManager
from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.engine.costs import CostModel
from stepfuse.runtime.engine.drafting.jobs import DraftRequest, Drafts, DraftState, Job
from stepfuse.runtime.engine.input_batch import NO_SETTINGS, Draw, Span
from stepfuse.runtime.engine.rows import DECODE_SPAN, Row
from stepfuse.runtime.engine.runner import ModelRunner
from stepfuse.runtime.models.heads.base import Block
from stepfuse.runtime.sampling.arrays import NextTokens, Verification
from stepfuse.runtime.sampling.sampler import Sampler, SamplingBatch, SamplingJob, Started

SCOPE = "drafter "
"""Begins the scope of all a drafter's KV."""
# Short of memory, it builds no more KV until a row ends or this many rounds have passed. Otherwise
# it would prefill in every round what the next one throws away.
_REST_ROUNDS = 256


class DrafterOptions(NamedTuple):
    chunk: int
    """The most tokens that it catches up on in one round."""
    row_chunk: int
    """The most that one row brings to a forward."""
    drafts: int
    """The most that a row gets in one round."""
    greedy: bool
    block: Block | None


class Drafter:
    """It starts a round's forwards one after the other, and reads no token in between.

    Whatever goes wrong in it costs only drafts.
    """

    def __init__(
        self,
        runner: ModelRunner,
        target: ModelRunner,
        sampler: Sampler,
        memory: KVCacheManager,
        costs: CostModel,
        options: DrafterOptions,
    ) -> None:
        self.runner, self.sampler, self.costs = runner, sampler, costs
        self.in_one_forward = options.block is not None
        """A round takes one forward, however many drafts it makes."""
        self.totals: Counter[str] = Counter()
        self.started: dict[Row, None] = {}
        """The rows that it holds KV for."""
        self._target, self._memory, self._options = target, memory, options
        self._states: dict[Row, DraftState] = {}
        self._rest_rounds = 0

    def start(self, requests: list[DraftRequest], follows: Verification | None = None) -> Drafts:
        """`follows` has a row for each request, if they are ones that `can_run_ahead`. They must
        then all ask for the same number."""
        drafts = Drafts()
        try:
            jobs = {job: at for at, each in enumerate(requests) if (job := self._job(each))}
            if ready := self._caught_up(list(jobs), drafts):
                self._draft(ready, drafts, follows and follows.of([jobs[job] for job in ready]))
            drafts.jobs = {job.request.row: job for job in ready}
        except Exception as error:
            log.error("a drafter's forward failed", exc_info=error)
            for request in requests:
                self._state(request.row).failed = True
            self.forget()
            self._memory.clear(SCOPE)
            return Drafts()
        return drafts

    def read(self, drafts: Drafts) -> dict[Row, tuple[int, ...]]:
        """Waits for the device. If that raises, these rows get no more drafts."""
        try:
            drawn = [started.collect() for started in drafts.samples]
        except Exception:
            for job in drafts.jobs.values():
                job.state.failed = True
            raise
        tokens = [token for own in drawn for token in own.tokens]
        is_nan = [flag for own in drawn for flag in own.is_nan]
        if drafts.began and drafts.forwards:
            seconds = time.perf_counter() - drafts.began
            self.costs.observe(-(-drafts.size // drafts.forwards), seconds / drafts.forwards)
        for job in drafts.jobs.values():
            job.read = [tokens[at] for at in job.places]
            job.state.guesses += job.read
            job.state.failed |= any(is_nan[at] for at in job.places)
        return {row: tuple(job.read) for row, job in drafts.jobs.items()}

    def rests(self, row: Row) -> bool:
        """Whether the row can get no drafts for now."""
        has_failed = row in self._states and self._states[row].failed
        return has_failed or (self._rest_rounds > 0 and row not in self.started)

    def note_round(self) -> None:
        self._rest_rounds -= self._rest_rounds > 0

    def can_run_ahead(self, rows: list[Row]) -> bool:
        """Whether it can draft these rows' next round before their samples are read."""
        return False

    def settle(self, row: Row, tokens: tuple[int, ...]) -> None:
        """Drops the drafts that the row didn't keep. `tokens` are those of its outcome."""
        if state := self._states.get(row):
            self._settle(row, state, tokens)

    def preempt(self, row: Row) -> None:
        self._release(row)
        self._rest_rounds = _REST_ROUNDS

    def remove(self, row: Row, may_publish: bool) -> None:
        self._rest_rounds = 0
        if not (state := self._states.get(row)):
            return
        sequence = state.sequence
        if row in self.started and may_publish and not state.failed:
            sequence.length = min(sequence.length, len(sequence.tokens))
            self.runner.rewind(sequence)
            self._memory.publish(sequence)
        self._release(row)
        self.runner.batch.remove(self._states.pop(row).sequence)
        if state.failed:
            self._memory.zero_free_blocks()

    def forget(self) -> None:
        """Drops all of its KV."""
        for row in list(self.started):
            self._release(row)

    def _follow(self, request: DraftRequest, state: DraftState) -> int:
        """Gives its copy the row's tokens. Returns how many drafts can follow them."""
        raise NotImplementedError

    def _fill(self, jobs: list[Job], codes: list[list[int]], sampled: Any = None) -> None:
        """Writes the KV of some more tokens of each row."""
        raise NotImplementedError

    def _draft(self, jobs: list[Job], drafts: Drafts, follows: Verification | None) -> None:
        raise NotImplementedError

    def _settle(self, row: Row, state: DraftState, tokens: tuple[int, ...]) -> None:
        raise NotImplementedError

    def _release(self, row: Row) -> None:
        if row in self.started:
            del self.started[row]
            self._memory.release(self._states[row].sequence)

    def _state(self, row: Row) -> DraftState:
        if row not in self._states:
            self._states[row] = DraftState(self._sequence(row, ""))
        return self._states[row]

    def _sequence(self, row: Row, more_scope: str) -> Sequence:
        sequence = self.runner.sequence(row.open, self._memory.caching)
        sequence.scope, sequence.may_persist = f"{SCOPE}{sequence.scope}{more_scope}", False
        self.runner.batch.add(sequence, NO_SETTINGS)
        return sequence

    def _job(self, request: DraftRequest) -> Job | None:
        row, state = request.row, self._state(request.row)
        if self.rests(row) or (count := self._follow(request, state)) <= 0:
            return None
        if row.sequence not in self._target.batch:
            self._target.batch.add(row.sequence, row.open)
        return Job(request, state, count)

    def _reserve(self, job: Job) -> bool:
        """It evicts cached prefixes, but preempts no row."""
        row, sequence = job.request.row, job.state.sequence
        end = len(sequence.tokens) + len(job.state.guesses) + job.count + len(row.proposed) + 1
        reusable = 0 if sequence.entries else len(sequence.tokens) - 1
        if reserved := self._memory.reserve(sequence, end, reusable):
            self.started[row] = None
        return reserved

    def _caught_up(self, jobs: list[Job], drafts: Drafts) -> list[Job]:
        """Prefills a chunk for the rows that are far behind. Returns those that can draft now."""
        ready: list[Job] = []
        tokens = self._options.chunk
        while jobs:
            behind, sizes = self._sort_out(jobs, tokens, ready, drafts)
            sequences = [job.state.sequence for job in behind]
            if behind:
                chunks = [s.tokens[s.length :][:n] for s, n in zip(sequences, sizes, strict=True)]
                self._fill(behind, list(map(Job.codes, behind, chunks)))
                drafts.began = None
            for sequence in sequences:
                # The end of a prompt will soon have left a window.
                is_at_end = self.runner.rings and sequence.behind == 1
                if is_at_end or sequence.length in sequence.snapshot_lengths:
                    self._memory.publish(sequence)
            jobs, tokens = behind, tokens - sum(sizes)
        return ready

    def _sort_out(
        self, jobs: list[Job], tokens: int, ready: list[Job], drafts: Drafts
    ) -> tuple[list[Job], list[int]]:
        """Adds each job to `ready` or to `drafts.waiting`, unless it has no room, or it gets a
        share of `tokens` to prefill. Returns those that do, and their shares."""
        behind: list[Job] = []
        sizes = []
        for job in jobs:
            sequence, busy = job.state.sequence, [each.state.sequence for each in behind]
            is_new, most = not sequence.entries, len(sequence.tokens) - 1
            if is_new and (not tokens or self._memory.should_wait(sequence, most, busy)):
                drafts.waiting.add(job.request.row)
            elif not self._reserve(job):
                self.preempt(job.request.row)
            elif (size := sequence.before_snapshot(left := sequence.behind)) == left <= DECODE_SPAN:
                ready.append(job)
                drafts.began = drafts.began if left <= self._options.drafts + 2 else None
            elif size := min(size, left - 1, tokens, self._options.row_chunk):
                behind.append(job)
                sizes.append(size)
                tokens -= size
            else:
                drafts.waiting.add(job.request.row)
        return behind, sizes

    def _forward(self, spans: list[Span], codes: list[int], sampled: Any, **more: Any) -> Any:
        """Starts a forward, and returns any logits. `more` are fields of its `ForwardBatch`."""
        output = self.runner.run(spans, NextTokens(codes, sampled, self.sampler.arrays), **more)
        logits = None if output.states is None else self.runner.logits(output.states)
        mx.async_eval(output.effects, logits)
        self.totals.update(forwards=1, forward_tokens=len(codes))
        return logits

    def _sampling(
        self, draws: list[Draw], follows: Verification | None, turns: int = 1
    ) -> SamplingBatch:
        batch = self._target.batch.sampling_batch(draws, follows, turns)
        if self._options.greedy:
            batch.dials[:, 0] = 0
        return batch

    def _sample(
        self,
        wanted: list[tuple[Job, int]],
        runs: list[tuple[Any, int, int]],
        drafts: Drafts,
        follows: Verification | None,
    ) -> Started:
        """Starts on one draft for each row of logits. `wanted` has its job, and which it is."""
        batch = self._sampling([job.draw(nth) for job, nth in wanted], follows)
        for job, _ in wanted:
            job.places.append(drafts.size)
            drafts.size += 1
        job_of_sampler = SamplingJob(runs, list(range(len(wanted))), batch, {}, {})
        drafts.samples.append(self.sampler.start(job_of_sampler))
        return drafts.samples[-1]
