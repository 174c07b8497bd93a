"""Tracks the adapters that requests may name, and those that running requests still need."""

import os
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable

import anyio

from stepfuse.config.errors import ConfigError, RequestError
from stepfuse.config.paths import named_path
from stepfuse.runtime.engine.messages import EngineInfo
from stepfuse.runtime.models.lora import Lora, check_lora, read_lora


def check_adapter(name: str, folder: str, taken: Collection[str]) -> None:
    """Refuses what no model could mount. `taken` has the model's own names."""
    _check_name(name, taken)
    check_lora(name, named_path(f"adapters.{name}", folder))


def _check_name(name: str, taken: Collection[str]) -> None:
    if not name or name in taken:
        raise ConfigError(f"adapters.{name}: an adapter needs a name that isn't the model's")


class AdapterRegistry:
    def __init__(
        self, info: EngineInfo, taken: Iterable[str], keep: Callable[[list[Lora]], Awaitable[None]]
    ) -> None:
        """`keep` has the engine hold exactly the adapters given."""
        self.names: dict[str, str] = {}
        """From an adapter's name to its content's hash. It is replaced, and never changed."""
        self._shapes, self._taken, self._keep = info.adaptable, set(taken), keep
        self._held: dict[str, Lora] = {}
        self._users: Counter[str] = Counter()
        self._turn = anyio.Lock()

    async def mount(self, name: str, folder: str | os.PathLike[str]) -> None:
        _check_name(name, self._taken)
        adapter = await anyio.to_thread.run_sync(
            read_lora, name, named_path(f"adapters.{name}", folder), self._shapes
        )
        async with self._turn:
            await self._hold(self._held | {adapter.hash: adapter})
            self.names = self.names | {name: adapter.hash}
        await self.tidy()

    async def unmount(self, name: str) -> None:
        if name not in self.names:
            raise ConfigError(f"no adapter is mounted as {name!r}")
        self.names = {other: content for other, content in self.names.items() if other != name}
        await self.tidy()

    def check(self, contents: Iterable[str]) -> None:
        if any(content and content not in self.names.values() for content in contents):
            raise RequestError("adapter: it is not mounted any more", "adapter")

    def count(self, contents: Iterable[str], change: int) -> None:
        for content in filter(None, contents):
            self._users[content] += change

    async def tidy(self) -> None:
        """Drop what has no name and no user."""
        async with self._turn:
            needed = {*self.names.values(), *+self._users}
            await self._hold({key: each for key, each in self._held.items() if key in needed})

    async def _hold(self, adapters: dict[str, Lora]) -> None:
        if adapters.keys() != self._held.keys():
            with anyio.CancelScope(shield=True):
                await self._keep(list(adapters.values()))
                self._held = adapters
