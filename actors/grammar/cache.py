"""Remembers what was compiled most recently."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class CompileCache(Generic[T]):
    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[Hashable, T] = OrderedDict()

    async def get(self, key: Hashable, build: Callable[[], Awaitable[T]]) -> T:
        """Requests that miss together each build, and all get the result that came first."""
        if key not in self._entries:
            self._entries.setdefault(key, await build())
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        self._entries.move_to_end(key)
        return self._entries[key]
