"""`Runtime`: supervises the models and the actors, and admits requests."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from itertools import count
from typing import Any, Self

import anyio
import msgspec
import numpy as np
import structlog
from anyio.abc import TaskGroup, TaskStatus
from msgspec.structs import replace

from stepfuse.actors.arguments import Source, check_request, config_from, listed
from stepfuse.actors.batch import BatchActor
from stepfuse.actors.checkpoints.checkpoint import Checkpoint, restored
from stepfuse.actors.checkpoints.journal import Journal
from stepfuse.actors.checks import checked
from stepfuse.actors.choices import Choices
from stepfuse.actors.inputs.arrival import Arrival, arriving
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.prepared import PreparedRequest
from stepfuse.actors.inputs.totals import check_choices
from stepfuse.actors.loop_guard import LoopGuard
from stepfuse.actors.models.hosting import EngineHost
from stepfuse.actors.models.loading import Supervision
from stepfuse.actors.models.preflight import check_before_loading
from stepfuse.actors.models.registry import ModelRegistry
from stepfuse.actors.models.served import LoadedModel, ServedModel
from stepfuse.actors.pooling import PoolingActor, PoolingResult
from stepfuse.actors.retrieval.requests import EmbedRequest, RerankRequest
from stepfuse.actors.stream import Stream
from stepfuse.actors.types import Caller, Request, RerankResult, Result
from stepfuse.config.errors import (
    ConfigError,
    RanksLost,
    RequestError,
    UnavailableError,
    loggable_refusal,
)
from stepfuse.config.loading import Config
from stepfuse.config.log import log
from stepfuse.runtime.engine.thread import DeviceThread
from stepfuse.runtime.models.pooling_spec import Kind

_ANYONE = Caller()


class Runtime:
    """Served models. Get one from `Runtime.open`, and use it on the event loop that opened it."""

    def __init__(
        self,
        config: Config,
        models: ModelRegistry,
        batch: BatchActor,
        journal: Journal,
        tasks: TaskGroup,
    ) -> None:
        self.config = config
        self.journal = journal
        self.registry = models
        self.batch = batch
        self.stopped: str | None = None
        """Why no request is admitted any more."""
        self.ranks_lost: asyncio.Future[RanksLost] = asyncio.Future()
        """It gets the error if a rank is lost, after which the process should end."""
        self._tasks, self._loop_guard = tasks, LoopGuard()
        self._streams: set[Stream] = set()
        self._poolings: set[PoolingActor] = set()
        self._workers = anyio.CapacityLimiter(4)
        self._numbers, self._mounting = count(), anyio.Lock()
        self._batching = anyio.CancelScope()

    @classmethod
    @asynccontextmanager
    async def open(cls, source: Source) -> AsyncIterator[Self]:
        """`source` is a model's name on the hub or its folder, or else settings: a `.toml` file,
        a dict of the same shape, or a `Config`."""
        config = config_from(source)
        await anyio.to_thread.run_sync(check_before_loading, config, abandon_on_cancel=True)
        raised: BaseException | None = None
        async with (
            _journal(config) as journal,
            _preloaded(config) as (models, batch),
            anyio.create_task_group() as tasks,
        ):
            runtime = cls(config, models, batch, journal, tasks)
            try:
                await tasks.start(runtime._run_batch)
                yield runtime
            except BaseException as error:  # the task group would wrap it in a group
                raised = error
            runtime.stop("the runtime is closed")
        if raised:
            raise raised

    @property
    def capabilities(self) -> dict[str, Any]:
        """The default model's, and under `models` each one's, as far as they are known."""
        each = {
            model.name: {"state": model.state, "kind": model.kind} | model.capabilities
            for model in self.registry.all
        }
        return each[self.registry.default.name] | {"models": each}

    @property
    def model_info(self) -> ModelInfo:
        """The default model's. It must be loaded, and be one that generates."""
        assert self.registry.default.loaded
        return self.registry.default.loaded.generation

    @property
    def adapters(self) -> list[str]:
        return [name for model in self.registry.all for name in model.adapters.offered]

    async def mount_adapter(
        self, name: str, folder: str | os.PathLike[str], *, model: str | None = None
    ) -> None:
        """Replaces any of that name. Running requests keep the one that they began with."""
        async with self.using(model, "generation") as loaded, self._mounting:
            owner = self.registry.names.listed().get(name)
            if owner and owner.name != loaded.name:
                raise ConfigError(f"adapters.{name}: {owner.config.table} uses that name")
            await loaded.adapters.mount(name, folder)

    async def unmount_adapter(self, name: str) -> None:
        self._check_running()
        await self.registry.names.listed().get(name, self.registry.default).adapters.unmount(name)

    @asynccontextmanager
    async def using(self, name: str | None, kind: Kind) -> AsyncIterator[LoadedModel]:
        """Finds the model that a request names, and keeps it loaded meanwhile."""
        self._check_running()
        model = await self.registry.names.find(checked(name, str | None, "model"), kind)
        self._check_running()
        async with self.registry.using(model) as loaded:
            model.require(kind)  # its load may have shown more
            yield loaded

    async def embed(
        self,
        texts: str | Sequence[str | Sequence[int]],
        model: str | None = None,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> np.ndarray:
        """A row of float32 for each text, or one vector for a lone string."""
        fields = {"model": model, "prompt_name": prompt_name, "dimensions": dimensions}
        given = [texts] if isinstance(texts, str) else listed(texts)
        request = checked(fields | {"texts": given, "truncate": truncate}, EmbedRequest)
        vectors = (await self.pool(request)).vectors
        return vectors[0] if isinstance(texts, str) else vectors

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        model: str | None = None,
        *,
        top_n: int | None = None,
        instruction: str | None = None,
        truncate: bool = False,
    ) -> list[RerankResult]:
        """Each document's index and score, the best first."""
        fields = {"query": query, "documents": listed(documents), "model": model, "top_n": top_n}
        request = checked(
            fields | {"instruction": instruction, "truncate": truncate}, RerankRequest
        )
        return (await self.pool(request)).ranked(request.top_n)

    async def pool(
        self, request: EmbedRequest | RerankRequest, caller: Caller = _ANYONE
    ) -> PoolingResult:
        """Runs a row for each input. Cancelling it frees them."""
        kind: Kind = "embedding" if isinstance(request, EmbedRequest) else "rerank"
        field = "texts" if kind == "embedding" else "documents"
        check_choices(len(getattr(request, field)), field, self.config.server.limits, caller)
        if request.model in self.adapters:
            raise loggable_refusal("model: an adapter can only generate text", "model")
        async with self.using(request.model, kind) as model:
            self._check_running()
            self._poolings.add(actor := PoolingActor(request, model, self._arriving(caller)))
            try:
                return await actor.run(self.batch, self._workers)
            finally:
                self._poolings.discard(actor)

    async def generate(self, request: Request) -> Result:
        async with self.stream(request) as events:
            return await events.result()

    def stream(self, request: Request) -> AbstractAsyncContextManager[Stream]:
        """Entering checks and admits the request. Leaving ends it, and frees its rows."""
        return self.stream_together([request])

    @asynccontextmanager
    async def stream_together(
        self, requests: Sequence[Request], one_token_deltas: bool = False, caller: Caller = _ANYONE
    ) -> AsyncIterator[Stream]:
        """One stream for several requests, with their choices numbered one after the other."""
        self._check_running()
        for request in requests:
            check_request(request)
        arrival = self._arriving(caller)
        adapters = self.adapters  # as they are now: one may be unmounted while its model loads
        async with self.using(requests[0].model, "generation") as model:
            adapted = [_with_named_adapter(request, adapters) for request in requests]
            prepared = await model.inputs.prepare(adapted, arrival)
            stream = await self._admit(prepared, model, arrival, one_token_deltas)
        with closing(stream):
            yield stream

    @asynccontextmanager
    async def resume(
        self, checkpoint: Mapping[str, Any] | str | bytes, images: Sequence[Any] = ()
    ) -> AsyncIterator[Stream]:
        """Go on from a stream's `checkpoint()` or its JSON text, given the same images."""
        self._check_running()
        start = await anyio.to_thread.run_sync(
            restored, checkpoint, abandon_on_cancel=True, limiter=self._workers
        )
        sources = [(f"images[{at}]", image) for at, image in enumerate(images)]
        # Where it began, the model may have had another name. Its fingerprint is checked anyway.
        name = start.model_name if start.model_name in self.config.models else None
        async with self.replay(start, name, sources, one_token_deltas=False) as stream:
            yield stream

    @asynccontextmanager
    async def replay(
        self,
        start: Checkpoint,
        name: str | None,
        images: list[tuple[str, Any]],
        one_token_deltas: bool,
        caller: Caller = _ANYONE,
    ) -> AsyncIterator[Stream]:
        arrival = self._arriving(caller)
        async with self.using(name, "generation") as model:
            prepared = await model.inputs.resume(start, images, arrival)
            stream = await self._admit(prepared, model, arrival, one_token_deltas)
        with closing(stream):
            yield stream

    async def tokenize(self, request: Request, framed: bool) -> tuple[int, ...]:
        """The prompt that a request would have, even if that is too long."""
        self._check_running()
        check_request(request)
        async with self.using(request.model, "generation") as model:
            return await model.inputs.tokenize(request, framed)

    @property
    def busy(self) -> bool:
        return bool(self._streams or self._poolings or self.registry.waiting)

    def refuse(self, reason: str) -> None:
        """Admit nothing more."""
        self.stopped = self.stopped or reason

    def stop(self, reason: str) -> None:
        """Admit nothing more, and end every running request with an error."""
        self.refuse(reason)
        for stream in list(self._streams):
            stream.end(UnavailableError(reason))
        for actor in self._poolings:
            actor.end(reason)
        self.registry.stop(reason)
        self._batching.cancel()

    def _arriving(self, caller: Caller) -> Arrival:
        return arriving(caller, next(self._numbers), self.config.memory)

    async def _admit(
        self,
        prepared: PreparedRequest,
        model: LoadedModel,
        arrival: Arrival,
        one_token_deltas: bool,
    ) -> Stream:
        choices = Choices(prepared, one_token_deltas)
        if prepared.start.begun:
            await model.inputs.off_loop(choices.replay)
        self._check_running()
        adapters = {plan.adapter for plan in prepared.start.plans if plan.adapter}
        model.adapters.check(adapters)
        rows = [row for prompt in prepared.prompts for row in prompt.rows]
        channels = self.batch.open(rows, arrival.caller.max_choices)
        stream = Stream(choices, channels, self.batch.metrics, arrival.time)
        self._streams.add(stream)
        model.adapters.hold(adapters)
        self.registry.hold(served := self.registry.names.listed()[model.name])
        self._tasks.start_soon(self._run_stream, stream, served, adapters, arrival.number)
        return stream

    def _check_running(self) -> None:
        if self.stopped:
            raise UnavailableError(self.stopped)
        self._loop_guard.check()

    async def _run_stream(
        self, stream: Stream, model: ServedModel, adapters: set[str], number: int
    ) -> None:
        if "request_id" not in structlog.contextvars.get_contextvars():
            structlog.contextvars.bind_contextvars(request_id=number)
        try:
            await stream.run()
        finally:
            stream.end(UnavailableError("the runtime is closed"))
            self._streams.discard(stream)
            self.registry.release(model)
            self.batch.metrics.request_ended(model.name, msgspec.structs.asdict(stream.usage))
        await model.adapters.release(adapters)

    async def _run_batch(self, task_status: TaskStatus[None]) -> None:
        with self._batching:
            async with anyio.create_task_group() as background:
                self.registry.start(background)
                task_status.started()
                try:
                    await self.batch.run()
                except RanksLost as error:
                    log.error(str(error))
                    self.stop(str(error))
                    self.ranks_lost.set_result(error)
                except Exception as error:
                    log.error("the batch actor stopped", exc_info=error)
                    self.stop(f"the batch actor stopped: {error!r}")


