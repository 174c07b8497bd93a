"""Recurrent state: a row has one slot, whatever its length.

A state can't be cut back. So it takes in committed tokens only, and the slot keeps the mixer's
inputs for the others. The row's next forward folds in those that were accepted.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, cast

from stepfuse.runtime.cache.block_pool import Block, BlockPool, Budget, NoRoom, StorageSpec
from stepfuse.runtime.cache.spec import LOG_SIZE, MAX_UNCOMMITTED, StateSpec
from stepfuse.runtime.cache.store import KVCopy, SavedCopy
from stepfuse.runtime.cache.tensors import PoolTensors, Recurrence, StatePlace


class Progress(NamedTuple):
    """What a forward does with one row's slot. It goes through the logged tokens, then its own."""

    logged: int
    log_start: int
    """Where in the log the first of them lies."""
    committed: int
    """The state is stored after this many of all those tokens. Later ones stay in the log."""


@dataclass
class StateStore:
    spec: StateSpec
    layers: int
    storage_spec: StorageSpec
    budget: Budget
    recurrence: Recurrence
    rewritten: bool
    """Each forward copies the whole pool, so spare slots cost time, and shrinking costs little."""
    forgets = True

    def __post_init__(self) -> None:
        self.pool = BlockPool(self.storage_spec, self.budget)

    def new_entry(self) -> "StateSlot":
        return StateSlot(self)

    def pools(self) -> Iterable[BlockPool]:
        return (self.pool,)

    def bytes_for(self, length: int) -> int:
        return self.storage_spec.token_bytes

    def expect(self, lengths: Iterable[int]) -> None:
        coming = len(list(lengths))
        self.pool.expected = len(self.pool) + coming if coming else 0


class StateSlot:
    def __init__(self, store: StateStore) -> None:
        self.pool, self._store = store.pool, store
        self._tensors = cast(PoolTensors, store.pool.storage)
        self.blocks: list[Block] = []
        self.floor = 0
        """The tokens that the state has taken in."""
        self._log_start = 0

    def reserve(self, start: int, end: int) -> int:
        self.blocks = self.blocks or self.pool.take(1, 1)
        return sys.maxsize

    def advance(self, start: int, end: int, settled: int) -> Progress:
        """Takes note of a forward of these positions. Those from `settled` on may be taken back."""
        floor = min(max(self.floor, settled, end - MAX_UNCOMMITTED), end)
        progress = Progress(start - self.floor, self._log_start, floor - self.floor)
        self._log_start = (self._log_start + min(floor, start) - self.floor) % LOG_SIZE
        self.floor = floor
        return progress

    def wrote(self, end: int) -> None:
        pass

    def rewind(self, length: int) -> int:
        """Returns `length`, or 0 if the state is past it and the row must begin again."""
        if length >= self.floor:
            return length
        self.floor = 0
        return 0

    def save(self, length: int) -> SavedCopy:
        store = self._store
        if (size := store.layers * store.spec.saved_bytes) > store.budget.free:
            raise NoRoom
        return SavedCopy(self.extract(length), length, size, store.budget)

    def restore(self, saved: SavedCopy, length: int, end: int) -> None:
        self.insert(saved.extract(length), length, end)

    def extract(self, length: int) -> KVCopy:
        """The slot stays as it is."""
        place = StatePlace(length, length - self.floor, self._log_start)
        return KVCopy(self._tensors.read_state(self.blocks[0], place, self._store.recurrence))

    def insert(self, copy: KVCopy, length: int, end: int) -> None:
        self.reserve(0, end)
        self._tensors.write_state(self.blocks[0], copy.tensors, length)
        self._store.budget.copied += self._store.layers * self._store.spec.saved_bytes
        self.floor = length

    def release(self) -> None:
        self.pool.drop(self.blocks)
        self.blocks, self.floor = [], 0
        if self._store.rewritten and 4 * self.pool.taken_bytes < self.pool.bytes:
            self.pool.trim()
