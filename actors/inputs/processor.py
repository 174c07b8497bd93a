"""Turns requests into a checkpoint with no output, and any checkpoint into actors and rows."""

import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stepfuse.actors.checkpoints.checkpoint import Checkpoint, Progress
from stepfuse.actors.grammar.sources import Parse
from stepfuse.actors.inputs.images import PreparedImage
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.planning import plan
from stepfuse.actors.inputs.prepared import Outfitter
from stepfuse.actors.request import DenoisingActor, RequestActor
from stepfuse.actors.types import Caller, Delta, Propose, Request
from stepfuse.config.errors import GenerationError, RequestError


class Admission(NamedTuple):
    """A checkpoint, and what no checkpoint holds."""

    start: Checkpoint
    images: Sequence[list[PreparedImage]]
    proposers: Sequence[Propose | None]
    """Like `images`, one for each plan."""
    parse: Parse | None

    async def actors(
        self, outfitter: Outfitter, context: int, one_token_deltas: bool
    ) -> list[RequestActor]:
        """One for each choice. With `one_token_deltas`, each delta has one token."""
        actors: list[RequestActor] = []
        for each, propose in zip(self.start.plans, self.proposers, strict=True):
            room = min(each.max_tokens, each.room(context))  # it may have begun with more
            prepared = await outfitter.prepared(replace(each, max_tokens=room), propose)
            kind = DenoisingActor if each.denoising else RequestActor
            actors += [
                kind(prepared, at, len(actors) + at, one_token_deltas) for at in range(each.n)
            ]
        return actors

    @property
    def begun(self) -> bool:
        return any(progress != Progress() for progress in self.start.choices)

    def replay(self, actors: list[RequestActor]) -> list[list[Delta]]:
        """Brings the actors up to the checkpoint, and gives each one's deltas so far."""
        pairs = zip(actors, self.start.choices, strict=True)
        try:
            return [actor.replay(done) for actor, done in pairs]
        except (GenerationError, ValueError) as error:
            raise RequestError(f"checkpoint: can't be replayed: {error}", "checkpoint") from None


def planned(
    requests: Sequence[Request],
    images: list[list[PreparedImage]],
    model: ModelInfo,
    adapters: Mapping[str, str],
) -> Admission:
    pairs = [
        plan(request, model, secrets.randbits(63), adapters, own)
        for request, own in zip(requests, images, strict=True)
    ]
    plans = [each for each, _ in pairs]
    start = Checkpoint(
        version=1,
        model=model.fingerprint,
        kv_scheme=model.kv_scheme,
        plans=plans,
        choices=[Progress() for each in plans for _ in range(each.n)],
    )
    return Admission(start, images, [request.propose for request in requests], pairs[0][1])


def check_choices(count: int, queue: int, caller: Caller) -> None:
    """More than this would get a 429 for ever."""
    for name, limit in (("queue", queue), ("queue_per_caller", caller.share)):
        if limit and count > limit:
            raise RequestError(f"n: a request can have {limit} choices (server.limits.{name})", "n")
