"""The ASGI application and its routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from stepfuse.actors.arguments import kind_of
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Caller
from stepfuse.api import playground, tokens
from stepfuse.api.anthropic.messages import MessageExchange
from stepfuse.api.http import errors
from stepfuse.api.http.access import Keys, check_names
from stepfuse.api.http.bodies import check_model, on_body, served_names
from stepfuse.api.http.connection import Connection
from stepfuse.api.http.encoding import LongJSON, json_pieces
from stepfuse.api.http.errors import JSON
from stepfuse.api.http.metrics import RuntimeCollector
from stepfuse.api.http.replies import Decode, Reply, plainly
from stepfuse.api.http.resumption import Resumptions, resumable
from stepfuse.api.openai.chat import ChatExchange
from stepfuse.api.openai.completions import CompletionExchange
from stepfuse.api.openai.responses import ResponseExchange
from stepfuse.config.errors import ConfigError, StepfuseError

_OPENAI: dict[str, Decode] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": CompletionExchange,
    "/v1/responses": ResponseExchange,
}
_OPEN_PATHS = ("", "/", "/health")


def create_app(runtime: Runtime) -> Starlette:
    """An ASGI app that serves an open runtime. It can be mounted under any prefix."""
    if not isinstance(runtime, Runtime):
        raise ConfigError(
            f"create_app takes an open stepfuse.Runtime, not {kind_of(runtime)}; call it inside "
            "`async with stepfuse.Runtime.open(...) as runtime`"
        )
    return application(runtime, local=False)


def application(runtime: Runtime, local: bool) -> Starlette:
    """`local` says that it listens on loopback, where only its own names are answered."""
    settings = runtime.config.server
    keys = Keys(settings)

    def admit(scope: Scope) -> Caller:
        if local or settings.allowed_hosts:
            check_names(scope, settings)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        return (
            Caller()
            if path in _OPEN_PATHS and scope["method"] in ("GET", "HEAD")
            else keys.caller(scope)
        )

    middleware = [Middleware(Connection, settings, admit)]
    if settings.cors_origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
        middleware.insert(0, cors)
    return Starlette(
        routes=[*_posted(runtime), *_described(runtime), *playground.routes(runtime)],
        middleware=middleware,
        exception_handlers=dict.fromkeys((StepfuseError, HTTPException), errors.handle),
    )


def _posted(runtime: Runtime) -> list[Route]:
    resumptions = Resumptions(runtime)

    def generating(path: str, decode: Decode) -> Route:
        async def endpoint(request: Request) -> Response:
            body, request_id = request.scope["body"], request.scope["request_id"]
            exchange = await on_body(lambda raw: decode(raw, request_id, runtime), body)
            deliver = resumptions.delivery if resumable(request) else partial(plainly, runtime)
            return Reply(exchange, deliver, runtime.config.server.keep_alive_seconds)

        return Route(path, endpoint, methods=["POST"])

    def answering(path: str, answer: Callable[[bytes, Runtime], Awaitable[Any]]) -> Route:
        async def endpoint(request: Request) -> Response:
            return LongJSON(json_pieces(await answer(request.scope["body"], runtime)), slow=False)

        return Route(path, endpoint, methods=["POST"])

    return [
        *(generating(path, decode) for path, decode in _OPENAI.items()),
        *(answering(f"{path}/render", partial(tokens.render, d)) for path, d in _OPENAI.items()),
        generating("/v1/messages", MessageExchange),
        answering("/v1/messages/count_tokens", tokens.count_tokens),
        answering("/tokenize", tokens.tokenize),
        answering("/detokenize", tokens.detokenize),
    ]


def _described(runtime: Runtime) -> list[Route]:
    started, registry = int(time.time()), prometheus_client.CollectorRegistry()
    registry.register(RuntimeCollector(runtime))
    prometheus_client.ProcessCollector(registry=registry)

    def card(name: str) -> dict[str, Any]:
        described = {"id": name, "object": "model", "created": started, "owned_by": "stepfuse"}
        return described | {"max_model_len": runtime.model_info.max_context}

    async def models(_: Request) -> Response:
        return JSON({"object": "list", "data": list(map(card, served_names(runtime)))})

    async def model(request: Request) -> Response:
        return JSON(card(check_model(request.path_params["name"], runtime)))

    async def capabilities(_: Request) -> Response:
        return JSON(runtime.capabilities)

    async def health(_: Request) -> Response:
        if runtime.stopped:
            return JSON({"status": "unavailable", "reason": runtime.stopped}, 503)
        if (seconds := runtime.batch.device.busy_seconds) > runtime.config.server.stuck_seconds:
            reason = f"the device thread has been in one call for {seconds:.0f} seconds"
            return JSON({"status": "stuck", "reason": reason}, 503)
        return JSON({"status": "ok"})

    async def metrics(_: Request) -> Response:
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    return [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/capabilities", capabilities),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
