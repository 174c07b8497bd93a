"""Paged KV: rows and cached prefixes share the pages of one pool, and copy before they write."""

from collections.abc import Iterable
from dataclasses import dataclass

from stepfuse.runtime.cache.block_pool import Block, BlockPool, Budget, StorageSpec
from stepfuse.runtime.cache.store import KVCopy


class PageStore:
    forgets = False

    def __init__(self, storage_spec: StorageSpec, budget: Budget, block_size: int) -> None:
        self._pool = BlockPool(storage_spec, budget, growth=2)
        self._block_size = block_size
        self._page_bytes = block_size * storage_spec.token_bytes

    def new_entry(self) -> "Pages":
        return Pages(self._pool, self._block_size, [])

    def pools(self) -> Iterable[BlockPool]:
        return (self._pool,)

    def bytes_for(self, length: int) -> int:
        return -(-length // self._block_size) * self._page_bytes


@dataclass
class Pages:
    """A table of pages. It serves both as a row's block table and as a saved prefix."""

    pool: BlockPool
    block_size: int
    blocks: list[Block]
    floor: int = 0

    def reserve(self, start: int, end: int) -> int:
        size, count = self.block_size, self._count(end)
        held = min(count, len(self.blocks))
        shared = [at for at in range(start // size, held) if self.blocks[at].refs > 1]
        if not shared and count == held:
            return count * size
        fresh = self.pool.take(len(shared) + count - held, size)
        for at in shared:
            old, self.blocks[at] = self.blocks[at], fresh.pop()
            if (kept := start - at * size) > 0:
                storage = self.pool.storage
                storage.write([self.blocks[at]], storage.read([old], kept), kept)
            self.pool.drop([old])
        self.blocks += fresh
        return count * size

    def wrote(self, end: int) -> None:
        pass

    def save(self, length: int) -> "Pages":
        saved = Pages(self.pool, self.block_size, [])
        saved.restore(self, length, length)
        return saved

    def restore(self, saved: "Pages", length: int, end: int) -> None:
        self.blocks = saved.blocks[: self._count(length)]
        for block in self.blocks:
            block.refs += 1

    def extract(self, length: int) -> KVCopy:
        return KVCopy(self.pool.storage.read(self.blocks[: self._count(length)], length))

    def insert(self, copy: KVCopy, length: int, end: int) -> None:
        self.reserve(0, end)
        self.pool.storage.write(self.blocks[: self._count(length)], copy.tensors, length)

    def release(self) -> None:
        self.pool.drop(self.blocks)
        self.blocks = []

    def _count(self, length: int) -> int:
        return -(-length // self.block_size)
