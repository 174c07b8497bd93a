"""`Runtime`: loads a model, supervises the actors, and admits requests."""

import os
import threading
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, closing
from itertools import count
from typing import TYPE_CHECKING, Any, Self

import anyio
import msgspec
import structlog
from anyio.abc import TaskGroup

from stepfuse.actors.adapters import AdapterRegistry
from stepfuse.actors.arguments import Source, check_request, config_from
from stepfuse.actors.batch import BatchActor
from stepfuse.actors.capabilities import capabilities
from stepfuse.actors.checkpoints.checkpoint import Checkpoint, restored
from stepfuse.actors.checkpoints.journal import Journal
from stepfuse.actors.choices import Choices
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.prepared import PreparedRequest
from stepfuse.actors.inputs.processor import InputProcessor
from stepfuse.actors.loading import load
from stepfuse.actors.loop_guard import LoopGuard
from stepfuse.actors.preflight import check_before_loading
from stepfuse.actors.stream import Stream
from stepfuse.actors.types import Caller, Request, Result
from stepfuse.config.errors import UnavailableError
from stepfuse.config.loading import Config
from stepfuse.config.log import log
from stepfuse.config.progress import cancelled_by
from stepfuse.runtime.engine.thread import DeviceThread

if TYPE_CHECKING:
    from stepfuse.runtime.engine.core import Engine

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
        self._tasks, self._loop_guard = tasks, LoopGuard()
        self._adapters = AdapterRegistry(
            model, (config.model.id, *config.model.aliases), batch.keep_adapters
        )
        self._inputs = InputProcessor(model, config, lambda: self._adapters.names, batch.metrics)
        self._streams: set[Stream] = set()
        self._numbers = count()
        self._batching = anyio.CancelScope()

    @classmethod
    @asynccontextmanager
    async def open(cls, source: Source) -> AsyncIterator[Self]:
        """`source` is a model's name on the hub or its folder, or else settings: a `.toml` file,
        a dict of the same shape, or a `Config`."""
        config = config_from(source)
        await anyio.to_thread.run_sync(check_before_loading, config, abandon_on_cancel=True)
        raised: BaseException | None = None
        async with _journal(config) as journal, _loaded(config) as (device, engine, model):
            with closing(BatchActor(engine, device, config.server.limits.queue)) as batch:
                async with anyio.create_task_group() as tasks:
                    runtime = cls(config, model, batch, journal, tasks)
                    tasks.start_soon(runtime._run_batch)
                    try:
                        for name, folder in config.adapters.items():
                            await runtime.mount_adapter(name, folder)
                        yield runtime
                    except BaseException as error:  # the task group would wrap it in a group
                        raised = error
                    runtime.stop("the runtime is closed")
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
        for request in requests:
            check_request(request)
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
        check_request(request)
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
        start, choices = prepared.start, Choices(prepared, one_token_deltas)
        if start.begun:
            await self._inputs.off_loop(choices.replay)
        self._check_running()
        self._adapters.check(each.adapter for each in start.plans)
        rows = [row for prompt in prepared.prompts for row in prompt.rows]
        channels = self.batch.open(rows, caller.max_choices)
        stream = Stream(choices, channels, self.batch.metrics, arrived)
        self._streams.add(stream)
        self._adapters.count((each.adapter for each in start.plans), 1)
        self._tasks.start_soon(self._run_stream, stream, rows[0].request)
        return stream

    def _check_running(self) -> None:
        if self.stopped:
            raise UnavailableError(self.stopped)
        self._loop_guard.check()

    async def _run_stream(self, stream: Stream, number: int) -> None:
        if "request_id" not in structlog.contextvars.get_contextvars():
            structlog.contextvars.bind_contextvars(request_id=number)
        try:
            await stream.run()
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
async def _loaded(config: Config) -> AsyncIterator[tuple[DeviceThread, "Engine", ModelInfo]]:
    """Starts the device thread, and has it load the model and at last free it."""
    stack, cancelled = ExitStack(), threading.Event()
    device = DeviceThread(last=stack.close)

    def enter() -> tuple["Engine", ModelInfo]:
        with cancelled_by(cancelled):
            return stack.enter_context(load(config))

    try:
        engine, model = await device.call(enter)
    except BaseException as error:
        # A cancelled load stops at its next report of progress, and cleans up behind us.
        cancelled.set()
        with anyio.move_on_after(None if isinstance(error, Exception) else 0, shield=True):
            await device.close()
        raise
    try:
        yield device, engine, model
    finally:
        with anyio.CancelScope(shield=True):
            await device.close()
