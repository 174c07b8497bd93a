"""Unpaged KV: a row has one slot in the slab for its length class, where attention reads it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from stepfuse.runtime.cache.block_pool import Budget, Cell, Medium, NoRoom, Shelf, round_up
from stepfuse.runtime.cache.store import Extract


def length_class(length: int, short: int) -> int:
    """0 up to `short`, and one more for each fourfold."""
    return (((max(length, 1) - 1) // short).bit_length() + 1) // 2


@dataclass
class SlabStore:
    """With a `window`, a slot wraps around after `window + slack` tokens.

    No step writes more than `slack` tokens, so it overwrites only what lies behind the window of
    the committed length, and any part of it can be rolled back.
    """

    medium: Medium
    budget: Budget
    short: int
    window: int | None = None
    slack: int = 0

    def __post_init__(self) -> None:
        self.slabs: dict[int, Shelf] = {}
        self.forgets = self.window is not None
        self.ring = self.window + self.slack if self.window else None

    def hold(self) -> "Slot":
        return Slot(self)

    def shelves(self) -> Iterable[Shelf]:
        return self.slabs.values()

    def bytes_for(self, length: int) -> int:
        return self.width_for(length) * self.medium.token_bytes

    def width_for(self, length: int) -> int:
        width = round_up(max(length, min(self.short, 256)))
        return min(width, self.ring or width)

    def class_for(self, length: int) -> int:
        return 0 if self.ring else length_class(length, self.short)

    def expect(self, lengths: Iterable[int]) -> None:
        """Rows of these lengths are about to start."""
        coming = Counter(map(self.class_for, lengths))
        for kind in {*coming, *self.slabs}:
            slab = self.slab(kind)
            slab.expected = len(slab) + coming[kind] if coming[kind] else 0

    def slab(self, kind: int) -> Shelf:
        if kind not in self.slabs:
            self.slabs[kind] = Shelf(self.medium, self.budget)
        return self.slabs[kind]


@dataclass
class Copy:
    content: Extract | None
    floor: int
    bytes: int
    budget: Budget

    def extract(self, length: int) -> Extract:
        assert self.content is not None
        return self.content

    def release(self) -> None:
        assert self.content is not None, "a copy was freed twice"
        self.budget.used -= self.bytes
        self.content = None


class Slot:
    shelf: Shelf

    def __init__(self, store: SlabStore) -> None:
        self.cells: list[Cell] = []
        self._store = store
        self._class = 0
        self._reach = 0  # the furthest write, rolled back or not

    @property
    def floor(self) -> int:
        ring = self._store.ring
        return self._reach - self._store.slack - 1 if ring and self._reach > ring else 0

    def reserve(self, start: int, end: int) -> None:
        store = self._store
        kind, width = store.class_for(end), store.width_for(end)
        if self.cells and kind > self._class and len(self.shelf) == 1 and not store.slab(kind):
            # Alone, the row takes its slab along, and never needs room for two copies.
            store.slabs[self._class], store.slabs[kind] = store.slabs[kind], self.shelf
            self._class = kind
        if self.cells and kind <= self._class:
            self.shelf.widen(self.cells[0], width)
            return
        shelf = store.slab(kind)
        cells = shelf.take(1, width)
        if self.cells:
            if start:
                shelf.pool.write(cells, self.shelf.pool.read(self.cells, start), start)
            self.shelf.drop(self.cells)
        self.shelf, self.cells, self._class = shelf, cells, kind

    def wrote(self, end: int) -> None:
        self._reach = max(self._reach, end)

    def save(self, length: int) -> Copy:
        budget = self._store.budget
        size = (self.shelf.width if self.floor else length) * self._store.medium.token_bytes
        if size > budget.free:
            raise NoRoom
        copy = Copy(self.extract(length), self.floor, size, budget)
        budget.used += size
        return copy

    def restore(self, saved: Copy, length: int, end: int) -> None:
        self.insert(saved.extract(length), length, end)

    def extract(self, length: int) -> Extract:
        kept = self.shelf.width if self.floor else length
        return Extract(self.shelf.pool.read(self.cells, kept), self._reach if self.floor else 0)

    def insert(self, extract: Extract, length: int, end: int) -> None:
        self._reach = extract.reach or length
        self.reserve(0, max(end, self._reach))
        kept = self.shelf.width if extract.reach else length
        self.shelf.pool.write(self.cells, extract.tensors, kept)

    def release(self) -> None:
        if self.cells:
            self.shelf.drop(self.cells)
        self.cells, self._reach = [], 0
