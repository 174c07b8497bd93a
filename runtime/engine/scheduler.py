"""Decides which rows share the next forward, and how many tokens each brings. No MLX here."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from stepfuse.config.presets import Composition
from stepfuse.runtime.cache.manager import KVCacheManager, Sequence
from stepfuse.runtime.engine.messages import Logprob, MaskedSpan, Open, Share, Step

# A row this close to caught up, past its prompt, counts as decoding.
_DECODE_SPAN = 64


@dataclass(eq=False)
class Row:
    id: int
    open: Open
    sequence: Sequence
    step: Step | None = None
    ahead: Any = None
    """Logits that were computed before the Step that wants them came."""
    scored: list[Logprob] = field(default_factory=list)
    cached: int | None = None
    answered: bool = False
    retry_alone: bool = False
    """It was in a forward that failed, and runs alone until it is answered."""

    @property
    def proposed(self) -> tuple[int, ...]:
        return self.step.proposed if self.step else ()

    @property
    def masked_span(self) -> MaskedSpan | None:
        return self.step.masked_span if self.step else None

    @property
    def uncommitted(self) -> tuple[int, ...]:
        """The tokens that follow the step's known ones in its last forward."""
        return self.masked_span.tokens if self.masked_span else self.proposed

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed. A prefix hit stops before it."""
        if self.masked_span:
            return len(self.sequence.tokens)
        unscored = self.step.score - len(self.scored) if self.step else 0
        return len(self.sequence.tokens) - 1 - unscored

    @property
    def prefilling(self) -> bool:
        sequence = self.sequence
        if self.masked_span:
            return sequence.behind > max(_DECODE_SPAN, sequence.block_length)
        return sequence.length < self.open.prompt_length - 1 or sequence.behind > _DECODE_SPAN


class Work(NamedTuple):
    row: Row
    known: int
    completes: bool
    """These are the step's last known tokens, so its riders come along and it is sampled."""

    @property
    def share(self) -> Share:
        row = self.row
        known = self.known + bool(row.ahead)  # that one went into the forward that ran ahead
        return Share(row.id, known, len(row.uncommitted) * self.completes, row.prefilling)


class Scheduler:
    def __init__(
        self,
        composition: Composition,
        memory: KVCacheManager,
        chunk: int,
        row_chunk: int,
        border: int = 0,
    ) -> None:
        """No work has a row's tokens on both sides of the position `border`."""
        self.preemptions, self.border = 0, border
        self._composition, self._memory = composition, memory
        self._chunk, self._row_chunk = chunk, row_chunk
        self._prefilled_last = False

    def plan(self, rows: list[Row], drafter_rows: list[Row]) -> list[Work]:
        """Empty only if no row has a Step, or the first can't fit even alone.

        `drafter_rows` rows belong to another model, and are the first to give up their memory.
        """
        return self._cut(self._admit(rows, drafter_rows))

    def queue(self, rows: list[Row]) -> list[Row]:
        """Rows with a place. Each caller's first goes before any second, and among a caller's, each
        request's first choice does. Otherwise the oldest goes first."""
        waiting = sorted((row for row in rows if row.step), key=lambda row: row.open.request)
        if len(waiting) > 1:
            waiting = _in_turns(_in_turns(waiting, "request"), "caller")
        retrying = [row for row in waiting if row.retry_alone]
        return retrying[:1] or waiting[: self._composition.max_rows]

    def preempt(self, row: Row) -> None:
        """The row keeps its tokens, and computes their KV again when it next runs."""
        self._memory.release(row.sequence)
        row.ahead = None

    def before_border(self, sequence: Sequence, count: int) -> int:
        """How many of its next `count` tokens can share a forward."""
        ahead = (stop - sequence.length for stop in (self.border, *sequence.stops))
        return min([count, *(gap for gap in ahead if gap > 0)])

    def _admit(self, rows: list[Row], drafter_rows: list[Row]) -> list[Row]:
        placed, rows = self.queue(rows), rows + drafter_rows
        if starting := [row.sequence for row in placed if not row.sequence.entries]:
            self._memory.expect(starting)
        admitted: list[Row] = []
        full = False
        for at, row in enumerate(placed):
            if not row.sequence.entries:
                # Nothing starts ahead of a row that waits for memory, so that it can't starve.
                busy = [other.sequence for other in admitted]
                if full or self._memory.should_wait(row.sequence, row.first_wanted, busy):
                    continue
            if self._reserve(row, rows, placed, at):
                admitted.append(row)
            else:
                full = True
        return admitted

    def _reserve(self, row: Row, rows: list[Row], placed: list[Row], at: int) -> bool:
        sequence = row.sequence
        started = bool(sequence.entries)
        end = len(sequence.tokens) + len(row.uncommitted)
        while not self._memory.reserve(sequence, end, row.first_wanted):
            # Rows without a place go first. Only a row that has begun displaces later running ones.
            victims = (placed[at + 1 :] if started else []) + [r for r in rows if r not in placed]
            victim = next((r for r in reversed(victims) if r.sequence.entries), None)
            if victim is None:
                return False
            self.preempt(victim)
            self.preemptions += 1
        if row.cached is None:
            row.cached = sequence.length
        return True

    def _cut(self, rows: list[Row]) -> list[Work]:
        composition = self._composition
        decode = [self._work(row, row.sequence.behind) for row in rows if not row.prefilling]
        prefill = [row for row in rows if row.prefilling]
        if decode and prefill and not composition.mixed_prefill:
            decode, prefill = (decode, []) if self._prefilled_last else ([], prefill)
        self._prefilled_last = bool(prefill)
        budget = composition.mixed_token_budget if decode else self._chunk
        work = decode
        for row in prefill:
            behind = row.sequence.behind
            known = min(behind - composition.prefill_tail_split, budget, self._row_chunk)
            if known > 0:
                work.append(self._work(row, known + -known % row.sequence.block_length))
                budget -= work[-1].known
        return work

    def _work(self, row: Row, known: int) -> Work:
        known = self.before_border(row.sequence, known)
        return Work(row, known, known == row.sequence.behind)


def _in_turns(rows: list[Row], owner: str) -> list[Row]:
    turns: defaultdict[Any, Iterator[int]] = defaultdict(count)
    return sorted(rows, key=lambda row: next(turns[getattr(row.open, owner)]))
