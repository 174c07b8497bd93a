"""The ASGI application and its routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from stepfuse.actors.arguments import kind_of
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Caller
from stepfuse.api import playground, status, tokens
from stepfuse.api.anthropic.messages import MessageExchange
from stepfuse.api.http import errors
from stepfuse.api.http.access import Keys, check_names
from stepfuse.api.http.bodies import on_body
from stepfuse.api.http.connection import Connection
from stepfuse.api.http.encoding import LongJSON, json_pieces
from stepfuse.api.http.replies import Decode, Reply, plainly
from stepfuse.api.http.resumption import Resumptions, resumable
from stepfuse.api.http.targets import Target, target_of
from stepfuse.api.openai.chat import ChatExchange
from stepfuse.api.openai.completions import CompletionExchange
from stepfuse.api.openai.responses import ResponseExchange
from stepfuse.api.retrieval.embeddings import embeddings
from stepfuse.api.retrieval.rerank import rerank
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
        routes=[
            *_posted(runtime),
            *status.routes(runtime, keys.admits),
            *playground.routes(runtime),
        ],
        middleware=middleware,
        exception_handlers=dict.fromkeys((StepfuseError, HTTPException), errors.handle),
    )


def _posted(runtime: Runtime) -> list[Route]:
    resumptions = Resumptions(runtime)

    def generating(path: str, decode: Decode) -> Route:
        async def reply(request: Request, scope: Scope, receive: Receive, send: Send) -> None:
            body, request_id = scope["body"], scope["request_id"]
            async with target_of(body, runtime) as target:
                exchange = await on_body(lambda raw: decode(raw, request_id, target), body)
                deliver = resumptions.delivery if resumable(request) else partial(plainly, runtime)
                seconds = runtime.config.server.keep_alive_seconds
                await Reply(exchange, deliver, seconds)(scope, receive, send)

        async def endpoint(request: Request) -> ASGIApp:
            return partial(reply, request)

        return Route(path, endpoint, methods=["POST"])

    def answering(path: str, answer: Callable[[bytes, Runtime, Target], Awaitable[Any]]) -> Route:
        async def endpoint(request: Request) -> Response:
            async with target_of(body := request.scope["body"], runtime) as target:
                return LongJSON(json_pieces(await answer(body, runtime, target)), slow=False)

        return Route(path, endpoint, methods=["POST"])

    def pooling(
        path: str, answer: Callable[[bytes, Runtime, Caller, str], Awaitable[Any]]
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            scope = request.scope
            reply = await answer(scope["body"], runtime, scope["caller"], scope["request_id"])
            return LongJSON(json_pieces(reply), slow=False)

        return Route(path, endpoint, methods=["POST"])

    return [
        *(generating(path, decode) for path, decode in _OPENAI.items()),
        *(answering(f"{path}/render", partial(tokens.render, d)) for path, d in _OPENAI.items()),
        generating("/v1/messages", MessageExchange),
        answering("/v1/messages/count_tokens", tokens.count_tokens),
        answering("/tokenize", tokens.tokenize),
        answering("/detokenize", tokens.detokenize),
        pooling("/v1/embeddings", embeddings),
        *(pooling(f"/v{version}/rerank", partial(rerank, version)) for version in (1, 2)),
    ]
