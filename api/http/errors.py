"""Errors as HTTP replies, in the shape of the protocol that was asked."""

from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from stepfuse.actors.checkpoints.checkpoint import Mismatch
from stepfuse.actors.models.names import UnknownModel
from stepfuse.config.errors import (
    OverloadedError,
    RequestError,
    StepfuseError,
    UnavailableError,
    loggable,
    logged_reason,
)
from stepfuse.config.log import log


class Refused(RequestError):
    """With a status other than 400. Its message is logged, so it must quote nothing of a body."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message, param, code)
        self.status = status
        loggable(self)


_LONGEST_LOGGED = 400
_STATUSES = {
    Mismatch: 422,
    UnknownModel: 404,
    RequestError: 400,
    OverloadedError: 429,
    UnavailableError: 503,
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    # The official clients retry a 409, which would take the reply back from the later request.
    409: {"x-should-retry": "false"},
    429: {"retry-after": "1"},
}
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class JSON(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def status_of(error: StepfuseError) -> int:
    if isinstance(error, Refused):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def openai_error(error: StepfuseError) -> dict[str, Any]:
    status = status_of(error)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": _sendable(str(error)),
            "type": "rate_limit_error" if status == 429 else kind,
            "param": (param := getattr(error, "param", None)) and _sendable(param),
            "code": getattr(error, "code", None),
        }
    }


def anthropic_error(error: StepfuseError) -> dict[str, Any]:
    kind = _ANTHROPIC_KINDS.get(status_of(error), "invalid_request_error")
    # Agents look for these words, and then shorten the conversation.
    overflows = getattr(error, "code", None) == "context_length_exceeded"
    message = "prompt is too long: " * overflows + _sendable(str(error))
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(scope: Scope, error: StepfuseError) -> Response:
    status = status_of(error)
    log.info(
        "request refused",
        route=f"{scope['method']} {scope['path'][:_LONGEST_LOGGED]}",
        status=status,
        code=getattr(error, "code", None),
        param=(param := getattr(error, "param", None)) and param[:_LONGEST_LOGGED],
        reason=logged_reason(error)[:_LONGEST_LOGGED],
    )
    anthropic = "/v1/messages" in scope["path"] or "anthropic-version" in Headers(scope=scope)
    return JSON(
        (anthropic_error if anthropic else openai_error)(error), status, _HEADERS.get(status)
    )


async def handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        problem = f"{error.detail}: {request.method} {request.scope['path']}"
        problem += _base_url_advice(request) if error.status_code == 404 else ""
        response = error_response(request.scope, Refused(error.status_code, problem))
        response.headers.update(error.headers or {})
        return response
    assert isinstance(error, StepfuseError)
    return error_response(request.scope, error)


def _base_url_advice(request: Request) -> str:
    """Some clients add `/v1` to their base URL, and others expect it to be there."""
    root = request.scope.get("root_path", "")
    path = request.scope["path"].removeprefix(root)
    guesses = {
        path.removeprefix("/v1"): "drop /v1 from the end of the client's base URL",
        f"/v1{path}": "add /v1 to the client's base URL",
    }
    routes = [route for route in request.app.routes if isinstance(route, Route)]
    for guess, remedy in guesses.items():
        if guess not in (path, "/") and any(route.path_regex.match(guess) for route in routes):
            return f"; the route is {root}{guess}, so {remedy}"
    return ""


def _sendable(text: str) -> str:
    """It may quote a request's broken Unicode, or a great deal of it."""
    return text[:2000].encode(errors="backslashreplace").decode()
