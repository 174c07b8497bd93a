"""Paged KV: rows and cached prefixes share the pages of one pool, and copy before they write."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from stepfuse.runtime.cache.block_pool import Block, BlockPool, Budget, StorageSpec
from stepfuse.runtime.cache.store import KVCopy, Ring


@dataclass
class PageStore(Ring):
    """With a `window`, the ring must be a whole number of pages."""

    storage_spec: StorageSpec
    budget: Budget
    block_size: int
    window: int | None = None
    slack: int = 0

    def __post_init__(self) -> None:
        self.pool = BlockPool(self.storage_spec, self.budget, growth=2)
        super().__post_init__()

    def new_entry(self) -> "Pages":
        return Pages(self)

    def pools(self) -> Iterable[BlockPool]:
        return (self.pool,)

    def bytes_for(self, length: int) -> int:
        return self.pages_for(length) * self.block_size * self.storage_spec.token_bytes

    def expect(self, lengths: Iterable[int]) -> None:
        pass

    def pages_for(self, length: int) -> int:
        return -(-min(length, self.ring or length) // self.block_size)


@dataclass
class Pages:
    """A table of pages. It serves both as a row's block table and as a saved prefix."""

    store: PageStore
    blocks: list[Block] = field(default_factory=list)
    reach: int = 0
    """In a ring, the furthest write, rolled back or not."""

    @property
    def pool(self) -> BlockPool:
        return self.store.pool

    @property
    def floor(self) -> int:
        return self.store.floor_after(self.reach)

    def reserve(self, start: int, end: int) -> int:
        size, count = self.store.block_size, self.store.pages_for(end)
        pages, held = range(start // size, -(-end // size)), min(count, len(self.blocks))
        written = (page % count for page in pages[:count])
        shared = [at for at in written if at < held and self.blocks[at].refs > 1]
        if shared or count > held:
            fresh = self.pool.take(len(shared) + count - held, size)
            for at in shared:
                old, self.blocks[at] = self.blocks[at], fresh.pop()
                if at * size < start:
                    self.pool.storage.copy(old, self.blocks[at], min(start - at * size, size))
                self.pool.drop([old])
            self.blocks += fresh
        return pages.stop * size

    def wrote(self, end: int) -> None:
        self.reach = max(self.reach, end)

    def save(self, length: int) -> "Pages":
        saved = Pages(self.store)
        saved.restore(self, length, length)
        return saved

    def restore(self, saved: "Pages", length: int, end: int) -> None:
        self.reach = saved.reach if saved.floor else length
        self.blocks = saved.blocks[: self.store.pages_for(self.reach)]
        for block in self.blocks:
            block.refs += 1

    def extract(self, length: int) -> KVCopy:
        reach = self.reach if self.floor else 0
        return KVCopy(self.pool.storage.read(*self._holding(reach or length)), reach)

    def insert(self, copy: KVCopy, length: int, end: int) -> None:
        self.reach = copy.reach or length
        self.reserve(0, max(end, self.reach))
        blocks, kept = self._holding(self.reach)
        self.pool.storage.write(blocks, copy.tensors, kept)

    def release(self) -> None:
        self.pool.drop(self.blocks)
        self.blocks, self.reach = [], 0

    def _holding(self, length: int) -> tuple[list[Block], int]:
        """The pages that a row of this length fills, and how many tokens they have."""
        return self.blocks[: self.store.pages_for(length)], min(length, self.store.ring or length)
