"""Reads the weights of a decoder, its drafter and its vision encoder, and readies them to run."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.config.log import log
from stepfuse.config.presets import Composition, denoising, resolve, unpacked, with_drafter
from stepfuse.config.settings import DenoisingSettings, Settings
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.cache.spec import PooledSpec
from stepfuse.runtime.distributed.launcher import NO_HEADS
from stepfuse.runtime.engine.messages import NoRoomForModel
from stepfuse.runtime.loading import identity, placement
from stepfuse.runtime.loading.drafter_assembly import DraftChoice
from stepfuse.runtime.loading.placement import Loaded
from stepfuse.runtime.loading.rank_assembly import RankAssembly
from stepfuse.runtime.loading.resources import SharedResources
from stepfuse.runtime.models import reading
from stepfuse.runtime.models.footprint import Footprint, footprint, require_room
from stepfuse.runtime.models.fused import can_fuse
from stepfuse.runtime.models.heads.methods import NAMES
from stepfuse.runtime.models.heads.stored import StoredHead
from stepfuse.runtime.models.loading import Model
from stepfuse.runtime.models.pooling_spec import PoolingSpec
from stepfuse.runtime.models.stored import StoredModel, open_target, rounds_activations
from stepfuse.runtime.models.vision import VisionEncoder, why_no_images

_TARGET, _DRAFT_MODEL = "its weights", "the draft model"
_HEAD, _VISION = "the draft head", "the vision encoder"


class LoadedDecoder(NamedTuple):
    """All the weights of one engine. They have no KV yet."""

    target: Loaded
    drafter: Loaded | None
    """A draft model or a draft head."""
    composition: Composition
    """As it resolves for these models."""
    vision: VisionEncoder | None
    why_no_images: str | None
    weight_bytes: int
    changes: list[str]
    """As `identity.changes` gives them."""


def load_decoder(
    folder: Path,
    draft_folder: Path | None,
    settings: Settings,
    pooling: PoolingSpec | None,
    backend: Backend,
    resources: SharedResources,
    ranks: RankAssembly | None,
    stack: ExitStack,
) -> LoadedDecoder:
    """The weights count against the budget until `stack` is closed."""
    chosen = settings.model
    open_model = partial(open_target, folder, chosen, backend, pooling=pooling)
    open_draft_model = partial(
        StoredModel, dtype=chosen.dtype, backend=backend, trusted=chosen.trust_remote_code
    )
    source = open_model()
    rounds = rounds_activations(chosen, source, backend)
    if source.sees != "causal":  # it refuses any drafter, before that is looked at
        denoising(settings, backend.device.kind, source.sees == "blocks")
    draft = DraftChoice(source, draft_folder, settings.composition, open_draft_model)
    no_images = why_no_images(folder) or _why_no_place_for_images(source)
    others = [footprint(_DRAFT_MODEL, draft.model, backend)] if draft.model else []
    if ranks:
        draft.refuse_head(NO_HEADS)
        no_images = no_images or "it is shared out by distributed.mode, and images need one process"
        source = ranks.open_share(source, open_model, sum(each.held for each in others))
    if not no_images:
        others.append(Footprint(_VISION, size := source.encoder_bytes(), size))
    # No model's weights are read unless all will fit.
    held = stack.enter_context(ExitStack())
    parts = _hold(source, others, draft, resources, held)

    model, draft_model = Model(source), Model(draft.model) if draft.model else None
    composition = _composition(model, draft_model, draft.head, settings, backend)
    vision, no_images = (None, no_images) if no_images else _read_vision(model, backend)

    layers = model.layers(composition.kv)
    if ranks:
        target: Loaded | None = ranks.pack(model, composition, backend)
    else:
        target = _packed(model, layers, composition, backend, vision, draft.head)
    if not target:
        draft.refuse_head(f"it needs packed forwards, and {model.obstacle}: use a draft model")
        why = _why_own_caches(model)
        composition = _without_pools(settings, composition, why)
        vision, no_images = None, no_images or why
        target = _unpacked(model, open_model, _TARGET, backend)

    drafter = target.head
    if draft_model:  # its KV stays plain: it is small, and can't change the output
        drafter = _packed(draft_model, draft_model.layers(), composition, backend)
        if not drafter:
            reopen = partial(open_draft_model, draft_model.folder)
            drafter = _unpacked(draft_model, reopen, _DRAFT_MODEL, backend)
    if drafter:
        block = (spec := drafter.spec) and spec.block and spec.block.size - 1
        composition = with_drafter(settings.composition, composition, draft.method, block)
        log.info(f"drafting with {NAMES[draft.method]}")

    # A head or an encoder that has been dropped leaves its share of the budget to KV.
    dropped = {name for name, kept in ((_HEAD, draft.head), (_VISION, vision)) if not kept}
    weights = sum(part.held for part in parts if part.name not in dropped)
    held.close()
    held.enter_context(resources.counting(weights))

    mx.clear_cache()
    backend.give_back_memory()
    if rounds:  # only now, since the probes compare with float products
        backend.round_activations()
        log.info("quantised products round their inputs to int8")
    changes = identity.changes(chosen.quantize, rounds)
    return LoadedDecoder(target, drafter, composition, vision, no_images, weights, changes)


def _why_no_place_for_images(source: StoredModel) -> str | None:
    if source.config["model_type"] == "gemma4" or can_fuse(source.module):
        return None
    return "its layers aren't of the usual kind"


def _hold(
    target: StoredModel,
    others: list[Footprint],
    draft: DraftChoice,
    resources: SharedResources,
    stack: ExitStack,
) -> list[Footprint]:
    """Counts the weights against the memory, and reads those of any head. Returns what counts."""
    backend, dtype = target.backend, target.dtype
    footprints = [footprint(_TARGET, target, backend), *others]
    if head := draft.head:
        with ExitStack() as own:
            try:
                parts = [*footprints, footprint(_HEAD, head, backend)]
                own.enter_context(resources.holding(parts, dtype))
                head.read()
            except NoRoomForModel:
                raise
            except ModelError as error:
                draft.refuse_head(error)
            else:
                stack.push(own.pop_all())
                return parts
    stack.enter_context(resources.holding(footprints, dtype))
    return footprints


def _composition(
    target: Model,
    draft_model: Model | None,
    head: StoredHead | None,
    settings: Settings,
    backend: Backend,
) -> Composition:
    chosen, device = settings.composition, backend.device.kind
    if target.sees != "causal":
        obstacle = backend.direct_obstacle(target.layers())
        return denoising(settings, device, target.sees == "blocks", obstacle)
    if settings.denoising != DenoisingSettings():
        raise ConfigError(f"denoising can't be set: a {target.kind} model is autoregressive")
    if draft_model and draft_model.sees != "causal":
        raise ConfigError("composition.draft.model: a model that denoises can't draft")
    layers = target.layers(resolve(chosen, device).kv)
    layers += draft_model.layers() if draft_model else _layers_of(head, target)
    return resolve(chosen, device, backend.direct_obstacle(layers))


def _layers_of(head: StoredHead | None, target: Model) -> list[PooledSpec]:
    return head.attention(target.layers()) if head and target.survey else []


def _read_vision(model: Model, backend: Backend) -> tuple[VisionEncoder | None, str | None]:
    """Returns the encoder, or why there is none."""
    try:
        with reading.watching_files(reading.read_encoder):
            return VisionEncoder(model.folder, model.dtype, backend.device.encoder_patches), None
    except ModelError as error:
        log.warning(f"serving text only: {error}")
        return None, str(error)


def _packed(
    model: Model,
    layers: list[PooledSpec],
    composition: Composition,
    backend: Backend,
    vision: VisionEncoder | None = None,
    head: StoredHead | None = None,
) -> Loaded | None:
    """Returns None for a model that must keep its own caches. Its `obstacle` then says why."""
    if model.survey:
        if placement.is_direct(composition, [*layers, *_layers_of(head, model)], backend):
            backend = backend.direct()
        try:
            return placement.packed(model, layers, composition, backend, vision, head)
        except placement.Unpackable as reason:
            model.obstacle = str(reason)
    return None


def _unpacked(
    model: Model, reopen: Callable[[], StoredModel], role: str, backend: Backend
) -> Loaded:
    """A model whose packed form failed the probe is read again, once that form has been freed."""
    (log.warning if model.survey else log.info)(_why_own_caches(model))
    if model.survey:
        source, obstacle = reopen(), model.obstacle
        gc.collect()
        mx.clear_cache()
        mx.synchronize()
        backend.give_back_memory()
        require_room([footprint(role, source, backend, stock=True)], source.dtype, backend)
        model = Model(source)
        model.obstacle = obstacle
    return placement.unpacked(model, backend)


def _why_own_caches(model: Model) -> str:
    return f"this {model.kind} model keeps its own caches, since {model.obstacle}"


def _without_pools(settings: Settings, composition: Composition, why: str) -> Composition:
    if settings.memory.prefix_cache_dir is not None:
        raise ConfigError(f"memory.prefix_cache_dir can't be used: {why}")
    return unpacked(settings.composition, composition, why)
