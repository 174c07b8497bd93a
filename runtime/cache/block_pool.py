"""Accounts for KV memory. A shelf is a set of equal cells: the slots of a slab, or pages."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


@dataclass(eq=False)
class Block:
    index: int
    need: int
    """The tokens that must survive if the shelf gets narrower."""
    refs: int = 1


class Storage(Protocol):
    """The tensors behind a shelf: `blocks` by `width` tokens, for each of a group's layers."""

    def resize(self, keep: Sequence[int], blocks: int, width: int) -> None:
        """Take the new shape, with the cells in `keep` at the front."""

    def read(self, blocks: Sequence[Block], length: int) -> Any:
        """A copy of the first tokens of some cells, taken one after the other."""

    def write(self, blocks: Sequence[Block], copy: Any, length: int) -> None: ...

    def encoded(self, copy: Any) -> Any:
        """A plain pool's copy, in this pool's codec."""


class StorageSpec(NamedTuple):
    """How to store the KV of one group of layers."""

    token_bytes: int
    new_storage: Callable[[], Storage]


class NoRoom(Exception):
    def __init__(self, pool: "BlockPool | None" = None) -> None:
        self.pool = pool


@dataclass
class Budget:
    limit: int
    used: int = 0
    exact: bool = False
    """Shelves grow by what is asked, with nothing to spare."""

    @property
    def free(self) -> int:
        return self.limit - self.used


def round_up(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, ...: few sizes mean few copies and few shapes."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return -(-size // step) * step


class BlockPool:
    """Grows as cells are taken and shrinks as they are returned. All of it counts as used."""

    def __init__(self, storage_spec: StorageSpec, budget: Budget, growth: int = 1) -> None:
        self.storage = storage_spec.new_storage()
        self.width = 0
        self.expected = 0
        """Cells that will soon be taken in all. It grows to that at once, when it must grow."""
        self._blocks: list[Block | None] = []
        self._taken = 0
        self._token_bytes = storage_spec.token_bytes
        self._budget = budget
        self._growth = growth

    def __len__(self) -> int:
        return self._taken

    @property
    def bytes(self) -> int:
        return self.bytes_of(self._blocks)

    def bytes_of(self, blocks: Sized) -> int:
        return len(blocks) * self.width * self._token_bytes

    def take(self, count: int, need: int) -> list[Block]:
        """The lowest free cells, each at least `need` wide. All of them, or NoRoom."""
        self._fit(self._taken + count, need)
        taken, index = [], -1
        for _ in range(count):
            index = self._blocks.index(None, index + 1)
            self._blocks[index] = block = Block(index, need)
            taken.append(block)
        self._taken += count
        return taken

    def widen(self, block: Block, need: int) -> None:
        self._fit(self._taken, need)
        block.need = max(block.need, need)

    def drop(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            assert block.refs > 0, "a cell was freed twice"
            block.refs -= 1
            if not block.refs:
                self._blocks[block.index] = None
                self._taken -= 1

    def relax(self) -> None:
        """Give back memory if most of it is spare. The slack keeps a busy shelf from flapping."""
        share = len(self._blocks) * self.width / (4 * self._growth)
        if all(self._taken * block.need <= share for block in self._blocks if block):
            self.trim()

    def trim(self) -> bool:
        """Give back all spare memory, and say whether there was any."""
        before = self.bytes
        self._resize(self._taken, self._widest())
        return self.bytes < before

    def _widest(self) -> int:
        return max((block.need for block in self._blocks if block), default=0)

    def _fit(self, count: int, need: int) -> None:
        if count <= len(self._blocks) and need <= self.width:
            return
        width = max(need, self._widest())
        affordable = (self._budget.free + self.bytes) // (width * self._token_bytes)
        if count > affordable:
            raise NoRoom(self)
        wanted = len(self._blocks)
        if count > wanted:
            wanted, self.expected = round_up(max(count * self._growth, self.expected)), 0
        self._resize(count if self._budget.exact else min(wanted, affordable), width)

    def _resize(self, count: int, width: int) -> None:
        if (count, width) == (len(self._blocks), self.width):
            return
        live = [block for block in self._blocks if block]
        self.storage.resize([block.index for block in live], count, width)
        for index, block in enumerate(live):
            block.index = index
        self._budget.used -= self.bytes
        self._blocks, self.width = [*live, *[None] * (count - len(live))], width
        self._budget.used += self.bytes
