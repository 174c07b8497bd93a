"""Accounts for KV memory. A pool is a set of equal blocks: the slots of a slab, or pages."""

import math
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from enum import Enum, auto
from heapq import heappop, heappush
from typing import Any, NamedTuple, Protocol


@dataclass(eq=False)
class Block:
    index: int
    need: int
    """The tokens that must survive if the pool gets narrower."""
    refs: int = 1


class Storage(Protocol):
    """The tensors behind a pool: `blocks` by `width` tokens, for each of a group's layers."""

    def resize(self, keep: Sequence[int], blocks: int, width: int) -> None:
        """Takes the new shape, with the blocks in `keep` at the front."""

    def read(self, blocks: Sequence[Block], length: int) -> Any:
        """Returns a copy of the first tokens of some blocks, taken one after the other."""

    def write(self, blocks: Sequence[Block], copy: Any, length: int) -> None: ...

    def copy(self, source: Block, target: Block, length: int) -> None:
        """Copies at least a block's first tokens."""

    def zero(self, indices: Sequence[int]) -> None: ...

    def encoded(self, copy: Any) -> Any:
        """Returns a plain pool's copy in this pool's codec."""


class StorageSpec(NamedTuple):
    """How to store the KV of one group of layers."""

    token_bytes: int
    new_storage: Callable[[], Storage]


class NoRoom(Exception):
    def __init__(self, pool: "BlockPool | None" = None) -> None:
        self.pool = pool


class Growth(Enum):
    """How a full pool grows. Growing copies it, so the first of these is tried first."""

    AMPLE = auto()
    """By a quarter at least, or not at all."""
    AFFORDABLE = auto()
    EXACT = auto()
    """By what is asked, with nothing to spare."""


@dataclass
class Budget:
    limit: int
    most_copied: float = math.inf
    """Once a round has copied this many bytes of prefixes, it starts on no more of them."""
    used: int = 0
    growth: Growth = Growth.AMPLE
    resizes: int = 0
    """How often any pool has been resized, which renumbers its blocks."""
    copied: int = 0
    """The bytes of all prefixes that were saved or restored by copying. Pages are shared."""
    shared_free: Callable[[], int] | None = None
    """What is left of a budget that several models share."""

    @property
    def free(self) -> int:
        own = self.limit - self.used
        return min(own, self.shared_free()) if self.shared_free else own


def round_up(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, ...: few sizes mean few copies and few shapes."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return -(-size // step) * step


class _Size(NamedTuple):
    blocks: int = 0
    width: int = 0

    def covering(self, other: "_Size") -> "_Size":
        return _Size(max(self.blocks, other.blocks), max(self.width, other.width))


class BlockPool:
    """Grows as blocks are taken, and shrinks only to its recent peak. All of it counts as used."""

    def __init__(self, storage_spec: StorageSpec, budget: Budget, growth: int = 1) -> None:
        self.storage = storage_spec.new_storage()
        self.width = 0
        self.expected = 0
        """Blocks that will soon be taken in all. It grows to that at once, when it must grow."""
        self._blocks: list[Block | None] = []
        self._free: list[int] = []
        """A heap of indices."""
        self._token_bytes = storage_spec.token_bytes
        self._budget = budget
        self._growth = growth
        self._peak = self._earlier_peak = _Size()

    def __len__(self) -> int:
        return len(self._blocks) - len(self._free)

    @property
    def bytes(self) -> int:
        return self.bytes_of(self._blocks)

    @property
    def taken_bytes(self) -> int:
        """What a resize would copy."""
        return len(self) * self.width * self._token_bytes

    def bytes_of(self, blocks: Sized) -> int:
        return len(blocks) * self.width * self._token_bytes

    def take(self, count: int, need: int) -> list[Block]:
        """Returns the lowest free blocks, each at least `need` wide, or raises NoRoom."""
        self._fit(len(self) + count, need)
        taken = [Block(heappop(self._free), need) for _ in range(count)]
        for block in taken:
            self._blocks[block.index] = block
        return taken

    def widen(self, block: Block, need: int) -> None:
        self._fit(len(self), need)
        block.need = max(block.need, need)

    def drop(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            assert block.refs > 0, "a block was freed twice"
            block.refs -= 1
            if not block.refs:
                self._blocks[block.index] = None
                heappush(self._free, block.index)

    def zero_free_blocks(self) -> None:
        if self._free:
            self.storage.zero(self._free)

    def end_period(self) -> None:
        """Gives back memory if most of it was spare all through this period and the last."""
        self._shrink_to_peak(unless_over=1 / (4 * self._growth))
        self._earlier_peak, self._peak = self._peak, self._in_use()

    def forget_peak(self) -> None:
        self._peak = self._earlier_peak = self._in_use()

    def give_up_unused(self) -> bool:
        """Gives back what it hasn't needed lately, if that is much. Returns whether it did."""
        return self._shrink_to_peak(unless_over=0.6)

    def trim(self, spare: float = 0) -> None:
        """Keeps only this share of its spare blocks."""
        self.forget_peak()
        blocks, width = self._peak
        self._resize(blocks + int(spare * len(self._free)) if blocks else 0, width)

    def _shrink_to_peak(self, unless_over: float) -> bool:
        blocks, width = self._peak.covering(self._earlier_peak)
        if shrinks := blocks * width < unless_over * len(self._blocks) * self.width:
            self._resize(min(round_up(blocks), len(self._blocks)), width)
        return shrinks

    def _in_use(self) -> _Size:
        return _Size(len(self), max((block.need for block in self._blocks if block), default=0))

    def _fit(self, count: int, need: int) -> None:
        if count > len(self._blocks) or need > self.width:
            self._grow(count, need)
        if count > self._peak.blocks or need > self._peak.width:
            self._peak = self._peak.covering(_Size(count, need))

    def _grow(self, count: int, need: int) -> None:
        growth, have = self._budget.growth, len(self._blocks)
        ample = growth is Growth.AMPLE
        width = max(need, self.width if ample else self._in_use().width)
        affordable = (self._budget.free + self.bytes) // (width * self._token_bytes)
        if affordable < max(count, (have + have // 4 * (count > have)) * ample):
            raise NoRoom(self)
        wanted = have
        if count > have:
            wanted, self.expected = round_up(max(count * self._growth, self.expected)), 0
        self._resize(count if growth is Growth.EXACT else min(wanted, affordable), width)
        self._peak, self._earlier_peak = (
            _Size(min(peak.blocks, len(self._blocks)), min(peak.width, width))
            for peak in (self._peak, self._earlier_peak)
        )

    def _resize(self, count: int, width: int) -> None:
        if (count, width) == (len(self._blocks), self.width):
            return
        live = [block for block in self._blocks if block]
        self.storage.resize([block.index for block in live], count, width)
        for index, block in enumerate(live):
            block.index = index
        self._budget.used -= self.bytes
        self._blocks, self.width = [*live, *[None] * (count - len(live))], width
        self._free = list(range(len(live), count))
        self._budget.used += self.bytes
        self._budget.resizes += 1
