"""The messages that start a plan's rows."""

from collections.abc import Sequence

from stepfuse.actors.checkpoint import Mismatch
from stepfuse.actors.media.eyes import Eyes, Prepared
from stepfuse.actors.planning import Plan
from stepfuse.actors.served import Served
from stepfuse.runtime.steps import Open, Picture


def openings(
    plan: Plan, images: Sequence[Prepared], served: Served, request: int, shared: bool
) -> list[Open]:
    """Unless KV is `shared`, only the choices of one request share their prompt."""
    scope = "" if shared else f"request {request}"
    ends = [at for at, token in enumerate(plan.prompt[:-1], 1) if token in served.vocabulary.eos]
    pictures = _placed(plan, images, served)
    return [
        Open(
            sampling=plan.sampling,
            seed=plan.seed,
            choice=choice,
            prompt_length=len(plan.prompt),
            request=request,
            scope=f"{scope} adapter {plan.adapter}" if plan.adapter else scope,
            adapter=plan.adapter,
            pictures=pictures,
            # The first message's end is shared between chats, and the last's with the next turn.
            borders=(*ends[:1], *ends[-1:]),
        )
        for choice in range(plan.n)
    ]


def _placed(
    plan: Plan, images: Sequence[Prepared], served: Served
) -> tuple[tuple[int, Picture], ...]:
    pictures = [picture for image in images for picture in image.pictures]
    if tuple(picture.hash for picture in pictures) != plan.pictures:
        raise Mismatch(
            "the generation began with other images, or another media.max_tiles", "images"
        )
    if not pictures or not isinstance(served.eyes, Eyes):
        return ()
    (placeholder,) = served.vocabulary.encode(served.eyes.placeholder)
    places = [at for at, token in enumerate(plan.prompt) if token == placeholder]
    if len(places) != sum(picture.size for picture in pictures):
        raise Mismatch("the prompt doesn't have a place for each image", "images")
    placed = []
    for picture in pictures:
        placed.append((places[0], picture))
        del places[: picture.size]
    return tuple(placed)
