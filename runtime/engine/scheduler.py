"""Decides which rows share the next forward, and how many tokens each brings. No MLX here."""

from collections import Counter
from collections.abc import Callable, Container
from itertools import filterfalse, islice
from typing import NamedTuple, Protocol

from stepfuse.config.presets import Composition
from stepfuse.runtime.cache.manager import KVCacheManager, row_bytes
from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.engine.costs import ChunkSizer
from stepfuse.runtime.engine.messages import Step
from stepfuse.runtime.engine.queue import FairQueue
from stepfuse.runtime.engine.rows import Row, Work
from stepfuse.runtime.models.images import ImageInput, overlaps, uncut


class _MustPreempt(Exception):
    pass


class Starved(NamedTuple):
    since: float
    room: int
    """The bytes that KV could take then."""


class KVHolder(Protocol):
    started: dict[Row, None]
    """The rows that it holds KV for."""

    def preempt(self, row: Row) -> None: ...


class Scheduler:
    """Schedules one model's rows."""

    def __init__(
        self,
        composition: Composition,
        memory: KVCacheManager,
        chunks: ChunkSizer,
        row_chunk: int,
        border: int = 0,
        stages: int = 1,
        drafter: KVHolder | None = None,
    ) -> None:
        """No row brings over `row_chunk` known tokens, or tokens on both sides of `border`."""
        self.chunks, self.border = chunks, border
        self.preemptions = 0
        self.queued = 0
        """How many rows had a step and no part in the last forward."""
        self.loading = False
        """Whether a row was left out of the last plan because it waits for the disk cache."""
        self.encoding: list[Row] = []
        """The rows that were left out of it because they wait for the vision encoder."""
        self.runnable: set[Row] = set()
        """The rows that have a step."""
        self.unasked: set[Row] = set()
        """The rows that have yet to get their first step."""
        self.started: dict[Row, None] = {}
        """The rows that hold KV."""
        self.starved: dict[Row, Starved] = {}
        """The rows that have a step and no place, until another model is unloaded."""
        self.drafter = drafter
        """Its KV is the first to be given up."""
        self.is_encoded: Callable[[ImageInput], bool] = lambda _: True
        """A row waits until this holds for the images in its next chunk."""
        self.stages = stages
        """Decoding rows are spread over this many forwards, one for each stage of a pipeline."""
        self._composition, self._memory, self._row_chunk = composition, memory, row_chunk
        self._queue = FairQueue()
        self._placed: list[Row] | None = None
        self._prefilled_last = False
        self._turn = self._forwards = 0

    def add(self, row: Row) -> None:
        self._queue.add(row)
        self.unasked.add(row)

    def remove(self, row: Row) -> None:
        self.set_step(row, None)
        self._queue.remove(row)
        self.started.pop(row, None)

    def set_step(self, row: Row, step: Step | None) -> None:
        row.step, self._placed = step, None
        self.unasked.discard(row)
        self.starved.pop(row, None)
        if step:
            self.runnable.add(row)
        else:
            self.runnable.discard(row)

    def set_aside(self, row: Row, starved: Starved) -> None:
        """The row gets no place until its step is set again."""
        self.starved[row], self._placed = starved, None

    def placed(self) -> list[Row]:
        """Returns the rows that may be in the next forward, in their order."""
        if self._placed is None:
            count = min(self._composition.max_rows, len(self.runnable) - len(self.starved))
            self._placed = list(islice(filterfalse(self.starved.__contains__, self._queue), count))
        return next(([row] for row in self._placed if row.retry_alone), self._placed)

    def plan(self) -> list[Work]:
        """Returns no work only if no row can run, or if the first can't fit even alone."""
        return self._plan(None)

    def plan_ahead(self, ahead: Container[Row]) -> list[Work]:
        """Plans while some rows are being sampled. Those in `ahead` bring their sample.

        Returns no work if a row would have to be preempted, since its sample may be on the way.
        """
        try:
            return self._plan(ahead)
        except _MustPreempt:
            return []

    def preempt(self, row: Row) -> None:
        """Frees the row's KV. It keeps its tokens, and computes their KV when it next runs."""
        self._memory.release(row.sequence)
        self.started.pop(row, None)
        row.logits = row.pooled = None

    def before_border(self, sequence: Sequence, count: int) -> int:
        """Returns how many of its next `count` tokens can share a forward."""
        gap = self.border - sequence.length
        return sequence.before_snapshot(min(count, gap) if gap > 0 else count)

    def next_images(self, row: Row) -> list[ImageInput]:
        """Returns the images that a row which holds KV may bring to its next forward."""
        start, most = (
            row.sequence.length,
            max(self.chunks.most, self._composition.mixed_token_budget),
        )
        return [image for image, _, _ in overlaps(row.open.images, start, start + most)]

    def _plan(self, ahead: Container[Row] | None) -> list[Work]:
        placed, memory = self.placed(), self._memory
        if starting := [row.sequence for row in placed if not row.sequence.entries]:
            memory.expect(starting)
        decode: list[Work] = []
        prompts: list[Row] = []
        full, self.loading, self.encoding = False, False, []
        sampled, enough_copied = 0, memory.budget.copied + memory.budget.most_copied
        for at, row in enumerate(placed):
            sequence = row.sequence
            if row.logits:
                runs_ahead = ahead is not None and row in ahead
                if runs_ahead and self._reserve(row, sequence.length + 1, placed, at, False):
                    decode.append(Work(row, 1, True, False, True))
                else:
                    sampled += 1
                continue
            # Nothing starts ahead of a row that waits for memory, so that it can't starve.
            if not sequence.entries and (
                full
                or memory.budget.copied >= enough_copied
                or self._should_wait(row, decode, prompts)
            ):
                continue
            end = len(sequence.tokens) + len(row.uncommitted)
            if not self._reserve(row, end, placed, at, may_preempt=ahead is None):
                full = True
            elif row.open.images and not all(map(self.is_encoded, self.next_images(row))):
                self.encoding.append(row)
            elif row.prefilling:
                prompts.append(row)
            else:
                decode.append(self._work(row, sequence.behind, prefilling=False))
        if work := self._with_prompts(self._within_budget(self._one_stage(decode)), prompts):
            self._forwards += 1
            for each in work if self.stages > 1 else ():
                each.row.last_forward = self._forwards
            self.queued = len(self.runnable) - len(work) - sampled
        return work

    def _should_wait(self, row: Row, decode: list[Work], prompts: list[Row]) -> bool:
        if not row.reusable:
            return False
        busy = [*(work.row for work in decode if not work.ahead), *prompts, *self.encoding]
        if self._memory.should_wait(row.sequence, row.reusable, [each.sequence for each in busy]):
            return True
        loading = self._memory.is_loading(row.sequence, row.reusable)
        self.loading |= loading
        return loading

    def _reserve(self, row: Row, end: int, placed: list[Row], at: int, may_preempt: bool) -> bool:
        sequence = row.sequence
        has_begun = bool(sequence.entries)
        while not self._memory.reserve(sequence, end, 0 if has_begun else row.reusable):
            # Rows without a place go first. Only a row that has begun displaces later running ones.
            later = placed[at + 1 :] if has_begun else []
            victim = self._victim(placed, later, self._drafter_yields(row, placed))
            if victim is None:
                return False
            if not may_preempt:
                raise _MustPreempt
            victim[0].preempt(victim[1])
            self.preemptions += 1
        if not has_begun:
            self.started[row] = None
            row.cached = sequence.length if row.cached is None else row.cached
        return True

    def _drafter_yields(self, row: Row, placed: list[Row]) -> bool:
        """It does for a row that has begun, or that would then fit beside those that have."""
        if row.sequence.entries or not self.drafter:
            return True
        sequences = (each.sequence for each in placed if each is row or each.sequence.entries)
        return (
            sum(row_bytes(s.stores, len(s.tokens)) for s in sequences) <= self._memory.budget.limit
        )

    def _victim(
        self, placed: list[Row], later: list[Row], with_drafter: bool
    ) -> tuple[KVHolder, Row] | None:
        if with_drafter and self.drafter and self.drafter.started:
            return self.drafter, next(reversed(self.drafter.started))
        have_places = set(placed)
        rows = [*later, *(row for row in self.started if row not in have_places)]
        return next(((self, row) for row in reversed(rows) if row.sequence.entries), None)

    def _one_stage(self, decode: list[Work]) -> list[Work]:
        """Returns a stage's share of the rows: those that have waited longest."""
        if self.stages == 1 or len(decode) <= (most := -(-len(self.placed()) // self.stages)):
            return decode
        return sorted(decode, key=lambda work: work.row.last_forward)[:most]

    def _within_budget(self, decode: list[Work]) -> list[Work]:
        """Steps of several tokens take time and logits, so too many take turns. One always goes."""
        if not (wide := [work for work in decode if work.size > 1]):
            return decode
        tokens = self.chunks.size(self.chunks.most_in_steps, beside_decode=True)
        logits, left_out = self.chunks.most_logits, set()
        for at, work in enumerate(sorted(wide, key=lambda work: -work.row.passed_over)):
            more_tokens, more_logits = work.size - 1, max(work.wanted - 1, 0)
            if at and (more_tokens > tokens or more_logits > logits):
                work.row.passed_over += 1
                left_out.add(work.row)
            else:
                work.row.passed_over, tokens, logits = 0, tokens - more_tokens, logits - more_logits
        return [work for work in decode if work.row not in left_out]

    def _with_prompts(self, decode: list[Work], prompts: list[Row]) -> list[Work]:
        composition, beside_decode = self._composition, bool(decode)
        if decode and prompts and not composition.mixed_prefill:
            decode, prompts = (decode, []) if self._prefilled_last else ([], prompts)
        self._prefilled_last = bool(prompts)
        if not prompts:
            return decode
        most = composition.mixed_token_budget if decode else self.chunks.most
        shares = self._share_out(prompts, self.chunks.size(most, beside_decode))
        return decode + [
            self._work(row, known + -known % row.sequence.block_length, prefilling=True)
            for row, known in shares.items()
        ]

    def _share_out(self, prompts: list[Row], budget: int) -> Counter[Row]:
        """Gives half of the budget to each caller's first prompt in turn, so that none starves, and
        the rest to the shortest prompts, so that they pass long ones."""
        firsts: dict[str, Row] = {}
        for row in prompts:
            firsts.setdefault(row.open.caller, row)
        self._turn += 1
        urgent = [r for r in prompts if r.open.priority == firsts[r.open.caller].open.priority]
        urgent.sort(key=lambda row: row.sequence.behind)
        in_turn = list(firsts.values())[self._turn % len(firsts)]
        shares: Counter[Row] = Counter()
        logits = self.chunks.most_logits
        for row, most in [(in_turn, budget // 2), *((row, budget) for row in urgent + prompts)]:
            if not budget:
                break
            wanted = row.sequence.behind - self._composition.prefill_tail_split
            unscored = max(row.first_wanted - row.sequence.length - shares[row], 0)
            most = min(most, budget, unscored + logits if row.step and row.step.score else most)
            if (more := min(min(wanted, self._row_chunk) - shares[row], most)) > 0:
                shares[row] += more
                budget, logits = budget - more, max(logits - max(more - unscored, 0), 0)
        return shares

    def _work(self, row: Row, known: int, prefilling: bool) -> Work:
        if row.open.images:
            known = uncut(row.open.images, row.sequence.length, known)
        if known > 1:
            known = self.before_border(row.sequence, known)
        return Work(row, known, known == row.sequence.behind, prefilling)
