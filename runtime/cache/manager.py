"""Keeps running rows' KV and cached prefixes within one byte budget. It touches no tensor."""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol, cast

from stepfuse.config.long_work import pause
from stepfuse.runtime.cache.block_pool import BlockPool, Budget, Growth, NoRoom
from stepfuse.runtime.cache.prefixes import Prefix, PrefixIndex, Tokens, common_length
from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.cache.store import BlockTable, CacheEntry, KVCopy, Saved, Store

# Waiting a forward for another row to compute a shared prefix must save at least this many tokens.
_WORTH_WAITING = 16
_WORTH_READING = 32
# A state is large, so one at a branch must save this many tokens.
_WORTH_A_SNAPSHOT = 32
# A pool keeps the memory that it needed at its peak for one to two such periods.
_PERIOD_SECONDS = 30
# The share of their spare blocks that the other pools keep, and how the full one then grows. The
# last is exact, or the first pool to grow could take as spare what the next one needs.
_MOVES = ((1, Growth.AFFORDABLE), (0.5, Growth.AFFORDABLE), (0, Growth.EXACT))
_MOVES_BEFORE_EVICTING = 4


def row_bytes(stores: list[Store], length: int) -> int:
    """What the KV of one row of this length takes."""
    return sum(store.bytes_for(length) for store in stores)


class DiskTier(Protocol):
    """Where prefixes go when they leave memory."""

    def put(self, prefix: Prefix[Saved], wait: bool) -> None:
        """Without `wait`, it may be dropped if too much is being written."""

    def has(self, scope: str, tokens: Tokens, least: int) -> bool: ...

    def is_read(self, scope: str, tokens: Tokens) -> bool:
        """Starts to read the longest match on another thread. Returns whether that has ended."""

    def get(self, scope: str, tokens: Tokens) -> tuple[list[KVCopy], int] | None:
        """Returns the longest match and its length, if it has been read and isn't damaged."""

    def forget_reads(self) -> None: ...


