"""Loads models as requests need them, and unloads those that are idle or in the way."""

import math
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import partial

import anyio
import structlog
from anyio.abc import TaskGroup

from stepfuse.actors.batch import BatchActor
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.processor import InputProcessor
from stepfuse.actors.models.abilities import Abilities
from stepfuse.actors.models.adapters import AdapterRegistry
from stepfuse.actors.models.capabilities import capabilities
from stepfuse.actors.models.files import fetch_files
from stepfuse.actors.models.hosting import EngineHost
from stepfuse.actors.models.names import ModelNames
from stepfuse.actors.models.served import LoadedModel, ServedModel
from stepfuse.config.errors import ModelError, OverloadedError, StepfuseError, UnavailableError
from stepfuse.config.log import log
from stepfuse.config.long_work import cancelled_by
from stepfuse.config.models import configured_models, errors_of
from stepfuse.config.settings import Settings
from stepfuse.runtime.engine.messages import NoRoomForModel
from stepfuse.runtime.models.lora import Lora

# Running rows free their KV with no notice, so a model that waits for memory asks this often.
_RETRY_SECONDS = 0.25
# Reports from before a model was unloaded may still say that memory is short.
_STALE_SECONDS = 0.1


@dataclass
class _Load:
    """One attempt, which all requests that come meanwhile wait for."""

    ended: anyio.Event = field(default_factory=anyio.Event)
    error: StepfuseError | None = None


