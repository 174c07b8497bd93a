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
from stepfuse.actors.grammar.sources import normalise
from stepfuse.actors.inputs.compiling import PromptCompiler
from stepfuse.actors.inputs.images import PreparedImage
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.planning import plan
from stepfuse.actors.inputs.prepared import PreparedPrompt, PreparedRequest
from stepfuse.actors.inputs.prompts import prompt_tokens
from stepfuse.actors.inputs.resuming import check_checkpoint
from stepfuse.actors.inputs.rows import open_messages
from stepfuse.actors.metrics import Metrics
from stepfuse.actors.plan import Plan
from stepfuse.actors.types import Caller, Propose, Request
from stepfuse.config.errors import RequestError
from stepfuse.config.loading import Config

T = TypeVar("T")
ImageSources = list[tuple[str, Any]]
"""Each image as the request gave it, after the name of its field."""


class InputProcessor:
    def __init__(
        self,
        model: ModelInfo,
        config: Config,
        adapters: Callable[[], Mapping[str, str]],
        metrics: Metrics,
    ) -> None:
        """`adapters` returns the hash of each mounted adapter, by name."""
        self._model, self._config, self._adapters = model, config, adapters
        self._workers, self._image_workers = anyio.CapacityLimiter(8), anyio.CapacityLimiter(4)
        self._compiler = PromptCompiler(model, config.grammar, self._workers, metrics)

    async def prepare(
        self, requests: Sequence[Request], caller: Caller, number: int
    ) -> PreparedRequest:
        """The requests share one stream. `number` counts streams in their order of arrival."""
        model = self._model
        images = [await self._images(images_in(request.messages)) for request in requests]
        planned = await self.off_loop(
            lambda: [
                plan(request, model, secrets.randbits(63), self._adapters(), own)
                for request, own in zip(requests, images, strict=True)
            ]
        )
        plans = [each for each, _ in planned]
        self._check_choices(plans, caller)
        start = Checkpoint(  # a new request is a checkpoint with no progress yet
            version=1,
            model=model.fingerprint,
            kv_scheme=model.kv_scheme,
            plans=plans,
            choices=[Progress() for each in plans for _ in range(each.n)],
        )
        prompts = [
            await self._prompt(each, own, request.propose, caller, number)
            for each, own, request in zip(plans, images, requests, strict=True)
        ]
        return PreparedRequest(start, prompts, parse=planned[0][1])

    async def resume(
        self, start: Checkpoint, sources: ImageSources, caller: Caller, number: int
    ) -> PreparedRequest:
        await self.off_loop(lambda: check_checkpoint(start, self._model, self._adapters().values()))
        grammar, images = start.plans[0].grammar, await self._images(sources)
        self._check_choices(start.plans, caller)
        prompts = [await self._prompt(each, images, None, caller, number) for each in start.plans]
        return PreparedRequest(start, prompts, parse=normalise(grammar)[1] if grammar else None)

    async def tokenize(self, request: Request, framed: bool) -> tuple[int, ...]:
        images = await self._images(images_in(request.messages))
        return await self.off_loop(
            lambda: prompt_tokens(request, declared(request)[0], images, self._model, framed)[0]
        )

    async def off_loop(self, work: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._workers)

    async def _prompt(
        self,
        plan: Plan,
        images: list[PreparedImage],
        propose: Propose | None,
        caller: Caller,
        number: int,
    ) -> PreparedPrompt:
        model, shared = self._model, self._config.memory.prefix_cache
        # A checkpoint may come from a server with a longer context.
        plan = replace(plan, max_tokens=min(plan.max_tokens, plan.room(model.max_context)))
        rows = open_messages(plan, images, model, number, caller, shared)
        return await self._compiler.compile(plan, propose, rows)

    async def _images(self, sources: ImageSources) -> list[PreparedImage]:
        if not sources:
            return []
        if isinstance(processor := self._model.image_processor, str):
            field = sources[0][0]
            raise RequestError(f"{field}: an image can't be taken: {processor}", field)
        return await anyio.to_thread.run_sync(
            processor.prepare, sources, abandon_on_cancel=True, limiter=self._image_workers
        )

    def _check_choices(self, plans: list[Plan], caller: Caller) -> None:
        """Refuses a request that no queue could ever hold, since a 429 would invite retries."""
        limits = {"queue": self._config.server.limits.queue, "queue_per_caller": caller.max_choices}
        for name, limit in limits.items():
            if limit and sum(each.n for each in plans) > limit:
                problem = f"n: a request can have {limit} choices (server.limits.{name})"
                raise RequestError(problem, "n")