class KVCacheManager:
    def __init__(
        self,
        budget: Budget,
        stores: list[Store],
        caching: bool,
        min_hit: int,
        disk: DiskTier | None = None,
    ) -> None:
        self._disk = disk
        self.budget = budget
        self.prefixes = PrefixIndex[Saved]()
        self.neighbours: list[KVCacheManager] = []
        """Those of the other models that share its budget."""
        self.crowded_out = False
        """Set when a row found no room, and other models hold some of the budget."""
        self._stores = stores
        self.caching = caching
        self._min_hit = min_hit
        self._live: dict[Sequence, None] = {}
        self._period_ends = time.monotonic() + _PERIOD_SECONDS
        self._moves_left, self._was_short = _MOVES_BEFORE_EVICTING, False

    def longest_row(self, stores: list[Store], limit: int) -> int:
        """The most tokens, up to `limit`, that one row can hold within the budget."""
        return bisect_right(range(1, limit + 1), self.budget.limit, key=partial(row_bytes, stores))

    def should_wait(self, sequence: Sequence, reusable: int, busy: list[Sequence]) -> bool:
        """Whether one of `busy` is about to compute much of what `sequence` needs."""
        tokens, worth = sequence.tokens[:reusable], max(_WORTH_WAITING, self._min_hit)
        coming, source = 0, sequence
        for other in busy if reusable >= worth else ():
            if other.scope == sequence.scope and other.behind:
                shared = common_length(tokens, other.tokens)
                if shared > max(other.length, coming):
                    coming, source = shared, other
        if coming < worth or coming - self._best_source(sequence, tokens)[1] < worth:
            return False
        if not source.exact:
            return True
        near = (0 <= coming - length < worth for length in source.snapshot_lengths)
        return self.caching and (any(near) or source.save_state_at(coming))

    def is_loading(self, sequence: Sequence, reusable: int) -> bool:
        """Whether a sequence that is about to start should wait for the disk cache."""
        tokens = sequence.tokens[:reusable] if self._disk else None
        if not (self._disk and tokens and self._is_on_disk(self._disk, sequence, tokens)):
            return False
        return not self._disk.is_read(sequence.scope, tokens)

    def expect(self, starting: list[Sequence]) -> None:
        """Growing a slab row by row would fill and copy it once for every size on the way."""
        for store in self._stores:
            own = (each for each in starting if any(store is its for its in each.stores))
            store.expect(len(each.tokens) for each in own)

    def reserve(self, sequence: Sequence, end: int, reusable: int = 0) -> bool:
        """Make room up to `end`, evicting as needed. False if only preemption would help.

        A sequence that holds nothing starts from a match on its first `reusable` tokens.
        """
        if not (reserved := self._reserve(sequence, end, reusable)):
            self.crowded_out |= self._is_crowded()
        return reserved

    def publish(self, sequence: Sequence) -> None:
        """Offer what a sequence has computed to later ones."""
        if not self.caching or sequence.length < self._min_hit:
            return
        tokens = sequence.tokens[: sequence.length]
        if known := self.prefixes.covering(sequence.scope, tokens, sequence.floor):
            self.prefixes.touch(known)
            return

        def keep() -> None:
            self.prefixes.add(self._save(sequence, sequence.length))

        # Nothing is evicted for a copy that the running rows leave no room for.
        held = (row_bytes(row.stores, row.length) for row in (*self._live, sequence))
        if not _shortage(keep):
            return
        slow_to_move = sum(pool.taken_bytes for pool in self._pools()) > self.budget.most_copied
        if not (sum(held) <= self.budget.limit and self._with_room(keep, evict_first=slow_to_move)):
            lent = Prefix[Saved](sequence.scope, tokens, [*sequence.entries], True, sequence.floor)
            if self._disk and sequence.may_persist:
                self._disk.put(lent, wait=False)

    def release(self, sequence: Sequence) -> None:
        for entry in sequence.entries:
            entry.release()
        sequence.entries, sequence.length, sequence.writable = [], 0, range(0)
        self._live.pop(sequence, None)

    def relax(self) -> None:
        """Gives back memory that no row has needed for a while, or all if nothing is held."""
        if not (self._live or self.prefixes):
            self.trim()
        elif (now := time.monotonic()) > self._period_ends:
            self._moves_left = self._moves_left if self._was_short else _MOVES_BEFORE_EVICTING
            self._period_ends, self._was_short = now + _PERIOD_SECONDS, False
            for pool in self._pools():
                pool.end_period()

    def rest(self) -> None:
        """Gives back the memory that is spare now, for when no request has come for a while."""
        for pool in self._pools():
            pool.forget_peak()
            pool.end_period()
        if self._disk:
            self._disk.forget_reads()

    def drop_source(self, sequence: Sequence) -> None:
        """Forgets the cached prefix that a sequence began from, as it may hold a NaN."""
        if sequence.source and sequence.source in self.prefixes:
            self.prefixes.remove(sequence.source)

    def zero_free_blocks(self) -> None:
        """Clears any NaN that a row left behind. Attention's mask doesn't hide one."""
        for pool in self._pools():
            pool.zero_free_blocks()

    def clear(self, scope: str = "") -> None:
        """Forget the KV of every scope that begins so."""
        for sequence in [each for each in self._live if each.scope.startswith(scope)]:
            self.release(sequence)
        for prefix in [each for each in self.prefixes if each.scope.startswith(scope)]:
            self.prefixes.remove(prefix)
        self._moves_left, self._was_short = _MOVES_BEFORE_EVICTING, False
        self.relax()

    def close(self) -> None:
        while self._disk and self._evict(wait=True):
            pause()

    def shed_prefixes(self) -> bool:
        """Gives the older half of its prefixes' memory to other models. False if it has none."""
        count = -(-len(self.prefixes) // 2)
        for _ in range(count):
            self._evict()
        self.trim()
        return count > 0

    def trim(self) -> bool:
        """Gives back all spare blocks. Returns whether it had any."""
        before = self.budget.used
        for pool in self._pools():
            pool.trim()
        return self.budget.used < before

    def _reserve(self, sequence: Sequence, end: int, reusable: int) -> bool:
        if sequence.entries:
            if sequence.writable.start <= sequence.length and end <= sequence.writable.stop:
                return True
            return self._with_room(lambda: self._extend(sequence, end))
        if self._disk and self._recall(self._disk, sequence, end, reusable):
            return True
        return self._with_room(lambda: self._start(sequence, end, reusable)) or (
            # A live source can't be evicted, and copying it needs room of its own.
            reusable > 0 and self._with_room(lambda: self._start(sequence, end, 0))
        )

    def _is_crowded(self) -> bool:
        return self.budget.free < self.budget.limit - self.budget.used

    def _free_some(self) -> bool:
        """Evicts what was used longest ago, whichever model's it is."""
        others = self.neighbours if self._is_crowded() else []
        oldest = min([self, *others], key=lambda each: each.prefixes.oldest_use)
        if oldest is not self:
            return oldest.shed_prefixes()
        return self._evict() or any(each.trim() for each in others)

    def _evict(self, wait: bool = False) -> bool:
        if prefix := self.prefixes.oldest():
            if self._disk and prefix.may_persist:
                self._disk.put(prefix, wait)
            self.prefixes.remove(prefix)
        return prefix is not None

    def _is_on_disk(self, disk: DiskTier, sequence: Sequence, tokens: Tokens) -> bool:
        """Whether the disk has much more of these tokens than memory has."""
        if not (sequence.may_persist and disk.has(sequence.scope, tokens, _WORTH_READING)):
            return False
        least = self._best_source(sequence, tokens)[1] + _WORTH_READING
        return disk.has(sequence.scope, tokens, least)

    def _recall(self, disk: DiskTier, sequence: Sequence, end: int, reusable: int) -> bool:
        tokens = sequence.tokens[:reusable]
        if not self._is_on_disk(disk, sequence, tokens):
            return False
        # Room is tried first, or a row that waits for memory would read its file on every step.
        if not self._with_room(lambda: self._start(sequence, end, 0)):
            return False
        self.release(sequence)
        if not (found := disk.get(sequence.scope, tokens)):
            return False
        copies, length = [*found[0], KVCopy([])], found[1]  # a file may have no hidden states
        if not (length := length - length % sequence.block_length):
            return False

        def begin(at: int, entry: CacheEntry) -> None:
            cast(BlockTable, entry).insert(copies[at], length, end)

        return self._with_room(lambda: self._begin(sequence, length, end, begin))

    def _start(self, sequence: Sequence, end: int, reusable: int) -> None:
        source, length = self._best_source(sequence, sequence.tokens[:reusable])
        prefix = self._save(source, length) if isinstance(source, Sequence) else source
        if isinstance(source, Prefix):
            self.prefixes.touch(source)
            sequence.source = source
        try:
            self._begin(
                sequence,
                length,
                end,
                lambda at, h: h.restore(prefix.saved[at], length, end) if prefix else None,
            )
        finally:
            if prefix and prefix is not source:
                prefix.release()
        if sequence.exact and self.caching:
            self._note_branch(sequence, sequence.tokens[:reusable])

    def _note_branch(self, sequence: Sequence, tokens: Tokens) -> None:
        """Where a prompt parts from a cached one, the next may too. No state is there yet."""
        shared = self.prefixes.shared_length(sequence.scope, tokens)
        saved = (length for length in sequence.snapshot_lengths if length <= shared)
        if shared - max([sequence.length, *saved]) >= _WORTH_A_SNAPSHOT:
            sequence.save_state_at(shared)

    def _begin(
        self, sequence: Sequence, length: int, end: int, fill: Callable[[int, CacheEntry], None]
    ) -> None:
        sequence.entries, sequence.length = [store.new_entry() for store in sequence.stores], length
        sequence.version += 1
        try:
            for at, entry in enumerate(sequence.entries):
                fill(at, entry)
            self._extend(sequence, end)
            self._live[sequence] = None
        except BaseException:
            self.release(sequence)
            raise

    def _extend(self, sequence: Sequence, end: int) -> None:
        if end > sequence.length:
            sequence.version += 1
            reached = min([entry.reserve(sequence.length, end) for entry in sequence.entries])
            sequence.writable = range(sequence.length, reached)

    def _best_source(
        self, sequence: Sequence, tokens: Tokens
    ) -> tuple[Prefix[Saved] | Sequence | None, int]:
        if not tokens:
            return None, 0
        scope = sequence.scope
        best: Prefix[Saved] | Sequence | None
        best, longest = self.prefixes.find(scope, tokens)
        for other in self._live:
            # One token rules out most rows, at a fraction of the cost of comparing all.
            may_be_longer = longest < min(other.length, len(tokens)) and other.scope == scope
            if may_be_longer and other.tokens[longest] == tokens[longest]:
                length = min(common_length(tokens, other.tokens), other.length)
                if length > longest and length >= other.floor:
                    best, longest = other, length
        longest -= longest % sequence.block_length
        return (best, longest) if longest >= self._min_hit else (None, 0)

    def _save(self, sequence: Sequence, length: int) -> Prefix[Saved]:
        prefix = Prefix[Saved](sequence.scope, sequence.tokens[:length], [], sequence.may_persist)
        sequence.writable = range(0)  # its last page is about to be shared
        try:
            for entry in sequence.entries:
                prefix.saved.append(entry.save(length))
        except BaseException:
            prefix.release()
            raise
        return prefix

    def _with_room(self, attempt: Callable[[], None], evict_first: bool = False) -> bool:
        """Frees memory until the attempt succeeds. Returns False if that isn't enough.

        Moving memory between pools copies them. That is tried before eviction only a few times
        while memory stays short, and after that only once half of the cached prefixes are gone.
        With `evict_first`, it is tried only once all of them are.
        """
        spared = 0 if evict_first else len(self.prefixes) // 2
        while short := _shortage(attempt):
            self._was_short = True
            others = [pool for pool in self._pools() if pool is not short.pool]
            if sum(pool.give_up_unused() for pool in others):
                continue
            if (self._moves_left > 0 and not evict_first) or len(self.prefixes) <= spared:
                resizes = self.budget.resizes
                succeeded = self._after_moving_memory(attempt, others)
                self._moves_left -= self.budget.resizes > resizes
                if succeeded:
                    return True
            if not self._free_some():
                return False
        return True

    def _after_moving_memory(self, attempt: Callable[[], None], others: list[BlockPool]) -> bool:
        for spare, growth in _MOVES:
            for pool in others if spare < 1 else ():
                pool.trim(spare)
            if self._succeeds(attempt, growth):
                return True
        return False

    def _succeeds(self, attempt: Callable[[], None], growth: Growth) -> bool:
        self.budget.growth = growth
        try:
            return not _shortage(attempt)
        finally:
            self.budget.growth = Growth.AMPLE

    def _pools(self) -> Iterator[BlockPool]:
        for store in self._stores:
            yield from store.pools()


def _shortage(attempt: Callable[[], None]) -> NoRoom | None:
    try:
        attempt()
    except NoRoom as short:
        return short.with_traceback(None)
    return None
