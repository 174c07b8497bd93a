"""Unpaged KV: a row has one slot in the slab for its length class, where attention reads it."""

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from stepfuse.runtime.cache.block_pool import (
    Block,
    BlockPool,
    Budget,
    Growth,
    NoRoom,
    StorageSpec,
    round_up,
)
from stepfuse.runtime.cache.store import KVCopy, Ring, SavedCopy


def length_class(length: int, short: int) -> int:
    """0 up to `short`, and one more for each fourfold."""
    return (((max(length, 1) - 1) // short).bit_length() + 1) // 2


@dataclass
class SlabStore(Ring):
    storage_spec: StorageSpec
    budget: Budget
    short: int
    window: int | None = None
    slack: int = 0

    def __post_init__(self) -> None:
        self.slabs: dict[int, BlockPool] = {}
        super().__post_init__()

    def new_entry(self) -> "Slot":
        return Slot(self)

    def pools(self) -> Iterable[BlockPool]:
        return self.slabs.values()

    def bytes_for(self, length: int) -> int:
        return self.width_for(length) * self.storage_spec.token_bytes

    def width_for(self, length: int) -> int:
        width = round_up(max(length, min(self.short, 256)))
        return min(width, self.ring or width)

    def class_for(self, length: int) -> int:
        return 0 if self.ring else length_class(length, self.short)

    def expect(self, lengths: Iterable[int]) -> None:
        coming = Counter(map(self.class_for, lengths))
        for kind in {*coming, *self.slabs}:
            slab = self.slab(kind)
            slab.expected = len(slab) + coming[kind] if coming[kind] else 0

    def slab(self, kind: int) -> BlockPool:
        if kind not in self.slabs:
            self.slabs[kind] = BlockPool(self.storage_spec, self.budget)
        return self.slabs[kind]


class Slot:
    pool: BlockPool

    def __init__(self, store: SlabStore) -> None:
        self.blocks: list[Block] = []
        self._store = store
        self._class = 0
        self._reach = 0  # the furthest write, rolled back or not

    @property
    def floor(self) -> int:
        return self._store.floor_after(self._reach)

    def reserve(self, start: int, end: int) -> int:
        store = self._store
        kind, width = store.class_for(end), store.width_for(end)
        alone = self.blocks and len(self.pool) == 1 and store.budget.growth is not Growth.AMPLE
        if alone and kind > self._class and not store.slab(kind):
            # Short of memory, the row takes its slab along, and needs no room for two copies.
            store.slab(kind).trim()
            store.slabs[self._class], store.slabs[kind] = store.slabs[kind], self.pool
            self._class = kind
        if self.blocks and kind <= self._class:
            self.pool.widen(self.blocks[0], width)
        else:
            pool = store.slab(kind)
            blocks = pool.take(1, width)
            if self.blocks:
                if start:
                    pool.storage.write(blocks, self.pool.storage.read(self.blocks, start), start)
                self.pool.drop(self.blocks)
            self.pool, self.blocks, self._class = pool, blocks, kind
        return sys.maxsize if width == store.ring else width

    def wrote(self, end: int) -> None:
        self._reach = max(self._reach, end)

    def save(self, length: int) -> SavedCopy:
        budget = self._store.budget
        size = (self.pool.width if self.floor else length) * self._store.storage_spec.token_bytes
        if size > budget.free:
            raise NoRoom
        return SavedCopy(self.extract(length), self.floor, size, budget)

    def restore(self, saved: SavedCopy, length: int, end: int) -> None:
        self.insert(saved.extract(length), length, end)

    def extract(self, length: int) -> KVCopy:
        kept = self.pool.width if self.floor else length
        return KVCopy(self.pool.storage.read(self.blocks, kept), self._reach if self.floor else 0)

    def insert(self, copy: KVCopy, length: int, end: int) -> None:
        self._reach = copy.reach or length
        self.reserve(0, max(end, self._reach))
        kept = self.pool.width if copy.reach else length
        self.pool.storage.write(self.blocks, copy.tensors, kept)
        self._store.budget.copied += kept * self._store.storage_spec.token_bytes

    def release(self) -> None:
        if self.blocks:
            self.pool.drop(self.blocks)
        self.blocks, self._reach = [], 0
