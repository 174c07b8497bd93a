"""Remembers what was compiled most recently, and compiles each thing once at a time."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

import anyio

T = TypeVar("T")


class CompileCache(Generic[T]):
    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._building: dict[Hashable, anyio.Event] = {}

    async def get(self, key: Hashable, build: Callable[[], Awaitable[T]]) -> T:
        """Requests that miss together wait for the first. If that one fails or leaves, each builds
        for itself, since an error names the field of its own request."""
        if building := self._building.get(key):
            await building.wait()
        if key not in self._entries:
            self._building[key] = built = anyio.Event()
            try:
                self._entries.setdefault(key, await build())
            finally:
                built.set()
                self._building.pop(key, None)
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        self._entries.move_to_end(key)
        return self._entries[key]
