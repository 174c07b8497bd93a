"""Paged KV: rows and cached prefixes share the pages of one pool, and copy before they write."""

from collections.abc import Iterable
from dataclasses import dataclass

from stepfuse.runtime.cache.block_pool import Budget, Cell, Medium, Shelf
from stepfuse.runtime.cache.store import Extract


class PageStore:
    forgets = False

    def __init__(self, medium: Medium, budget: Budget, block_size: int) -> None:
        self._shelf = Shelf(medium, budget, growth=2)
        self._block_size = block_size
        self._page_bytes = block_size * medium.token_bytes

    def hold(self) -> "Pages":
        return Pages(self._shelf, self._block_size, [])

    def shelves(self) -> Iterable[Shelf]:
        return (self._shelf,)

    def bytes_for(self, length: int) -> int:
        return -(-length // self._block_size) * self._page_bytes


@dataclass
class Pages:
    """A page table. It serves as a row's holding and as a saved prefix."""

    shelf: Shelf
    block_size: int
    cells: list[Cell]
    floor: int = 0

    def reserve(self, start: int, end: int) -> None:
        size, count = self.block_size, self._count(end)
        held = min(count, len(self.cells))
        shared = [at for at in range(start // size, held) if self.cells[at].refs > 1]
        if not shared and count == held:
            return
        fresh = self.shelf.take(len(shared) + count - held, size)
        for at in shared:
            old, self.cells[at] = self.cells[at], fresh.pop()
            if (kept := start - at * size) > 0:
                pool = self.shelf.pool
                pool.write([self.cells[at]], pool.read([old], kept), kept)
            self.shelf.drop([old])
        self.cells += fresh

    def wrote(self, end: int) -> None:
        pass

    def save(self, length: int) -> "Pages":
        saved = Pages(self.shelf, self.block_size, [])
        saved.restore(self, length, length)
        return saved

    def restore(self, saved: "Pages", length: int, end: int) -> None:
        self.cells = saved.cells[: self._count(length)]
        for cell in self.cells:
            cell.refs += 1

    def extract(self, length: int) -> Extract:
        return Extract(self.shelf.pool.read(self.cells[: self._count(length)], length))

    def insert(self, extract: Extract, length: int, end: int) -> None:
        self.reserve(0, end)
        self.shelf.pool.write(self.cells[: self._count(length)], extract.tensors, length)

    def release(self) -> None:
        self.shelf.drop(self.cells)
        self.cells = []

    def _count(self, length: int) -> int:
        return -(-length // self.block_size)
