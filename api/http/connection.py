"""Gives every route its caller, a bounded body and an id, and ends it when the client leaves."""

import io
import secrets
from collections.abc import Callable
from math import inf

import anyio
import structlog
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stepfuse.actors.types import Caller
from stepfuse.api.http.bodies import decoded_size, on_body
from stepfuse.api.http.errors import Refused, error_response
from stepfuse.config.errors import OverloadedError, StepfuseError, loggable
from stepfuse.config.log import log
from stepfuse.config.settings import ServerSettings

DROP = "stepfuse.drop"
"""In a scope, a function that cuts the connection. ASGI has no way to."""
# Beyond the timeout, a body gets a second for each this many bytes, so that a trickle ends too.
_SLOWEST_RATE = 4096


class Connection:
    """ASGI middleware. A route finds `body`, `caller` and `request_id` in its scope."""

    def __init__(
        self, app: ASGIApp, settings: ServerSettings, admit: Callable[[Scope], Caller]
    ) -> None:
        self._app, self._limits, self._admit = app, settings.limits, admit
        self._timeout = settings.timeout_seconds
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            client = _Client(scope, receive, send, self._timeout)
            with structlog.contextvars.bound_contextvars(request_id=client.scope["request_id"]):
                try:
                    await self._serve(client)
                finally:
                    self._held -= client.held
        else:
            await send({"type": "websocket.close"})

    async def _serve(self, client: "_Client") -> None:
        try:
            caller = self._admit(client.scope)
            body = await self._body(client)
        except StepfuseError as error:
            self._held, client.held = self._held - client.held, 0
            await client.refuse(error.with_traceback(None))
            return
        if body is not None:
            await client.serve(self._app, {"body": body, "caller": caller})

    async def _body(self, client: "_Client") -> bytes | None:
        """None if the client left."""
        declared, parts = Headers(scope=client.scope).get("content-length", ""), io.BytesIO()
        self._check_size(int(declared) if declared.isdecimal() else 0)
        while client.sending:
            if (part := await client.read()) is None:
                return None
            self._check_size(client.received)
            self._hold(client, len(part))
            parts.write(part)
        body = parts.getvalue()
        self._hold(client, await on_body(decoded_size, body))
        return body

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.body_bytes):
            raise Refused(413, f"the body is over {limit} bytes (server.limits.body_bytes)")

    def _hold(self, client: "_Client", size: int) -> None:
        """A request that is alone always has room, or it could never be served."""
        limit = self._limits.buffered_bytes
        if size and self._held + size > limit and self._held > client.held:
            raise OverloadedError(f"requests hold {limit} bytes (server.limits.buffered_bytes)")
        self._held, client.held = self._held + size, client.held + size


class _Client:
    def __init__(self, scope: Scope, receive: Receive, send: Send, timeout: float) -> None:
        self.scope = {**scope, "request_id": secrets.token_hex(12)}
        self.sending, self.received, self.held = True, 0, 0
        self._answered = False
        self._receive, self._send, self._timeout = receive, send, timeout
        self._began, self._blocked_since = anyio.current_time(), inf

    async def read(self) -> bytes | None:
        """More of the body, or None if the client left."""
        allowed = min(self._began + self.received / _SLOWEST_RATE, anyio.current_time())
        with anyio.CancelScope(deadline=allowed + self._timeout):
            message = await self._receive()
            part: bytes = message.get("body", b"")
            self.sending, self.received = message.get("more_body", False), self.received + len(part)
            return part if message["type"] == "http.request" else None
        raise Refused(408, "the body came too slowly (server.timeout_seconds)")

    async def refuse(self, error: StepfuseError) -> None:
        """Answers at once, and then reads what is left of the body: most clients listen only once
        they have sent all, and hypercorn leaks the socket of a body that is left unread."""
        response = error_response(self.scope, error)
        with anyio.move_on_after(self._timeout):
            start = {"status": response.status_code, "headers": response.raw_headers}
            await self._sent({"type": "http.response.start"} | start)
            await self._sent(
                {"type": "http.response.body", "body": response.body, "more_body": True}
            )
            while self.sending and response.status_code != 408:
                self.sending = (await self._receive()).get("more_body", False)
            if not self.sending:
                await self._sent({"type": "http.response.body"})
                return
        self._drop()

    async def serve(self, app: ASGIApp, extras: Scope) -> None:
        async with anyio.create_task_group() as tasks:

            async def watch() -> None:
                await self._until_gone()
                tasks.cancel_scope.cancel()

            tasks.start_soon(watch)
            try:
                await app({**self.scope, **extras}, self._receive, self._sent)
            except Exception as error:
                if self._answered:
                    raise
                log.error("a route failed", exc_info=error)
                await self.refuse(loggable(StepfuseError("internal error")))
            tasks.cancel_scope.cancel()

    async def _until_gone(self) -> None:
        while (now := anyio.current_time()) < self._blocked_since + self._timeout:
            with anyio.CancelScope(deadline=min(self._blocked_since, now) + self._timeout):
                if (await self._receive())["type"] == "http.disconnect":
                    return
        self._drop()

    async def _sent(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._answered, name = True, self.scope["request_id"].encode()
            message["headers"] = [
                *message["headers"],
                (b"x-request-id", name),
                (b"request-id", name),
            ]
        self._blocked_since = anyio.current_time()
        await self._send(message)
        self._blocked_since = inf

    def _drop(self) -> None:
        log.info("dropping a client that stalled")
        if drop := self.scope.get(DROP):
            drop()
