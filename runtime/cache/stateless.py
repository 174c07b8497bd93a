"""The store of a model that reads each text in one forward, and so keeps nothing."""

from collections.abc import Iterable
from typing import Any

from stepfuse.runtime.cache.block_pool import BlockPool


class StatelessStore:
    """It is its own entry, for every row."""

    forgets = False
    floor = 0

    def new_entry(self) -> "StatelessStore":
        return self

    def pools(self) -> Iterable[BlockPool]:
        return ()

    def expect(self, lengths: Iterable[int]) -> None:
        pass

    def bytes_for(self, length: int) -> int:
        return 0

    def reserve(self, start: int, end: int) -> int:
        return end

    def save(self, length: int) -> "StatelessStore":
        return self

    def restore(self, saved: Any, length: int, end: int) -> None:
        pass

    def release(self) -> None:
        pass
