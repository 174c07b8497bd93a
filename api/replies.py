"""Runs a generation for an HTTP request, and sends it whole or as server-sent events."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import anyio
import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stepfuse.actors.stream import Stream
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Delta, Done, Request, Result
from stepfuse.api.errors import JSON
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

    def begin(self, stream: Stream) -> Iterable[bytes]:
        """Called for whole replies too, which drop the events."""

    def events(self, event: Delta | Done) -> Iterable[bytes]: ...

    def failure(self, error: StepfuseError) -> bytes: ...

    def whole(self, result: Result) -> Any: ...


def data(payload: Any) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


class Reply(Response):
    """Holds the generation around the sending, so that a cancelled send frees its rows."""

    def __init__(self, runtime: Runtime, exchange: Exchange) -> None:
        self._runtime, self._exchange = runtime, exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._exchange
        async with self._runtime.stream_together(exchange.requests) as stream:
            opening = b"".join(exchange.begin(stream))
            if not exchange.streamed:
                await JSON(exchange.whole(await stream.result()))(scope, receive, send)
                return
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            chunk, more = opening or _KEEP_ALIVE, True
            while more:
                if chunk:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                chunk, more = await self._next(stream)
            await send({"type": "http.response.body", "body": chunk})

    async def _next(self, stream: Stream) -> tuple[bytes, bool]:
        """All that is ready, in one write, and whether more follows."""
        with anyio.move_on_after(self._runtime.config.server.keep_alive_seconds):
            try:
                events = [await anext(stream), *stream.waiting()]
            except StepfuseError as error:
                # Clients take a stream that just ends for a whole reply.
                return self._exchange.failure(error), False
            chunk = b"".join(part for event in events for part in self._exchange.events(event))
            return chunk, not isinstance(events[-1], Done)
        return _KEEP_ALIVE, True
