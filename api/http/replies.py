"""Runs a generation for an HTTP request, and sends it whole or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from itertools import chain
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stepfuse.actors.output import Output
from stepfuse.actors.stream import Stream
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Done, Request, Usage
from stepfuse.api.http.encoding import Event, LongJSON, batches, json_pieces
from stepfuse.api.http.renaming import renamed
from stepfuse.api.http.targets import Target
from stepfuse.config.errors import StepfuseError

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# One newline only. A comment and a blank line make an empty event, which can crash OpenAI's client.
_KEEP_ALIVE = b": keep-alive\n"


class Exchange(Protocol):
    """One decoded HTTP request, and how its protocol words the reply."""

    requests: Sequence[Request]
    streamed: bool
    kind: str
    reply_id: str
    created: int
    names: dict[str, str]
    """The protocol's own name for each field of a request, where that differs."""
    endings: tuple[bytes, ...]
    """How a stream's last event begins."""

    def rename(self, reply_id: str, created: int) -> None:
        """Become the reply that an earlier request began."""

    def begin(self, stream: Stream) -> Iterable[Event]:
        """Called for whole replies too, which drop the events."""

    def events(self, event: Output | Done) -> Iterable[Event]: ...

    def keep_alive(self, replayable: bool) -> Event:
        """An event that says nothing, for clients whose timers ignore comments. In a stream that
        may be replayed, it must leave the later events as they would be without it."""

    def failure(self, error: StepfuseError) -> Iterable[bytes]: ...

    def whole(self, choices: Iterator[Output], usage: Usage) -> Any:
        """The value for `json_pieces`, from each choice's outputs as one."""


Decode = Callable[[bytes, str, Target], Exchange]
"""Takes a body, the request's id, and the model that the body names."""


class Delivery:
    """How a stream's events reach the client. A resumable request overrides all of this."""

    replayable = False

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    async def keep(self, outputs: list[Output]) -> None:
        """Called before they are sent."""

    def framed(self, choice: int | None, events: Iterable[Event]) -> Iterable[bytes]:
        return chain.from_iterable(events)


Deliver = Callable[[Exchange, Scope], AbstractAsyncContextManager[Delivery]]


@asynccontextmanager
async def plainly(runtime: Runtime, exchange: Exchange, scope: Scope) -> AsyncIterator[Delivery]:
    async with runtime.stream_together(exchange.requests, caller=scope["caller"]) as stream:
        yield Delivery(stream)


class _Alarm:
    """Rings after each quiet spell. Unlike a cancel scope, it needs no timer for each token."""

    def __init__(self, seconds: float, ring: Callable[[], None]) -> None:
        self._seconds, self._ring, self._loop = seconds, ring, asyncio.get_running_loop()
        self.postpone()
        self._timer = self._loop.call_at(self._due, self._check)

    def postpone(self) -> None:
        self._due = self._loop.time() + self._seconds

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        if self._due <= self._timer.when():
            self._ring()
            self.postpone()
        self._timer = self._loop.call_at(self._due, self._check)


class Reply(Response):
    """Runs a generation and sends it. Cancelling the send frees its rows."""

    def __init__(self, exchange: Exchange, deliver: Deliver, keep_alive_seconds: float) -> None:
        self._exchange, self._deliver, self._patience = exchange, deliver, keep_alive_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with renamed(self._exchange.names):
            await self._run(scope, receive, send)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._deliver(self._exchange, scope) as delivery:
            if self._exchange.streamed:
                await self._send_events(delivery, send)
                return
            stream, ended = delivery.stream, False
            while not ended:
                await stream.queue.wait()
                ended, outputs = stream.queue.closed, stream.take()
                await delivery.keep(outputs)
                for output in outputs:
                    stream.transcript.add(output)
            pieces = self._whole(stream, stream.done().usage)
            await LongJSON(pieces, slow=stream.transcript.is_long)(scope, receive, send)

    def _whole(self, stream: Stream, usage: Usage) -> Iterator[bytes]:
        for _ in self._exchange.begin(stream):
            yield b""
        yield from json_pieces(self._exchange.whole(stream.transcript.whole_choices(), usage))

    async def _send_events(self, delivery: Delivery, send: Send) -> None:
        async def write(pieces: Iterable[bytes]) -> bool:
            wrote = False
            async for batch in batches(pieces):
                await send({"type": "http.response.body", "body": batch, "more_body": True})
                wrote = True
            return wrote

        exchange, stream = self._exchange, delivery.stream
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        # A resumed reply begins with what was generated for an earlier request.
        earlier = self._worded(delivery, stream.transcript)
        if not await write(chain(delivery.framed(None, exchange.begin(stream)), earlier)):
            await write([_KEEP_ALIVE])
        try:
            with closing(_Alarm(self._patience, stream.queue.wake)) as alarm:
                while stream.queue.outputs or not stream.queue.closed:
                    await stream.queue.wait()
                    if outputs := stream.take():
                        await delivery.keep(outputs)
                        await write(self._worded(delivery, outputs))
                    elif not stream.queue.closed:
                        await write([_KEEP_ALIVE, *exchange.keep_alive(delivery.replayable)])
                    alarm.postpone()
            await write(self._worded(delivery, [stream.done()]))
        except StepfuseError as error:
            # Clients take a stream that just ends for a whole reply.
            await write(exchange.failure(error))
        await send({"type": "http.response.body"})

    def _worded(self, delivery: Delivery, events: Iterable[Output | Done]) -> Iterator[bytes]:
        for event in events:
            yield from delivery.framed(getattr(event, "choice", None), self._exchange.events(event))
