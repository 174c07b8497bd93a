"""`Runtime`: loads a model, supervises the actors, and admits requests."""

import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, closing
from itertools import count
from typing import Any, Self

import anyio
import msgspec
import structlog
from anyio.abc import TaskGroup

from stepfuse.actors.adapters import AdapterRegistry
from stepfuse.actors.batch import BatchActor
from stepfuse.actors.capabilities import capabilities
from stepfuse.actors.checkpoints.checkpoint import Checkpoint, restored
from stepfuse.actors.checkpoints.journal import Journal
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.prepared import PreparedRequest
from stepfuse.actors.inputs.processor import InputProcessor
from stepfuse.actors.loading import load
from stepfuse.actors.request import replayed, request_actors
from stepfuse.actors.stream import Stream
from stepfuse.actors.types import Caller, Delta, Request, Result
from stepfuse.config.errors import UnavailableError
from stepfuse.config.loading import Config, as_tables
from stepfuse.config.log import log
from stepfuse.runtime.engine.thread import DeviceThread

_ANYONE = Caller()


class Runtime:
    """A served model. Get one from `Runtime.open`, and use it on the event loop that opened it."""

    def __init__(
        self,
        config: Config,
        model: ModelInfo,
        batch: BatchActor,
        journal: Journal,
        tasks: TaskGroup,
    ) -> None:
        self.config = config
        self.journal = journal
        self.model_info = model
        self.batch = batch
        self.stopped: str | None = None
        """Why no request is admitted any more."""
        self._tasks = tasks
        self._adapters = AdapterRegistry(
            model, (config.model.id, *config.model.aliases), batch.keep_adapters
        )
        self._inputs = InputProcessor(model, config, lambda: self._adapters.names, batch.metrics)
        self._streams: set[Stream] = set()
        self._numbers = count()
        self._batching = anyio.CancelScope()

    @classmethod
    @asynccontextmanager
    async def open(cls, source: Config | str | os.PathLike[str]) -> AsyncIterator[Self]:
        """`source` is a `Config`, a `.toml` file, a model's folder, or its name on the hub."""
        config = _config(source)
        device, loaded = DeviceThread(), ExitStack()
        try:
            engine, model = await device.call(lambda: loaded.enter_context(load(config)))
        except BaseException as error:
            # A load can't be interrupted. If we are cancelled, it cleans up behind us.
            with anyio.move_on_after(None if isinstance(error, Exception) else 0, shield=True):
                await device.close(loaded.close)
            raise
        batch = BatchActor(engine, device, config.server.limits.queue)
        journal = Journal(config.checkpoints)
        raised: BaseException | None = None
        try:
            async with anyio.create_task_group() as tasks:
                runtime = cls(config, model, batch, journal, tasks)
                tasks.start_soon(runtime._run_batch)
                try:
                    await runtime._check_journal()
                    for name, folder in config.adapters.items():
                        await runtime.mount_adapter(name, folder)
                    yield runtime
                except BaseException as error:  # the task group would wrap it in a group
                    raised = error
                runtime.stop("the runtime is closed")
        finally:
            batch.close()
            with anyio.CancelScope(shield=True):
                await device.close(loaded.close)
                await journal.close()
        if raised:
            raise raised

    @property
    def capabilities(self) -> dict[str, Any]:
        return capabilities(self.model_info, self.config.memory.prefix_cache)

    @property
    def adapters(self) -> list[str]:
        return list(self._adapters.names)

    async def mount_adapter(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Replaces any of that name. Running requests keep the one that they began with."""
        self._check_running()
        await self._adapters.mount(name, folder)

    async def unmount_adapter(self, name: str) -> None:
        self._check_running()
        await self._adapters.unmount(name)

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
        arrived, number = time.monotonic(), next(self._numbers)
        prepared = await self._inputs.prepare(requests, caller, number)
        with closing(await self._admit(prepared, caller, one_token_deltas, arrived)) as stream:
            yield stream

    @asynccontextmanager
    async def resume(
        self, checkpoint: Mapping[str, Any] | str | bytes, images: Sequence[Any] = ()
    ) -> AsyncIterator[Stream]:
        """Go on from a stream's `checkpoint()` or its JSON text, given the same images."""
        self._check_running()
        start = await self._inputs.off_loop(lambda: restored(checkpoint))
        sources = [(f"images[{at}]", image) for at, image in enumerate(images)]
        async with self.replay(start, sources, one_token_deltas=False) as stream:
            yield stream

    @asynccontextmanager
    async def replay(
        self,
        start: Checkpoint,
        images: list[tuple[str, Any]],
        one_token_deltas: bool,
        caller: Caller = _ANYONE,
    ) -> AsyncIterator[Stream]:
        self._check_running()
        arrived, number = time.monotonic(), next(self._numbers)
        prepared = await self._inputs.resume(start, images, caller, number)
        with closing(await self._admit(prepared, caller, one_token_deltas, arrived)) as stream:
            yield stream

    async def tokenize(self, request: Request, framed: bool) -> tuple[int, ...]:
        """The prompt that a request would have, even if that is too long."""
        self._check_running()
        return await self._inputs.tokenize(request, framed)

    @property
    def busy(self) -> bool:
        return bool(self._streams)

    def refuse(self, reason: str) -> None:
        """Admit nothing more."""
        self.stopped = self.stopped or reason

    def stop(self, reason: str) -> None:
        """Admit nothing more, and end every running request with an error."""
        self.refuse(reason)
        for stream in list(self._streams):
            stream.end(UnavailableError(reason))
        self._batching.cancel()

    async def _admit(
        self, prepared: PreparedRequest, caller: Caller, one_token_deltas: bool, arrived: float
    ) -> Stream:
        start, actors = prepared.start, request_actors(prepared, one_token_deltas)
        read: list[list[Delta]] = [[] for _ in actors]
        if start.begun:
            read = await self._inputs.off_loop(lambda: replayed(actors, start))
        self._check_running()
        self._adapters.check(each.adapter for each in start.plans)
        rows = [row for prompt in prepared.prompts for row in prompt.rows]
        choices = list(zip(actors, self.batch.open(rows, caller.max_choices), strict=True))
        stream = Stream(start, read, choices, prepared.parse)
        self._streams.add(stream)
        self._adapters.count((each.adapter for each in start.plans), 1)
        self._tasks.start_soon(self._run_stream, stream, rows[0].request, arrived)
        return stream

    async def _check_journal(self) -> None:
        try:
            if self.config.checkpoints.dir is not None:
                await self.journal.check()
        except UnavailableError as error:
            log.error(f"checkpoints.dir: {error}; only resumable requests will fail")

    def _check_running(self) -> None:
        if self.stopped:
            raise UnavailableError(self.stopped)

    async def _run_stream(self, stream: Stream, number: int, arrived: float) -> None:
        if "request_id" not in structlog.contextvars.get_contextvars():
            structlog.contextvars.bind_contextvars(request_id=number)
        try:
            await stream.run(self.batch.metrics, arrived)
        finally:
            stream.end(UnavailableError("the runtime is closed"))
            self._streams.discard(stream)
            self.batch.metrics.totals.update(msgspec.structs.asdict(stream.usage), requests=1)
        if adapters := [each.adapter for each in stream.plans if each.adapter]:
            self._adapters.count(adapters, -1)
            await self._adapters.tidy()

    async def _run_batch(self) -> None:
        try:
            with self._batching:
                await self.batch.run()
        except Exception as error:
            log.error("the batch actor stopped", exc_info=error)
            self.stop(f"the batch actor stopped: {error!r}")


def _config(source: Config | str | os.PathLike[str]) -> Config:
    if isinstance(source, Config):
        return Config.from_dict(as_tables(source))  # a struct checks nothing when built
    name = os.fspath(source)
    if name.lower().endswith(".toml") or os.path.isfile(name):
        return Config.load(name)
    return Config.from_dict({"model": {"id": name}})
