"""Takes one model's rows through their forwards: schedule, draft, launch, sample, answer."""

import time
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from stepfuse.runtime.cache.manager import KVCacheManager
from stepfuse.runtime.engine.building import build
from stepfuse.runtime.engine.costs import CostModel
from stepfuse.runtime.engine.drafting.drafter import Drafter
from stepfuse.runtime.engine.drafting.rounds import DraftRounds
from stepfuse.runtime.engine.masking import renew_masks
from stepfuse.runtime.engine.messages import Failure, Outcome, Pooled, Prefill, Share, Step
from stepfuse.runtime.engine.pending import PendingForwards
from stepfuse.runtime.engine.pooling import vectors_of
from stepfuse.runtime.engine.rows import Logits, Row, Work
from stepfuse.runtime.engine.runner import ModelRunner
from stepfuse.runtime.engine.samples import Sampled, Samples, verify
from stepfuse.runtime.engine.scheduler import Scheduler
from stepfuse.runtime.models.images import stamp
from stepfuse.runtime.sampling.sampler import Sampler
from stepfuse.runtime.sampling.types import Logprobs

OnAnswer = Callable[[Row, Outcome | Pooled | Failure], None]
_FEW_ROWS = 16


class ModelWorker:
    """Schedules, runs and samples one model's rows.

    Where it can, it builds the next forward before it reads the samples of the last one, so that
    the device works while the host does.
    """

    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        costs: CostModel,
        memory: KVCacheManager,
        sampler: Sampler,
        drafter: Drafter | None = None,
    ) -> None:
        self.drafter = drafter
        self._drafting = DraftRounds(drafter, scheduler, sampler.arrays) if drafter else None
        self.runner, self.scheduler, self.costs = runner, scheduler, costs
        self.rows: dict[int, Row] = {}
        self.totals: Counter[str] = Counter()
        self.forwards: list[list[Share]] = []
        """Each forward that was built since the engine last took this list."""
        self.prefills: dict[int, Prefill] = {}
        """Likewise, the progress of rows that have begun or are prefilling."""
        self.involved: list[Row] = []
        """The rows that may be at fault if a call raises."""
        self.sampler, self._memory, self._arrays = sampler, memory, sampler.arrays
        self.pending = PendingForwards(runner, memory, scheduler.chunks, costs, sampler.arrays)
        self._with_logits: list[Row] = []
        self._to_publish: list[Row] = []
        self._pooled: list[Row] = []
        self._with_nan: list[Row] = []
        self._unmasked: list[Row] = []
        """Their bursts go on, and their steps still have the last token's mask."""

    def add(self, row: Row) -> None:
        self.rows[row.id] = row
        self.scheduler.add(row)

    def remove(self, row_id: int) -> Row | None:
        """The caller releases the row's KV."""
        if row := self.rows.pop(row_id, None):
            self.scheduler.remove(row)
            self.runner.batch.remove(row.sequence)
            row.logits = None
        return row

    def renew_masks(self, answer: OnAnswer) -> None:
        """Must be called between two rounds. It lets go of the interpreter for most of its time."""
        rows, self._unmasked = self._unmasked, []
        for row, failure in renew_masks(rows):
            self.scheduler.set_step(row, None)
            answer(row, failure)

    def accept(self, row: Row, step: Step) -> None:
        sequence = row.sequence
        is_first = not sequence.tokens
        sequence.tokens.extend(step.known)
        if is_first and row.open.images:
            row.placeholder = sequence.tokens[row.open.images[0][0]]
            stamp(sequence.tokens, row.open.images)
        if row.logits and step.known == (row.guess,) and not step.proposed:
            sequence.length += 1
        else:
            row.logits = None
        row.granted, row.given, row.end = step.steps, 0, len(sequence.tokens) + step.limit
        row.draft, row.drafted = step.draft, ()
        self.scheduler.set_step(row, step)

    def run_round(self, answer: OnAnswer) -> bool:
        """Samples the rows that are ready, after a forward if none is. `launch` must follow.

        Returns False if no row could run.
        """
        began, pending = time.perf_counter(), self.pending
        if sliced := pending.sliced_rows(self.rows):
            self.involved = sliced
            pending.run_slices(began)
            return True
        self.involved = placed = self.scheduler.placed()
        if not (ready := self._ready()):
            if pending.has_room and (work := self._plan(None)):
                self.involved = [item.row for item in work]
                self._build(work, None)
                pending.launch(began)
            elif pending.in_flight:
                self._with_logits += pending.receive()
            else:
                return False
            self.involved = placed  # any of them may be in the forward that runs ahead
            began, ready = time.perf_counter(), self._ready()
        if ready:
            self._sample(ready, answer)
            pending.note_ended(time.perf_counter() - began)
            self._go_on_drafting(ready)
        return True

    def launch(self) -> None:
        """Finishes starting the forward that `run_round` built, while its answers are delivered."""
        self.pending.launch(time.perf_counter())
        # Only now, since publishing may resize the pools that the forward was built on.
        to_publish, pooled, self._to_publish, self._pooled = self._to_publish, self._pooled, [], []
        for row in to_publish:
            self._memory.publish(row.sequence)
        for row in pooled:
            self._release_pooled(row)
        if with_nan := self._with_nan:
            self._with_nan = []
            for row in with_nan:
                self.scheduler.preempt(row)
            self._memory.zero_free_blocks()

    def set_aside_paused(self) -> None:
        """Gives each row that waits for its actor a copy of its own logits, to free the rest."""
        self._with_logits = [row for row in self._with_logits if row.logits]
        for row in self._with_logits:
            if not row.step and row.logits and len(row.logits.batch) > 1:
                own = self._arrays.copy_row(row.logits.batch, row.logits.first)
                row.logits = Logits(own, 0, 1, True)

    def forget(self) -> None:
        """Drops all KV and all work in flight. Rows keep their tokens and their steps."""
        self._with_logits, self._to_publish, self._pooled, self._with_nan = [], [], [], []
        self.pending.clear()
        if self._drafting:
            self._drafting.forget()
        for row in list(self.scheduler.started):
            self.scheduler.preempt(row)

    def _ready(self) -> list[Row]:
        return [row for row in self._with_logits if row.logits and row.step]

    def _sample(self, ready: list[Row], answer: OnAnswer) -> None:
        self.involved = list(dict.fromkeys(ready + self.involved))
        sampling, samples = [row for row in ready if not row.open.pooling], None
        if sampling:
            samples = Samples(self.sampler, self.runner.batch, sampling)
        self.set_aside_paused()
        if work := self._plan_ahead(ready):
            self._build(work, samples)
            self.pending.launch_early(_launches_whole(ready))
        elif samples and self._drafting and self._may_go_on_drafting(sampling):
            self._drafting.run_ahead(sampling, samples)
        following = launch.logits if (launch := self.pending.unlaunched) else {}
        for sampled in samples.collect() if samples else ():
            sampled.row.logits = None
            if sampled.is_nan:
                following.pop(sampled.row, None)
                self._after_nan(sampled.row, answer)
            else:
                self._settle(sampled, following.pop(sampled.row, None), answer)
        if len(sampling) < len(ready):
            for row, vector in vectors_of([row for row in ready if row.open.pooling]):
                self._settle_pooled(row, vector, answer)

    def _plan_ahead(self, ready: list[Row]) -> list[Work]:
        """Returns no work if a row's actor must first say what the row brings to the forward.

        Beside other models it never does, so that no round's work runs on in another's turn.
        """
        if not self.runner.forward.runs_ahead or self.scheduler.chunks.beside_models:
            return []
        ahead = set()
        for row in ready:
            if row.logits and row.logits.completes and not row.ends_with_sample:
                if not row.expects_plain_step:
                    return []
                ahead.add(row)
        return self._plan(ahead)

    def _plan(self, ahead: set[Row] | None) -> list[Work]:
        if self._drafting:
            self._drafting.hold_places()
        return self.scheduler.plan() if ahead is None else self.scheduler.plan_ahead(ahead)

    def _may_go_on_drafting(self, rows: list[Row]) -> bool:
        """Whether some of these draft, and no actor has anything to say before the next forward.

        Only a replayed forward is built quickly enough for the answers to wait for it.
        """
        if not self.runner.replayed or self.scheduler.chunks.beside_models or self._with_nan:
            return False
        singles = (row for row in rows if row.granted == 1 and not row.ends_with_sample)
        return any(row.wants_drafts for row in rows) and not any(singles)

    def _go_on_drafting(self, sampled: list[Row]) -> None:
        """Builds the next forward before the answers go out, and the event loop takes the GIL."""
        if not self._drafting:
            return
        self._drafting.note_samples_read()
        may_go_on = not self.pending.unlaunched and self._may_go_on_drafting(sampled)
        if may_go_on and (work := self._plan(set())):
            self.involved = [item.row for item in work]
            self._build(work, None)
        self._drafting.drop_unused()

    def _build(self, work: list[Work], samples: Samples | None) -> None:
        launch = build(self.runner, work, samples, self._drafting, self._arrays)
        for item in work:
            if item.prefilling or not item.row.answered:
                self._note_progress(item.row)
        self._with_logits = [row for row in self._with_logits if row not in launch.logits]
        self._with_logits += self.pending.add(launch)
        self.forwards.append([item.share for item in work])
        self.totals.update(
            forwards=1,
            compiled_forwards=launch.compiled,
            forward_rows=len(work),
            forward_tokens=launch.tokens,
        )

    def _note_progress(self, row: Row) -> None:
        row.began = row.began or time.monotonic()
        self.prefills[row.id] = Prefill(row.began, row.sequence.length, len(row.sequence.tokens))

    def _settle(self, sampled: Sampled, following: Logits | None, answer: OnAnswer) -> None:
        """`following` are the logits after the sampled token, if the row runs ahead."""
        row, tokens, logprobs = sampled.row, sampled.tokens, sampled.logprobs
        step, sequence = row.step, row.sequence
        assert step
        if scored := len(logprobs) and len(logprobs) - len(tokens):
            row.scored.extend(Logprobs(logprobs[:scored]))
        if not tokens:
            return
        row.given += 1
        outcome = verify(row, tokens, logprobs[scored:])
        row.logits, row.guess, row.retry_alone, row.drafted = following, tokens[0], False, ()
        if outcome.known_logprobs:
            row.scored = Logprobs()
        if outcome.continues:
            sequence.tokens.append(outcome.tokens[-1])
            sequence.length += following is not None
            if outcome.forced:
                sequence.tokens.extend(outcome.forced)
                row.logits = None
            if step.next_masks:
                self._unmasked.append(row)
            if step.score:
                row.step = replace(step, score=0)
        else:
            self.scheduler.set_step(row, None)
        if self.drafter:
            self.drafter.settle(row, outcome.tokens)
        answer(row, outcome)
        # Whatever may raise comes last, so that no row is left half answered.
        self.runner.rewind(sequence)
        if not row.answered and self.runner.rings:
            self._to_publish.append(row)  # while the prompt's end is still in its window
        if row.retry_uncached:
            self._memory.drop_source(sequence)
        row.answered, row.retry_uncached = True, False

    def _settle_pooled(self, row: Row, vector: bytes | None, answer: OnAnswer) -> None:
        row.logits = None
        if vector is None:
            self._after_nan(row, answer)
            return
        self.scheduler.set_step(row, None)
        answer(row, Pooled(vector, row.cached or 0))
        self._pooled.append(row)

    def _release_pooled(self, row: Row) -> None:
        """Frees the row's KV, but for what its request's other rows can use."""
        sequence, pooling = row.sequence, row.open.pooling
        if pooling and sequence.entries and sequence.floor < pooling.shared:
            sequence.length = pooling.shared
            self._memory.publish(sequence)
        self.scheduler.preempt(row)

    def _after_nan(self, row: Row, answer: OnAnswer) -> None:
        self._with_nan.append(row)
        if row.retry_uncached:
            self.scheduler.set_step(row, None)
            answer(row, Failure("the forward failed: the model's logits are NaN"))
        row.retry_uncached = not row.retry_uncached


def _launches_whole(rows: list[Row]) -> bool:
    """Says whether to launch all of the next forward before these rows' samples are read.

    That keeps a GPU busy through a large batch's deliveries. But it takes the host milliseconds, so
    if an actor is waiting, or the host is what bounds a small batch, only the first layers go.
    """
    return len(rows) > _FEW_ROWS and all(0 < row.given < row.granted - 1 for row in rows)
