"""Errors as HTTP replies, in OpenAI's shape."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from stepfuse.actors.checkpoint import Mismatch
from stepfuse.config.errors import OverloadedError, RequestError, StepfuseError, UnavailableError
from stepfuse.config.log import log


class NotFound(RequestError):
    pass


class Superseded(StepfuseError):
    pass


_STATUSES = {
    NotFound: 404,
    Superseded: 409,
    Mismatch: 422,
    RequestError: 400,
    OverloadedError: 429,
    UnavailableError: 503,
}


class JSON(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_body(status: int, error: Exception | str) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": str(error),
            "type": "rate_limit_error" if status == 429 else kind,
            "param": getattr(error, "param", None),
            "code": getattr(error, "code", None),
        }
    }


def error_response(status: int, error: Exception | str) -> Response:
    # The official clients retry a 409, which would take the reply back from the later request.
    headers = {429: {"retry-after": "1"}, 409: {"x-should-retry": "false"}}
    return JSON(error_body(status, error), status, headers.get(status))


async def handle(request: Request, error: Exception) -> Response:
    status = status_of(error)
    # A message can quote the request, so only the field's name is logged.
    log.info("request refused", status=status, param=getattr(error, "param", None))
    if isinstance(error, HTTPException):
        response = error_response(status, f"{error.detail}: {request.method} {request.url.path}")
        response.headers.update(error.headers or {})
        return response
    return error_response(status, error if isinstance(error, StepfuseError) else "internal error")
