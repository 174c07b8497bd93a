"""What a KV layout offers. There is one store for each group of alike layers."""

from collections.abc import Iterable
from typing import Any, Protocol

from stepfuse.runtime.kv.shelf import Cell, Shelf


class Saved(Protocol):
    """A prefix that stays as it is, whatever its row does next."""

    floor: int
    """The shortest length that it can be restored to. A sliding window raises this above 0."""

    def release(self) -> None: ...


class Holding(Protocol):
    """One row's part of a store. Position p lies in cell p // width % len(cells), at p % width.

    A method that raises NoRoom has changed nothing that matters.
    """

    shelf: Shelf
    cells: list[Cell]

    @property
    def floor(self) -> int: ...

    def reserve(self, start: int, end: int) -> None:
        """Make the positions from `start` to `end` writable, and keep those before."""

    def wrote(self, end: int) -> None: ...

    def save(self, length: int) -> Saved: ...

    def restore(self, saved: Any, length: int, end: int) -> None:
        """Begin with a saved prefix's first tokens. The row will soon reach `end`."""

    def release(self) -> None: ...


class Store(Protocol):
    forgets: bool
    """Rows drop what lies behind a window, so the end of a prompt needs a snapshot."""

    def hold(self) -> Holding: ...

    def shelves(self) -> Iterable[Shelf]: ...

    def bytes_for(self, length: int) -> int:
        """What a row of this length costs when it is alone."""
