"""Builds the `Open` messages that start a plan's rows in the engine."""

from collections.abc import Sequence

from msgspec.structs import replace

from stepfuse.actors.checkpoints.checkpoint import Mismatch
from stepfuse.actors.inputs.arrival import Arrival
from stepfuse.actors.inputs.images import ImageProcessor, PreparedImage
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.plan import Plan
from stepfuse.runtime.engine.messages import Open
from stepfuse.runtime.models.images import ImageInput


def open_messages(
    plan: Plan, images: Sequence[PreparedImage], model: ModelInfo, name: str, arrival: Arrival
) -> list[Open]:
    """`name` is the model's."""
    scope = arrival.scope + (f" adapter {plan.adapter}" if plan.adapter else "")
    sampling, block_length = plan.sampling, 1
    if plan.denoising and model.mask_token is not None:
        # A logprob is a sample's confidence, and the mask itself is never an answer.
        bias = sampling.logit_bias | {model.mask_token: -1e9}
        sampling = replace(sampling, logit_bias=bias, logprobs=sampling.logprobs or 0)
        block_length = plan.denoising.block_length
        scope += f" blocks {block_length}"
    ends = [at for at, token in enumerate(plan.prompt[:-1], 1) if token in model.vocabulary.eos]
    placed = _placed(plan, images, model)
    return [
        Open(
            sampling=sampling,
            seed=plan.seed,
            choice=choice,
            prompt_length=len(plan.prompt),
            request=arrival.number,
            model=name,
            caller=arrival.caller.name,
            priority=plan.priority,
            max_tokens=plan.max_tokens,
            scope=scope,
            block_length=block_length,
            adapter=plan.adapter,
            images=placed,
            # The first message's end is shared between chats, and the last's with the next turn.
            # The one before that serves a last message that is edited.
            prefix_ends=(*ends[:1], *ends[-2:]),
        )
        for choice in range(plan.n)
    ]


def _placed(
    plan: Plan, images: Sequence[PreparedImage], model: ModelInfo
) -> tuple[tuple[int, ImageInput], ...]:
    tiles = [tile for image in images for tile in image.inputs]
    if tuple(tile.hash for tile in tiles) != plan.pictures:
        raise Mismatch(
            "the generation began with other images, or another media.max_tiles", "images"
        )
    if not tiles or not isinstance(model.image_processor, ImageProcessor):
        return ()
    (placeholder,) = model.vocabulary.encode(model.image_processor.placeholder)
    places = [at for at, token in enumerate(plan.prompt) if token == placeholder]
    if len(places) != sum(tile.size for tile in tiles):
        raise Mismatch("the prompt doesn't have a place for each image", "images")
    placed = []
    for tile in tiles:
        placed.append((places[0], tile))
        del places[: tile.size]
    return tuple(placed)
