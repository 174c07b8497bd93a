"""What every route needs from its connection: a bounded body, an id, and an end on disconnect."""

import secrets

import anyio
import structlog
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stepfuse.api.errors import error_response

# hypercorn leaks the socket of a request whose body is left unread, so an oversized one is drained.
_DRAIN_SECONDS = 30


class Connection:
    """ASGI middleware. A route finds its body in `scope["body"]`. A disconnect cancels it."""

    def __init__(self, app: ASGIApp, body_bytes: int) -> None:
        self._app, self._limit = app, body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_id = secrets.token_hex(12)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        body, size = bytearray(), 0
        with anyio.CancelScope() as reading:
            while (message := await receive())["type"] == "http.request":
                size += len(message.get("body", b""))
                if size <= self._limit:
                    body += message.get("body", b"")
                else:
                    reading.deadline = min(reading.deadline, anyio.current_time() + _DRAIN_SECONDS)
                if not message.get("more_body"):
                    break
            else:
                return
        if size > self._limit:
            problem = f"the body is over {self._limit} bytes (server.limits.body_bytes)"
            await error_response(413, problem)(scope, receive, send_with_id)
            return
        scope = {**scope, "body": bytes(body), "request_id": request_id}
        with structlog.contextvars.bound_contextvars(request_id=request_id):
            await self._until_disconnect(scope, receive, send_with_id)

    async def _until_disconnect(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with anyio.create_task_group() as tasks:

            async def watch() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                tasks.cancel_scope.cancel()

            tasks.start_soon(watch)
            await self._app(scope, receive, send)
            tasks.cancel_scope.cancel()
