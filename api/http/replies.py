"""Runs a generation for an HTTP request, and sends it whole or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from typing import Any, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stepfuse.actors.stream import Stream
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Delta, Done, Request, Result
from stepfuse.api.http.errors import JSON
from stepfuse.api.http.renaming import renamed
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

    def begin(self, stream: Stream) -> Iterable[bytes]:
        """Called for whole replies too, which drop the events."""

    def events(self, event: Delta | Done) -> Iterable[bytes]: ...

    def keep_alive(self, replayable: bool) -> bytes:
        """An event that says nothing, for clients whose timers ignore comments. In a stream that
        may be replayed, it must leave the later events as they would be without it."""

    def failure(self, error: StepfuseError) -> bytes: ...

    def whole(self, result: Result) -> Any: ...


Decode = Callable[[bytes, str, Runtime], Exchange]
"""Takes a body, and the request's id."""


def data(payload: Any) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


def named(kind: str, /, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + data({"type": kind} | fields)


class Delivery:
    """How a stream's events reach the client. A resumable request overrides all of this."""

    replayable = False

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def earlier(self) -> list[Delta]:
        """What was generated for an earlier request."""
        return []

    async def keep(self, events: list[Delta | Done]) -> None:
        """Called before they are sent."""

    def framed(self, choice: int | None, events: Iterable[bytes]) -> Iterable[bytes]:
        return events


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
        exchange = self._exchange
        async with self._deliver(exchange, scope) as delivery:
            stream = delivery.stream
            opening = b"".join(delivery.framed(None, exchange.begin(stream)))
            if not exchange.streamed:
                async for event in stream:
                    await delivery.keep([event, *stream.waiting()])
                await JSON(exchange.whole(await stream.result()))(scope, receive, send)
                return
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            opening += self._worded(delivery, delivery.earlier())
            chunk, more = opening or _KEEP_ALIVE, True
            with closing(_Alarm(self._patience, stream.queue.wake)) as alarm:
                while more:
                    if chunk:
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    alarm.postpone()
                    chunk, more = await self._next(delivery)
            await send({"type": "http.response.body", "body": chunk})

    async def _next(self, delivery: Delivery) -> tuple[bytes, bool]:
        """Returns all that is ready as one write, and whether more follows."""
        stream = delivery.stream
        await stream.queue.wait()
        events: list[Delta | Done] = [*stream.waiting()]
        try:
            if stream.queue.closed and not events:
                events = [await anext(stream)]
            await delivery.keep(events)
        except StepfuseError as error:
            # Clients take a stream that just ends for a whole reply.
            return self._exchange.failure(error), False
        if not events:
            return _KEEP_ALIVE + self._exchange.keep_alive(delivery.replayable), True
        return self._worded(delivery, events), not isinstance(events[-1], Done)

    def _worded(self, delivery: Delivery, events: Iterable[Delta | Done]) -> bytes:
        return b"".join(
            part
            for event in events
            for part in delivery.framed(
                getattr(event, "choice", None), self._exchange.events(event)
            )
        )