def _with_named_adapter(request: Request, adapters: list[str]) -> Request:
    """A request's `model` may name an adapter."""
    if request.model not in adapters:
        return request
    if request.adapter not in (None, request.model):
        raise RequestError(f"adapter: model already names the adapter {request.model}", "adapter")
    return replace(request, adapter=request.model)


@asynccontextmanager
async def _journal(config: Config) -> AsyncIterator[Journal]:
    journal = Journal(config.checkpoints)
    try:
        try:
            if config.checkpoints.dir is not None:
                await journal.check()
        except UnavailableError as error:
            log.error(f"checkpoints.dir: {error}; only resumable requests will fail")
        yield journal
    finally:
        with anyio.CancelScope(shield=True):
            await journal.close()


@asynccontextmanager
async def _preloaded(config: Config) -> AsyncIterator[tuple[ModelRegistry, BatchActor]]:
    """Starts the device thread, and has it load the first models and at last free all."""
    device, patience = DeviceThread(last=lambda: host.close()), None
    try:
        with closing(BatchActor(device, config.server.limits.queue)) as batch:
            host: EngineHost = EngineHost(
                config, batch.engines, Supervision(device.submit, batch.lose_ranks)
            )
            models = ModelRegistry(config, batch, host)
            try:
                await models.preload()
            except BaseException as error:
                # A cancelled load stops at its next report of progress, and cleans up behind us.
                host.cancelled.set()
                patience = None if isinstance(error, Exception) else 0
                raise
            yield models, batch
    finally:
        with anyio.move_on_after(patience, shield=True):
            await device.close()
