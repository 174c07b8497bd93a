"""Holds the loaded models' engines. Only the device thread calls it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from stepfuse.actors.models.loading import Supervision, load
from stepfuse.actors.models.text_side import ModelParts
from stepfuse.config.long_work import cancelled_by, in_slices
from stepfuse.config.models import ConfiguredModel
from stepfuse.config.settings import Settings
from stepfuse.runtime.engine.loop import EngineLoop, drop_locals
from stepfuse.runtime.engine.messages import MemoryNeed
from stepfuse.runtime.models.lora import Lora

if TYPE_CHECKING:
    from stepfuse.runtime.loading.resources import SharedResources

Lend = Callable[[float], None]


class EngineHost:
    """Loading and unloading go in slices, between which `lend` runs the other models' rounds."""

    def __init__(self, settings: Settings, loop: EngineLoop, supervision: Supervision) -> None:
        self.cancelled = threading.Event()
        """Any thread may set it, to stop a load at its next slice."""
        self._settings, self._loop, self._supervision = settings, loop, supervision
        self._stacks: dict[str, ExitStack] = {}
        self._shared_stack = ExitStack()
        self._resources: SharedResources | None = None

    def load(self, model: ConfiguredModel, need: MemoryNeed, lend: Lend) -> ModelParts:
        """Raises NoRoomForModel at once if what it is known to `need` isn't there."""
        stack = ExitStack()
        with cancelled_by(self.cancelled), in_slices(lend):
            if self._resources and need.weights:
                self._resources.make_room(need)
            try:
                loading = load(model.settings, self._shared, self._supervision)
                engine, parts = stack.enter_context(loading)
            except Exception as error:
                drop_locals(error)
                if self._resources and self._settings.models:
                    self._resources.give_back()
                raise
        self._stacks[model.name] = stack
        self._loop.add(model.name, engine)
        return parts

    def unload(self, name: str, lend: Lend) -> None:
        self._loop.remove(name)
        with in_slices(lend):
            self._stacks.pop(name).close()

    def keep_adapters(self, name: str, adapters: list[Lora]) -> None:
        if name in self._stacks:  # or it gets them when it is loaded again
            self._loop.engine(name).keep_adapters(adapters)

    def close(self) -> None:
        with self._shared_stack as everything:
            for stack in self._stacks.values():
                everything.push(stack)

    def _shared(self) -> "SharedResources":
        from stepfuse.runtime.loading.resources import SharedResources

        self._resources = self._resources or SharedResources(self._settings, self._shared_stack)
        return self._resources
