"""The routes that describe the server: its models, their capabilities, its health and metrics."""

import time
from collections.abc import Callable
from typing import Any

import prometheus_client
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from stepfuse.actors.models.served import ServedModel
from stepfuse.actors.supervisor import Runtime
from stepfuse.api.http.errors import JSON
from stepfuse.api.http.metrics import RuntimeCollector


def routes(runtime: Runtime, has_access: Callable[[Scope], bool]) -> list[Route]:
    """`/health` needs no key, but it names the models only to those who have access."""
    started, registry = int(time.time()), prometheus_client.CollectorRegistry()
    registry.register(RuntimeCollector(runtime))
    prometheus_client.ProcessCollector(registry=registry)
    names = runtime.registry.names

    def card(name: str, model: ServedModel) -> dict[str, Any]:
        described = {"id": name, "object": "model", "created": started, "owned_by": "stepfuse"}
        context = model.capabilities.get("max_context")
        return described | {"max_model_len": context, "state": model.state, "kind": model.kind}

    async def models(_: Request) -> Response:
        return JSON({"object": "list", "data": [card(*each) for each in names.listed().items()]})

    async def model(request: Request) -> Response:
        name = request.path_params["name"]
        found = await names.find_any_kind(name)
        return JSON(card(name or found.name, found))

    async def capabilities(request: Request) -> Response:
        if name := request.query_params.get("model"):
            return JSON(runtime.capabilities["models"][(await names.find_any_kind(name)).name])
        return JSON(runtime.capabilities)

    async def health(request: Request) -> Response:
        if runtime.stopped:
            return JSON({"status": "unavailable", "reason": runtime.stopped}, 503)
        if (seconds := runtime.batch.device.busy_seconds) > runtime.config.server.stuck_seconds:
            reason = f"the device thread has been in one call for {seconds:.0f} seconds"
            return JSON({"status": "stuck", "reason": reason}, 503)
        if runtime.config.models and has_access(request.scope):
            states = {each.name: each.state for each in runtime.registry.all}
            return JSON({"status": "ok", "models": states})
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
