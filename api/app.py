"""The ASGI application and its routes."""

import time
from collections.abc import Callable
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stepfuse.actors.supervisor import Runtime
from stepfuse.api import errors
from stepfuse.api.connection import Connection
from stepfuse.api.errors import JSON
from stepfuse.api.metrics import RuntimeCollector
from stepfuse.api.openai.chat import ChatExchange
from stepfuse.api.openai.completions import CompletionExchange
from stepfuse.api.openai.fields import check_model, served_names
from stepfuse.api.replies import Exchange, Reply
from stepfuse.api.resumption import Resumptions
from stepfuse.config.errors import StepfuseError


def create_app(runtime: Runtime) -> Starlette:
    """An ASGI app that serves an open runtime. It can be mounted under any prefix."""
    started, resumptions = int(time.time()), Resumptions(runtime)
    registry = prometheus_client.CollectorRegistry()
    registry.register(RuntimeCollector(runtime))

    def generating(path: str, decode: Callable[[bytes, str, Runtime], Exchange]) -> Route:
        async def endpoint(request: Request) -> Response:
            exchange = decode(request.scope["body"], request.scope["request_id"], runtime)
            return Reply(exchange, resumptions.delivery, runtime.config.server.keep_alive_seconds)

        return Route(path, endpoint, methods=["POST"])

    def card(name: str) -> dict[str, Any]:
        described = {"id": name, "object": "model", "created": started, "owned_by": "stepfuse"}
        return described | {"max_model_len": runtime.served.traits.max_context}

    async def models(_: Request) -> Response:
        return JSON({"object": "list", "data": list(map(card, served_names(runtime)))})

    async def model(request: Request) -> Response:
        return JSON(card(check_model(request.path_params["name"], runtime)))

    async def capabilities(_: Request) -> Response:
        return JSON(runtime.capabilities)

    async def health(_: Request) -> Response:
        if runtime.stopped:
            return JSON({"status": "unavailable", "reason": runtime.stopped}, 503)
        return JSON({"status": "ok"})

    async def metrics(_: Request) -> Response:
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    return Starlette(
        routes=[
            generating("/v1/chat/completions", ChatExchange),
            generating("/v1/completions", CompletionExchange),
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", model),
            Route("/v1/capabilities", capabilities),
            Route("/health", health),
            Route("/metrics", metrics),
        ],
        middleware=[Middleware(Connection, body_bytes=runtime.config.server.limits.body_bytes)],
        exception_handlers=dict.fromkeys((StepfuseError, HTTPException, Exception), errors.handle),
    )
