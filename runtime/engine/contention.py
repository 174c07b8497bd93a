"""Decides whose rows go on when several models' rows want the same memory. No MLX here."""

import math
import time

from stepfuse.runtime.cache.manager import KVCacheManager, row_bytes
from stepfuse.runtime.engine.rows import Row
from stepfuse.runtime.engine.scheduler import Scheduler, Starved


class Contention:
    """One model's part in it.

    Other models' rows can be preempted. A row that their weights leave too little for is starved:
    it steps aside, and waits up to `patience` seconds for a model to be unloaded.
    """

    def __init__(self, scheduler: Scheduler, memory: KVCacheManager, patience: float) -> None:
        self.neighbours: list[Contention] = []
        self._target, self._memory, self._patience = scheduler, memory, patience

    def review(self) -> list[Row]:
        """Lets starved rows back in if there is room now. Returns those that must give up.

        Starved rows keep their model loaded, so two models' rows may wait for each other. The
        later ones then give up, while the earlier still has half of its time.
        """
        if not (starved := self._target.starved):
            return []
        room, now = self._room(), time.monotonic()
        for row, own in list(starved.items()):
            if own.room < room and _need(row) <= room:
                self._target.set_step(row, row.step)
        earliest = min((each._starved_since() for each in self.neighbours), default=math.inf)
        if earliest < min(self._starved_since(), now - self._patience / 2):
            return list(starved)
        return [row for row, own in starved.items() if now - own.since > self._patience]

    def set_aside_starved(self) -> bool:
        """Call it when a row has found no room. Returns whether any is newly starved."""
        room = self._room()
        starved = [row for row in self._target.placed() if room < _need(row)]
        for row in starved:
            self._target.set_aside(row, Starved(time.monotonic(), room))
        return bool(starved)

    def make_way(self) -> bool:
        """Call it when no row can run. Returns whether to try again at once.

        It preempts a drafter, a paused row, or one whose model's first row came later. Models
        are ranked, and not rows, since an urgent later row can hold up its model's earlier one.
        """
        if self.set_aside_starved():
            return True
        rank = self._rank()
        held = [
            (
                holder is not own or not row.step or row in own.starved,
                each._rank(),
                own,
                holder,
                row,
            )
            for each in self.neighbours
            for own in [each._target]
            for holder in filter(None, (own.drafter, own))
            for row in reversed(holder.started)
        ]
        if not held:  # the sizes of its blocks leave it just short
            self._target.set_aside(
                self._target.placed()[0], Starved(time.monotonic(), self._room())
            )
            return True
        paused, its_rank, scheduler, holder, victim = max(held, key=lambda entry: entry[:2])
        if displaces := paused or its_rank > rank:
            holder.preempt(victim)
            scheduler.preemptions += 1
        return displaces

    def weights_in_way(self) -> int:
        """Returns the fewest bytes of other models' weights whose unloading could help a row."""
        crowded, starved = self._memory.crowded_out, self._target.starved
        if not (crowded or starved) or (room := self._room()) >= self._memory.budget.limit:
            return 0
        return max(min((_need(row) - room for row in starved), default=1), 1)

    def _room(self) -> int:
        """What all models' KV may take beside the weights that are loaded now."""
        used = sum(each._memory.budget.used for each in (self, *self.neighbours))
        return used + self._memory.budget.free

    def _rank(self) -> float:
        return min((row.open.request for row in self._target.placed()[:1]), default=math.inf)

    def _starved_since(self) -> float:
        return min((each.since for each in self._target.starved.values()), default=math.inf)


def _need(row: Row) -> int:
    return row_bytes(row.sequence.stores, len(row.sequence.tokens) + len(row.uncommitted))
