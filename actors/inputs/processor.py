"""Turns a request or a checkpoint into a `PreparedRequest`, or refuses it.

Slow work, such as rendering, tokenizing and decoding images, runs on worker threads.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import anyio
from msgspec.structs import replace

from stepfuse.actors.chat.messages import images_in
from stepfuse.actors.chat.tools.declarations import declared
from stepfuse.actors.checkpoints.checkpoint import Checkpoint, Progress
from stepfuse.actors.grammar.sources import Parse, normalise
from stepfuse.actors.inputs.arrival import Arrival
from stepfuse.actors.inputs.compiling import PromptCompiler
from stepfuse.actors.inputs.images import PreparedImage
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.planning import plans
from stepfuse.actors.inputs.prepared import PreparedRequest
from stepfuse.actors.inputs.prompts import prompt_tokens
from stepfuse.actors.inputs.resuming import check_checkpoint
from stepfuse.actors.inputs.rows import open_messages
from stepfuse.actors.inputs.totals import check_choices
from stepfuse.actors.metrics import Metrics
from stepfuse.actors.plan import Plan
from stepfuse.actors.types import Request
from stepfuse.config.errors import loggable_refusal
from stepfuse.config.models import ConfiguredModel
from stepfuse.runtime.engine.messages import Open

T = TypeVar("T")
ImageSources = list[tuple[str, Any]]
"""Each image as the request gave it, after the name of its field."""


class InputProcessor:
    def __init__(
        self,
        model: ModelInfo,
        configured: ConfiguredModel,
        adapters: Callable[[], Mapping[str, str]],
        metrics: Metrics,
    ) -> None:
        """`adapters` returns the hash of each mounted adapter, by name."""
        self._model, self._adapters, self._name = model, adapters, configured.name
        self._limits = configured.settings.server.limits
        self._stored_name = "" if configured.table == "model" else configured.name
        self._workers, self._image_workers = anyio.CapacityLimiter(8), anyio.CapacityLimiter(4)
        self._compiler = PromptCompiler(model, configured.settings.grammar, self._workers, metrics)

    async def prepare(self, requests: Sequence[Request], arrival: Arrival) -> PreparedRequest:
        """The requests share one stream."""
        model = self._model
        images = [await self._images_of(request) for request in requests]
        nonces = [secrets.randbits(63) for _ in requests]

        def plan() -> tuple[list[Plan], Parse | None, list[list[Open]]]:
            planned, parse = plans(requests, model, nonces, self._adapters(), images)
            return planned, parse, self._rows(planned, images, arrival)

        planned, parse, rows = await self.off_loop(plan)
        start = Checkpoint(  # a new request is a checkpoint with no progress yet
            version=1,
            model=model.fingerprint,
            kv_scheme=model.kv_scheme,
            plans=planned,
            choices=[Progress() for each in planned for _ in range(each.n)],
            model_name=self._stored_name,
        )
        prompts = await self._compiler.compile(planned, [each.propose for each in requests], rows)
        return PreparedRequest(start, prompts, parse)

    async def resume(
        self, start: Checkpoint, sources: ImageSources, arrival: Arrival
    ) -> PreparedRequest:
        await self.off_loop(lambda: check_checkpoint(start, self._model, self._adapters().values()))
        grammar, images = start.plans[0].grammar, [await self._images(sources)] * len(start.plans)
        # A checkpoint may come from a server with a longer context.
        context = self._model.max_context
        planned = [replace(p, max_tokens=min(p.max_tokens, p.room(context))) for p in start.plans]
        rows = await self.off_loop(lambda: self._rows(planned, images, arrival))
        prompts = await self._compiler.compile(planned, [None] * len(planned), rows)
        return PreparedRequest(start, prompts, parse=normalise(grammar)[1] if grammar else None)

    async def tokenize(self, request: Request, framed: bool) -> tuple[int, ...]:
        images = await self._images_of(request)
        return await self.off_loop(
            lambda: prompt_tokens(request, declared(request)[0], images, self._model, framed)[0]
        )

    async def off_loop(self, work: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._workers)

    def _rows(
        self, planned: list[Plan], images: list[list[PreparedImage]], arrival: Arrival
    ) -> list[list[Open]]:
        check_choices(sum(each.n for each in planned), "n", self._limits, arrival.caller)
        return [
            open_messages(plan, own, self._model, self._name, arrival)
            for plan, own in zip(planned, images, strict=True)
        ]

    async def _images_of(self, request: Request) -> list[PreparedImage]:
        if request.messages is None:
            return []
        return await self._images(await self.off_loop(lambda: images_in(request.messages)))

    async def _images(self, sources: ImageSources) -> list[PreparedImage]:
        if not sources:
            return []
        if isinstance(processor := self._model.image_processor, str):
            field = sources[0][0]
            raise loggable_refusal(f"{field}: an image can't be taken: {processor}", field)
        return await anyio.to_thread.run_sync(
            processor.prepare, sources, abandon_on_cancel=True, limiter=self._image_workers
        )