class ModelRegistry:
    """A model is never unloaded while it has users. One load or unload runs at a time."""

    def __init__(self, settings: Settings, batch: BatchActor, host: EngineHost) -> None:
        self.all = [
            ServedModel(each, AdapterRegistry(each, partial(self._keep_adapters, each.name)))
            for each in configured_models(settings)
        ]
        self.default, self.names = self.all[0], ModelNames(self.all)
        self.waiting = 0
        """Requests whose model is being loaded."""
        self._settings, self._batch, self._host = settings, batch, host
        self._turn, self._changed, self._idled = anyio.Lock(), anyio.Event(), anyio.Event()
        self._loads: dict[ServedModel, _Load] = {}
        self._tasks: TaskGroup | None = None
        self._missing = 0
        """The bytes of weights that must go, to help running rows."""
        batch.on_memory_short = self._note_shortage

    async def preload(self) -> None:
        for model in self.all:
            if model.config.preload:
                try:
                    await self._load(model)
                except NoRoomForModel as error:
                    problem = f"{model.config.table}.preload: the model doesn't fit: {error}"
                    raise ModelError(problem) from None
            elif os.path.isdir(model.config.settings.model.id):
                await self.names.kind_of(model)  # so that a listing has it

    def start(self, tasks: TaskGroup) -> None:
        """From now on it loads and unloads models, until `tasks` is cancelled."""
        self._tasks = tasks
        if self._settings.models:
            tasks.start_soon(self._unload_when_due)

    def stop(self, reason: str) -> None:
        """Ends every load, and fails the requests that wait for one."""
        self._host.cancelled.set()
        for load in self._loads.values():
            load.error = UnavailableError(reason)
            load.ended.set()

    @asynccontextmanager
    async def using(self, model: ServedModel) -> AsyncIterator[LoadedModel]:
        """Loads the model if need be, and keeps it loaded meanwhile."""
        self.hold(model)
        try:
            yield model.loaded or await self._when_loaded(model)
        finally:
            self.release(model)

    def hold(self, model: ServedModel) -> None:
        model.users += 1

    def release(self, model: ServedModel) -> None:
        model.users, model.last_used = model.users - 1, time.monotonic()
        if not model.users:
            self._idled.set()
            self._idled = anyio.Event()
            if model.config.idle_seconds:
                self._changed.set()

    async def _when_loaded(self, model: ServedModel) -> LoadedModel:
        if self.waiting >= (most := self._settings.server.limits.queue):
            raise OverloadedError(f"the queue is full: server.limits.queue is {most} requests")
        if not (load := self._loads.get(model)):
            assert self._tasks
            load = self._loads[model] = _Load()
            self._tasks.start_soon(self._load_on_demand, model, load)
        self.waiting += 1
        try:
            await load.ended.wait()
        finally:
            self.waiting -= 1
        if load.error:
            raise copy(load.error)
        assert model.loaded
        return model.loaded

    async def _load_on_demand(self, model: ServedModel, load: _Load) -> None:
        structlog.contextvars.clear_contextvars()  # it outlives the request that caused it
        try:
            model.state = "loading"
            await anyio.to_thread.run_sync(self._fetch, model, abandon_on_cancel=True)
            await self._load_when_it_fits(model)
        except StepfuseError as error:
            log.warning("a model wasn't loaded", model=model.name, reason=str(error))
            model.state = "unloaded" if isinstance(error, UnavailableError) else "failed"
            load.error = error
        except Exception as error:
            log.error("a model wasn't loaded", model=model.name, exc_info=error)
            model.state = "failed"
            load.error = ModelError(f"{model.config.table}: the load failed: {error!r}")
        del self._loads[model]
        load.ended.set()
        self._changed.set()

    def _fetch(self, model: ServedModel) -> None:
        """A long download must not hold up other models' loads."""
        with cancelled_by(self._host.cancelled), errors_of(model.config):
            fetch_files(model.config.settings)

    async def _load_when_it_fits(self, model: ServedModel) -> None:
        deadline, reason = math.inf, f"{model.name} needs the memory"
        while True:
            async with self._turn:
                if not model.users:
                    raise UnavailableError("no request waits for it any more")
                # A model may be idle for less time than it takes to ask the device thread.
                await self._unload_oldest(self._weights_in_way(model), reason)
                try:
                    return await self._load(model)
                except NoRoomForModel as error:
                    model.need, missing, shortage = error.need, error.missing, str(error)
                if await self._unload_oldest(missing, reason):
                    continue
            deadline = min(deadline, time.monotonic() + self._settings.memory.wait_seconds)
            if (left := deadline - time.monotonic()) <= 0:
                busy = ", ".join(each.name for each in self.all if each.loaded)
                raise UnavailableError(
                    f"there is no memory to load {model.name} while requests are running on "
                    f"{busy}: {shortage}. It waited for memory.wait_seconds; try again later"
                )
            with anyio.move_on_after(min(left, _RETRY_SECONDS)):
                while not self._can_free(self._weights_in_way(model)):
                    await self._idled.wait()

    def _weights_in_way(self, model: ServedModel) -> float:
        return sum(each.weight_bytes for each in self.all) - model.need.beside

    def _can_free(self, missing: float) -> bool:
        return 0 < missing <= sum(each.weight_bytes for each in self.all if each.is_idle)

    async def _load(self, model: ServedModel) -> None:
        config, device, began = model.config, self._batch.device, time.monotonic()
        model.state = "loading"
        with errors_of(config):
            info, pooling = await device.call(
                partial(self._host.load, config, model.need, device.lend)
            )
            try:
                await model.adapters.attach(info)
            except Exception:
                await self._free(model)
                raise
        processor = None
        if isinstance(info, ModelInfo) and info.generates:
            processor = InputProcessor(info, config, model.adapters.current, self._batch.metrics)
        loaded = LoadedModel(model.name, model.adapters, info, processor, pooling)
        model.loaded, model.state = loaded, "loaded"
        model.capabilities = capabilities(loaded, config.settings.memory.prefix_cache)
        model.abilities = Abilities(pooling.spec.kind if pooling else "generation", bool(processor))
        model.loads, model.last_used = model.loads + 1, time.monotonic()
        if self._settings.models:
            log.info("loaded", model=model.name, seconds=round(model.last_used - began, 1))

    async def _unload_when_due(self) -> None:
        """Unloads models when they have idled long enough, or when running rows need the memory."""
        while True:
            with anyio.move_on_after(min(map(_seconds_left, self.all))):
                await self._changed.wait()
            self._changed = anyio.Event()
            async with self._turn:
                for model in self.all:
                    if _seconds_left(model) <= 0:
                        await self._unload(model, "it is idle")
                if await self._unload_oldest(self._missing, "running requests need memory"):
                    await anyio.sleep(_STALE_SECONDS)
                self._missing = 0

    async def _unload_oldest(self, missing: float, reason: str) -> bool:
        """Unloads none unless the idle models together hold the bytes that are missing."""
        if helps := self._can_free(missing):
            idle = (model for model in self.all if model.is_idle)
            await self._unload(min(idle, key=lambda model: model.last_used), reason)
        return helps

    async def _unload(self, model: ServedModel, reason: str) -> None:
        log.info("unloading", model=model.name, reason=reason)
        model.loaded, model.state = None, "unloading"
        try:
            await self._free(model)
        except Exception as error:
            log.error("a model wasn't unloaded cleanly", model=model.name, exc_info=error)
        model.state = "loading" if model in self._loads else "unloaded"

    async def _free(self, model: ServedModel) -> None:
        device = self._batch.device
        await device.call(partial(self._host.unload, model.name, device.lend))

    async def _keep_adapters(self, name: str, adapters: list[Lora]) -> None:
        await self._batch.device.call(partial(self._host.keep_adapters, name, adapters))

    def _note_shortage(self, missing: int) -> None:
        if self._can_free(missing):
            self._missing = missing
            self._changed.set()


def _seconds_left(model: ServedModel) -> float:
    """Until it has been idle for its `idle_seconds`."""
    if not (model.is_idle and model.config.idle_seconds):
        return math.inf
    return model.last_used + model.config.idle_seconds - time.monotonic()
