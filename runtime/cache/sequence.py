"""One row's tokens, and the cache entries that hold their KV."""

from array import array
from dataclasses import dataclass, field
from typing import cast

from stepfuse.runtime.cache.prefixes import Prefix, Tokens
from stepfuse.runtime.cache.store import BlockTable, CacheEntry, Saved, Store

# A state is large, so a row saves few.
_MOST_SNAPSHOTS = 6


@dataclass(eq=False)
class Sequence:
    """Tokens, of which the first `length` are in the KV. Without entries, `length` is 0."""

    stores: list[Store]
    scope: str
    tokens: Tokens = field(default_factory=lambda: array("i"))
    length: int = 0
    entries: list[CacheEntry] = field(default_factory=list)
    may_persist: bool = False
    """Its KV may go to the disk cache, and come from it."""
    snapshot_lengths: tuple[int, ...] = ()
    """Lengths at which a forward must end, so that its state can be saved there."""
    exact: bool = False
    """It has a state that is right at one length alone."""
    block_length: int = 1
    """A token's KV depends on its whole block, so `length` is a multiple of this."""
    unsettled_from: int | None = None
    """Tokens from here on may be taken back. Proposals always may, and aren't in `tokens`."""
    writable: range = range(0)
    """Positions that are reserved already, and shared with nobody."""
    version: int = 0
    """Changes whenever its block tables may have."""
    source: "Prefix[Saved] | None" = None
    """The cached prefix that it began from."""

    @property
    def settled(self) -> int:
        return len(self.tokens) if self.unsettled_from is None else self.unsettled_from

    @property
    def block_tables(self) -> list[BlockTable]:
        """The entries of a packed model's sequence."""
        return cast(list[BlockTable], self.entries)

    @property
    def behind(self) -> int:
        return len(self.tokens) - self.length

    @property
    def slot_order(self) -> tuple[int, int]:
        """In this order, attention slices unpaged rows' slots rather than gathering them."""
        table = self.block_tables[0]
        return table.pool.width, table.blocks[0].index

    @property
    def floor(self) -> int:
        """The shortest length that a prefix saved from it now could serve."""
        return self.length if self.exact else max(entry.floor for entry in self.entries)

    def before_snapshot(self, count: int) -> int:
        """Returns how many of its next `count` tokens come before its state is to be saved."""
        return min([count, *(at - self.length for at in self.snapshot_lengths if at > self.length)])

    def save_state_at(self, length: int) -> bool:
        """Asks for a snapshot where another prompt branches off. Returns whether one will come."""
        if length not in self.snapshot_lengths and len(self.snapshot_lengths) < _MOST_SNAPSHOTS:
            self.snapshot_lengths += (length,)
        return length in self.snapshot_lengths
