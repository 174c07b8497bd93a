"""`Runtime`: loads a model, supervises the actors, and admits requests."""

import os
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from itertools import count
from typing import Any, Self

import anyio
import msgspec
import structlog
from anyio.abc import TaskGroup

from stepfuse.actors.batch import BatchActor
from stepfuse.actors.capabilities import capabilities
from stepfuse.actors.grammar.compiler import Compiler
from stepfuse.actors.grammar.cursor import Cursor
from stepfuse.actors.planning import Plan, plan
from stepfuse.actors.request import RequestActor
from stepfuse.actors.served import Served, load
from stepfuse.actors.stream import Stream
from stepfuse.actors.types import Request, Result
from stepfuse.config.errors import RequestError, UnavailableError
from stepfuse.config.loading import Config, as_tables
from stepfuse.config.log import log
from stepfuse.runtime.steps import Open
from stepfuse.runtime.thread import DeviceThread


class Runtime:
    """A served model. Get one from `Runtime.open`, and use it on the event loop that opened it."""

    def __init__(self, config: Config, served: Served, batch: BatchActor, tasks: TaskGroup) -> None:
        self.config = config
        self.served = served
        self.batch = batch
        self.stopped: str | None = None
        """Why no request is admitted any more."""
        self.totals: Counter[str] = Counter()
        self._tasks = tasks
        self._grammars = Compiler(served.vocabulary)
        self._planners = anyio.CapacityLimiter(8)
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
            engine, served = await device.call(lambda: loaded.enter_context(load(config)))
        except BaseException as error:
            # A load can't be interrupted. If we are cancelled, it cleans up behind us.
            with anyio.move_on_after(None if isinstance(error, Exception) else 0, shield=True):
                await device.close(loaded.close)
            raise
        batch = BatchActor(engine, device, config.server.limits.queue)
        raised: BaseException | None = None
        try:
            async with anyio.create_task_group() as tasks:
                runtime = cls(config, served, batch, tasks)
                tasks.start_soon(runtime._run_batch)
                try:
                    yield runtime
                except BaseException as error:  # the task group would wrap it in a group
                    raised = error
                runtime.stop("the runtime is closed")
        finally:
            batch.close()
            with anyio.CancelScope(shield=True):
                await device.close(loaded.close)
        if raised:
            raise raised

    @property
    def capabilities(self) -> dict[str, Any]:
        return capabilities(self.served.traits)

    async def generate(self, request: Request) -> Result:
        async with self.stream(request) as events:
            return await events.result()

    def stream(self, request: Request) -> AbstractAsyncContextManager[Stream]:
        """Entering checks and admits the request. Leaving ends it, and frees its rows."""
        return self.stream_together([request])

    @asynccontextmanager
    async def stream_together(self, requests: Sequence[Request]) -> AsyncIterator[Stream]:
        """One stream for several requests, with their choices numbered one after the other."""
        stream = await self._admit(requests)
        try:
            yield stream
        finally:
            stream.close()

    def stop(self, reason: str) -> None:
        """Admit nothing more, and end every running request with an error."""
        self.stopped = self.stopped or reason
        for stream in list(self._streams):
            stream.end(UnavailableError(reason))
        self._batching.cancel()

    async def _admit(self, requests: Sequence[Request]) -> Stream:
        self._check_running()
        plans = await anyio.to_thread.run_sync(
            self._plan, requests, abandon_on_cancel=True, limiter=self._planners
        )
        number = next(self._numbers)
        # Without a prefix cache, only the choices of one request share their prompt.
        scope = "" if self.config.memory.prefix_cache else f"request {number}"
        actors: list[RequestActor] = []
        openings = []
        for each in plans:
            grammar = await self._grammars.compile(each.grammar) if each.grammar else None
            for choice in range(each.n):
                cursor = Cursor(grammar) if grammar else None
                actors.append(RequestActor(each, len(actors), self.served.vocabulary, cursor))
                openings.append(
                    Open(
                        sampling=each.sampling,
                        seed=each.seed,
                        choice=choice,
                        prompt_length=len(each.prompt),
                        request=number,
                        scope=scope,
                    )
                )
        self._check_running()
        stream = Stream(plans, list(zip(actors, self.batch.open(openings), strict=True)))
        self._streams.add(stream)
        self._tasks.start_soon(self._run_stream, stream, number)
        return stream

    def _plan(self, requests: Sequence[Request]) -> list[Plan]:
        plans = [plan(request, self.served, secrets.randbits(63)) for request in requests]
        limit = self.config.server.limits.queue
        if sum(each.n for each in plans) > limit:
            raise RequestError(f"n: a request can have {limit} choices (server.limits.queue)", "n")
        return plans

    def _check_running(self) -> None:
        if self.stopped:
            raise UnavailableError(self.stopped)

    async def _run_stream(self, stream: Stream, number: int) -> None:
        if "request_id" not in structlog.contextvars.get_contextvars():
            structlog.contextvars.bind_contextvars(request_id=number)
        try:
            await stream.run()
        finally:
            stream.end(UnavailableError("the runtime is closed"))
            self._streams.discard(stream)
            self.totals.update(msgspec.structs.asdict(stream.usage), requests=1)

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
