"""Tracks the adapters that requests may name, and those that running requests still need."""

import os
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable

import anyio

from stepfuse.config.errors import ConfigError, loggable_refusal
from stepfuse.config.models import ConfiguredModel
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
    """One model's. Its adapters stay in the host's memory while the model is unloaded."""

    def __init__(
        self, model: ConfiguredModel, keep: Callable[[list[Lora]], Awaitable[None]]
    ) -> None:
        """`keep` has the engine hold exactly the adapters given, if it is loaded."""
        self.names: dict[str, str] = {}
        """From an adapter's name to its content's hash. It is replaced, and never changed."""
        self._taken, self._keep = set(model.names), keep
        self._unread = dict(model.settings.adapters)
        self._shapes: dict[str, tuple[int, int]] | None = None
        self._held: dict[str, Lora] = {}
        self._users: Counter[str] = Counter()
        self._turn = anyio.Lock()

    @property
    def offered(self) -> list[str]:
        """Also those of the settings that wait for the model's first load."""
        return [*self.names, *self._unread]

    def current(self) -> dict[str, str]:
        return self.names

    async def attach(self, info: EngineInfo) -> None:
        """Gives the adapters to an engine that has just been loaded."""
        self._shapes = info.adaptable if info.generates else None
        async with self._turn:
            if self._held:
                await self._keep(list(self._held.values()))
        for name, folder in list(self._unread.items()):
            await self.mount(name, folder)

    async def mount(self, name: str, folder: str | os.PathLike[str]) -> None:
        """The model must be loaded."""
        _check_name(name, self._taken)
        if self._shapes is None:
            raise ConfigError(f"adapters.{name}: only a model that generates text takes adapters")
        adapter = await anyio.to_thread.run_sync(
            read_lora, name, named_path(f"adapters.{name}", folder), self._shapes
        )
        async with self._turn:
            await self._set_held(self._held | {adapter.hash: adapter})
            self.names = self.names | {name: adapter.hash}
            self._unread.pop(name, None)
        await self._tidy()

    async def unmount(self, name: str) -> None:
        if name not in self.offered:
            raise ConfigError(f"no adapter is mounted as {name!r}")
        self._unread.pop(name, None)
        self.names = {other: content for other, content in self.names.items() if other != name}
        await self._tidy()

    def check(self, contents: Iterable[str]) -> None:
        if any(content not in self.names.values() for content in contents):
            raise loggable_refusal("adapter: it is not mounted any more", "adapter")

    def hold(self, contents: Iterable[str]) -> None:
        """They stay in the engine until they are released, even if they are unmounted."""
        self._users.update(contents)

    async def release(self, contents: Collection[str]) -> None:
        if contents:
            self._users.subtract(contents)
            await self._tidy()

    async def _tidy(self) -> None:
        """Drops what has no name and no user."""
        async with self._turn:
            needed = {*self.names.values(), *+self._users}
            await self._set_held({key: each for key, each in self._held.items() if key in needed})

    async def _set_held(self, adapters: dict[str, Lora]) -> None:
        if adapters.keys() != self._held.keys():
            with anyio.CancelScope(shield=True):
                await self._keep(list(adapters.values()))
                self._held = adapters
