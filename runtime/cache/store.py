"""What a KV layout offers. There is one store for each group of alike layers."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from stepfuse.runtime.cache.block_pool import Block, BlockPool, Budget


class Ring:
    """A store whose rows, if it has a `window`, wrap around after `window + slack` tokens.

    No step writes more than `slack` tokens, so it overwrites only what lies behind the window of
    the committed length, and any part of it can be rolled back.
    """

    window: int | None
    slack: int

    def __post_init__(self) -> None:
        self.forgets = self.window is not None
        self.ring = self.window + self.slack if self.window else None

    def floor_after(self, reach: int) -> int:
        """The shortest length that a row can go back to, once it has written up to `reach`."""
        return reach - self.slack - 1 if self.ring and reach > self.ring else 0


class KVCopy(NamedTuple):
    """A copy of a row's KV that belongs to no store."""

    tensors: Any
    reach: int = 0
    """If a window has wrapped around, its furthest write. The tensors are then the whole ring."""
    coded: bool = False
    """It is past `quantized_kv_start`."""
    head: str = ""
    """Set if it holds hidden states, to the fingerprint of the draft head that they are for."""
    first: int = 0
    """The position of the first of those."""


class Saved(Protocol):
    """A prefix that stays as it is, whatever its row does next."""

    @property
    def floor(self) -> int:
        """The shortest length that it can be restored to. A window or a state raises this."""

    def release(self) -> None: ...


class SavedCopy:
    """A prefix that is a copy, and counts against the budget until it is released."""

    def __init__(self, content: KVCopy, floor: int, size: int, budget: Budget) -> None:
        self.floor, self._size, self._budget = floor, size, budget
        self._content: KVCopy | None = content
        budget.used += size
        budget.copied += size

    def extract(self, length: int) -> KVCopy:
        assert self._content is not None
        return self._content

    def release(self) -> None:
        assert self._content is not None, "a copy was freed twice"
        self._budget.used -= self._size
        self._content = None


class CacheEntry(Saved, Protocol):
    """One row's part of a store. A method that raises NoRoom has changed nothing that matters."""

    def reserve(self, start: int, end: int) -> int:
        """Makes the positions from `start` to `end` writable, and keeps those before.

        Returns the position up to which the row can then grow without reserving again.
        """

    def save(self, length: int) -> Saved: ...

    def restore(self, saved: Any, length: int, end: int) -> None:
        """Begins with a saved prefix's first tokens. The row will soon reach `end`."""


class Copyable(Saved, Protocol):
    def extract(self, length: int) -> KVCopy: ...


class BlockTable(CacheEntry, Copyable, Protocol):
    """A row's blocks in a pool. Position p lies in block p // width % len(blocks), at p % width."""

    @property
    def pool(self) -> BlockPool: ...

    @property
    def blocks(self) -> list[Block]: ...

    def wrote(self, end: int) -> None: ...

    def save(self, length: int) -> Copyable: ...

    def insert(self, copy: KVCopy, length: int, end: int) -> None:
        """Does what `restore` does, from a copy."""


class Store(Protocol):
    forgets: bool
    """Rows can't go back to every earlier length, so a prefix must be saved as they pass it."""

    def new_entry(self) -> CacheEntry: ...

    def pools(self) -> Iterable[BlockPool]: ...

    def bytes_for(self, length: int) -> int:
        """Returns what a row of this length costs when it is alone."""

    def expect(self, lengths: Iterable[int]) -> None:
        """Rows of these lengths are about to start, so a pool can grow once for all of them."""


class PooledStore(Store, Protocol):
    def new_entry(self) -> BlockTable: ...
