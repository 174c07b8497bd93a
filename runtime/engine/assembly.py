"""Builds an engine from a model folder and the settings, and checks it before it serves."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import mlx.core as mx
from msgspec.structs import replace

from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.config.log import log
from stepfuse.config.presets import Composition, denoising, resolve, unpacked, with_drafter
from stepfuse.config.settings import (
    DenoisingSettings,
    Settings,
)
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.cache import handover
from stepfuse.runtime.cache.manager import KVCacheManager, row_bytes
from stepfuse.runtime.cache.spec import PooledSpec
from stepfuse.runtime.distributed.launcher import NO_HEADS
from stepfuse.runtime.engine import identity, placement, replaying
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.engine.costs import ChunkSizer, CostModel
from stepfuse.runtime.engine.drafter_assembly import DraftChoice, drafter_for
from stepfuse.runtime.engine.encoder_assembly import assemble_encoder
from stepfuse.runtime.engine.messages import EngineInfo, NoRoomForModel
from stepfuse.runtime.engine.rank_assembly import RankAssembly
from stepfuse.runtime.engine.resources import SharedResources
from stepfuse.runtime.engine.scheduler import Scheduler
from stepfuse.runtime.engine.warmup import warm_up, warm_up_pooler
from stepfuse.runtime.engine.worker import ModelWorker
from stepfuse.runtime.models import reading
from stepfuse.runtime.models.configs import context_length
from stepfuse.runtime.models.footprint import Footprint, footprint, require_room
from stepfuse.runtime.models.fused import can_fuse
from stepfuse.runtime.models.heads.methods import NAMES
from stepfuse.runtime.models.loading import Model
from stepfuse.runtime.models.pooler import Pooler
from stepfuse.runtime.models.pooling_spec import PoolingSpec
from stepfuse.runtime.models.stored import StoredModel, open_target, rounds_activations
from stepfuse.runtime.models.vision import VisionEncoder, why_no_images

_ROLES = ("its weights", "the draft model")


@contextmanager
def open_engine(
    folder: Path,
    settings: Settings,
    draft_folder: Path | None = None,
    pooling: PoolingSpec | None = None,
    resources: SharedResources | None = None,
    ranks: RankAssembly | None = None,
) -> Iterator[tuple[Engine, EngineInfo]]:
    """Without `resources`, it is the only engine."""
    backend = current_backend()
    with ExitStack() as stack:
        resources = resources or SharedResources(settings, stack)
        stack.callback(resources.give_back)
        if pooling and ranks:
            raise ConfigError(
                "[distributed] is for a model that generates text, and this one embeds or reranks: "
                "serve it from one process"
            )
        if pooling and pooling.is_encoder:
            engine, info = assemble_encoder(folder, settings, pooling, backend, resources, stack)
        else:
            parts = folder, draft_folder, pooling
            engine, info = _assemble(*parts, settings, backend, resources, ranks, stack)
        stack.callback(vars(engine).clear)  # whoever still holds the engine must not hold the model
        stack.callback(handover.synchronize)
        log.info("warming up")
        if info.generates:
            warm_up(engine, info, backend.device)
        if pooling:
            info = replace(
                info, dimensions=warm_up_pooler(engine, info.max_context, pooling.is_encoder)
            )
        if resources.budget:
            stack.enter_context(resources.budget.shared_with(engine.memory))
        stack.callback(engine.close)
        if ranks:
            ranks.begin_serving()
        yield engine, info


def _assemble(
    folder: Path,
    draft_folder: Path | None,
    pooling: PoolingSpec | None,
    settings: Settings,
    backend: Backend,
    resources: SharedResources,
    ranks: RankAssembly | None,
    stack: ExitStack,
) -> tuple[Engine, EngineInfo]:
    chosen, device = settings.model, backend.device
    stored = partial(
        StoredModel, dtype=chosen.dtype, backend=backend, trusted=chosen.trust_remote_code
    )
    target = partial(open_target, folder, chosen, backend, pooling=pooling)
    sources = [target()]
    rounds = rounds_activations(chosen, sources[0], backend)
    draft = DraftChoice(sources[0], draft_folder, settings.composition, stored)
    sources += filter(None, [vars(draft).pop("model")])
    no_images = why_no_images(folder) or _why_no_place_for_images(sources[0])
    if ranks:
        if draft.head:
            draft.refuse_head(NO_HEADS)
        no_images = no_images or "it is shared out by distributed.mode, and images need one process"
        beside = sum(footprint(_ROLES[1], each, backend).held for each in sources[1:])
        sources[0] = ranks.open_share(sources[0], target, beside)
    # No model's weights are read unless all will fit.
    footprints = _footprints(sources, not no_images, backend)
    weights = _hold(footprints, draft, sources[0].dtype, resources, stack)
    models = [Model(source) for source in sources]
    del sources
    model, vocabulary, encoder = models[0], models[0].vocabulary, None
    if draft.head and not model.survey:
        draft.refuse_head(f"it needs packed forwards, and {model.obstacle}: use a draft model")
    head_layers = draft.head.attention(model.survey.layers) if draft.head and model.survey else []
    composition, layers = _composition(models, head_layers, settings, backend)
    if not no_images:
        try:
            with reading.watching_files(reading.read_encoder):
                encoder = VisionEncoder(folder, model.dtype, device.encoder_patches)
        except ModelError as error:
            log.warning(f"serving text only: {(no_images := str(error))}")
    loaded: list[placement.Loaded] = []
    for each, own in zip(models, layers, strict=True):
        if own:
            is_direct = _is_direct(composition, [*own, *head_layers], backend)
            if ranks and not loaded:
                loaded.append(ranks.pack(each, composition, is_direct, backend))
                continue
            packing = backend.direct() if is_direct else backend
            try:
                more = (None, None) if loaded else (encoder, draft.head)
                loaded.append(placement.packed(each, own, composition, packing, *more))
                continue
            except placement.Unpackable as reason:
                obstacle = str(reason)
            if draft.head:
                draft.refuse_head(f"it needs packed forwards, and {obstacle}: use a draft model")
            source = stored(each.folder) if loaded else target()
            each = _read_again(source, _ROLES[len(loaded)], backend)
            each.obstacle = obstacle
        why = f"this {each.kind} model keeps its own caches, since {each.obstacle}"
        (log.warning if own else log.info)(why)
        if not loaded:
            composition = _without_pools(settings, composition, why)
            no_images, encoder = no_images or why, None
        loaded.append(placement.unpacked(each, backend))
    loaded += filter(None, [loaded[0].head])
    if loaded[1:]:
        block = (spec := loaded[1].spec) and spec.block and spec.block.size - 1
        composition = with_drafter(settings.composition, composition, draft.method, block)
        log.info(f"drafting with {NAMES[draft.method]}")
    mx.clear_cache()
    backend.give_back_memory()
    if rounds:  # only now, since the probes compare with float products
        backend.round_activations()
        log.info("quantised products round their inputs to int8")
    changes = identity.changes(chosen.quantize, rounds)
    asked = _context(model, chosen.max_context)
    # Before KV's budget is set, since graphs take memory too.
    no_replay = "it is shared out among ranks" if ranks else None
    no_replay = "its requests have no decode steps" if pooling else no_replay
    replays, no_replay = _replays(models, loaded, composition, asked, no_replay, stack)

    budget = resources.kv_budget(weights)
    runners = [ranks.runner(loaded[0], composition, ranks.tightest(budget), stack)] if ranks else []
    runners += [each.runner(budget, vocabulary) for each in loaded[len(runners) :]]
    stores = [runner.stores for runner in runners]
    if pooling:
        logits = partial(_logits_of, runners[0].logits, model.dtype)
        runners[0].pooler = Pooler(pooling, model.config, model.head_tensors, backend, logits)
    disk = None
    if settings.memory.prefix_cache_dir is not None:
        disk = resources.disk(identity.disk_key(model, layers[0], composition.kv, changes))
    memory = KVCacheManager(
        budget, list(chain(*stores)), settings.memory.prefix_cache, device.min_hit, disk
    )
    context = memory.longest_row(stores[0], asked)
    if context < 2:
        least = row_bytes(stores[0], 2)
        limit = "kv_budget is" if settings.memory.budget is None else "budget leaves KV"
        raise ConfigError(f"memory.{limit} {budget.limit} bytes, and one row needs {least}")
    sampler = backend.sampler(composition.vector_greedy_sampling)
    samplers = [replay.sampler if replay else sampler for replay in replays]
    for runner, replay in zip(runners, replays, strict=True):
        runner.replayed = replay and replay.forward
    drafter = None
    if loaded[1:]:
        drafter = drafter_for(loaded[1].spec, runners, samplers[1], memory, composition, device)
    costs, border = CostModel(device.token_cost), composition.kv.quantized_kv_start
    chunks = ChunkSizer(device.chunk, costs)
    scheduler = Scheduler(composition, memory, chunks, runners[0].row_chunk or context, border)
    worker = ModelWorker(runners[0], scheduler, costs, memory, samplers[0], drafter)
    engine = Engine(worker, composition, memory, backend, encoder, settings.memory.wait_seconds)
    info = EngineInfo(
        fingerprint=identity.answers_key(folder, chosen.rope_scaling, changes),
        kv_scheme=identity.scheme_name(composition.kv, ranks.layers if ranks else layers[0]),
        device=device.kind,
        dtype=str(model.dtype).rpartition(".")[2],
        packed=runners[0].packed,
        most_proposed=engine.most_proposed,
        context=model.sees,
        adaptable=runners[0].loras.shapes if runners[0].loras else {},
        why_no_images=no_images,
        why_no_replay=no_replay,
        vocab_size=vocabulary,
        max_context=context,
        context_is_budget=context < asked,
        kv_budget=budget.limit,
        composition=composition,
        weight_bytes=weights,
        generates=model.generates,
        distributed=ranks.info if ranks else None,
    )
    return engine, info


def _replays(
    models: list[Model],
    loaded: list[placement.Loaded],
    composition: Composition,
    context: int,
    obstacle: str | None,
    stack: ExitStack,
) -> tuple[list[replaying.Replay | None], str | None]:
    """Also returns why the target's steps aren't replayed, if they aren't."""
    replays: list[replaying.Replay | None] = [None] * len(loaded)
    if not loaded[0].backend.replays:
        return replays, "that needs an NVIDIA GPU"
    if obstacle:
        return replays, obstacle
    if not (composition.paged_kv and composition.paged_kv.direct and composition.compiled_decode):
        return replays, "that needs composition.paged_kv.direct and composition.compiled_decode"
    reasons: list[str | None] = [None] * len(loaded)
    for at, own in enumerate(loaded):
        name = "the draft head" if own.spec else f"this {models[at].kind} model"
        try:
            if own.spec:
                replays[at] = replaying.replay_head(own, composition, context, replays[0])
            else:
                sizes = models[0].vocabulary, context
                replays[at] = replaying.replay(
                    models[at], own, composition, sizes, stack, replays[0]
                )
        except replaying.Unreplayable as reason:
            reasons[at] = str(reason)
            log.warning(f"{name}'s steps aren't replayed as graphs: {reason}")
    return replays, reasons[0]


def _hold(
    footprints: list[Footprint],
    draft: DraftChoice,
    dtype: mx.Dtype,
    resources: SharedResources,
    stack: ExitStack,
) -> int:
    """Counts the weights against the memory, and reads those of any head. Returns their size."""
    if head := draft.head:
        with ExitStack() as own:
            try:
                parts = [*footprints, footprint("the draft head", head, current_backend())]
                weights = own.enter_context(resources.holding(parts, dtype))
                head.read()
            except NoRoomForModel:
                raise
            except ModelError as error:
                draft.refuse_head(error)
            else:
                stack.push(own.pop_all())
                return weights
    return stack.enter_context(resources.holding(footprints, dtype))


def _logits_of(head: Callable[[mx.array], mx.array], dtype: mx.Dtype, states: mx.array) -> mx.array:
    return head(states.astype(dtype))


def _why_no_place_for_images(source: StoredModel) -> str | None:
    if source.config["model_type"] == "gemma4" or can_fuse(source.module):
        return None
    return "its layers aren't of the usual kind"


def _is_direct(composition: Composition, layers: list[PooledSpec], backend: Backend) -> bool:
    if composition.paged_kv:
        return composition.paged_kv.direct
    return backend.direct_on_slabs and not backend.direct_obstacle(layers)


def _footprints(sources: list[StoredModel], sighted: bool, backend: Backend) -> list[Footprint]:
    parts = [footprint(role, each, backend) for role, each in zip(_ROLES, sources, strict=False)]
    if sighted:
        parts.append(Footprint("the vision encoder", size := sources[0].encoder_bytes(), size))
    return parts


def _read_again(source: StoredModel, role: str, backend: Backend) -> Model:
    """Reads a model whose packed form failed the probe, once that form has been freed."""
    gc.collect()
    mx.clear_cache()
    mx.synchronize()
    backend.give_back_memory()
    require_room([footprint(role, source, backend, stock=True)], source.dtype, backend)
    return Model(source)


def _context(model: Model, chosen: int | None) -> int:
    tokens, source = context_length(model.folder, model.config)
    if chosen and source and chosen > tokens:
        log.warning(
            f"model.max_context is {chosen}, and the model was made for {tokens} tokens, by "
            f"{source}: replies may be poor past that"
        )
    elif chosen or source:
        origin = "model.max_context" if chosen else source
        log.info("context length", tokens=chosen or tokens, source=origin)
    else:
        log.warning(
            f"this {model.kind} model states no context length, so it gets {tokens} tokens; "
            "set model.max_context for more"
        )
    return chosen or tokens


def _composition(
    models: list[Model], head_layers: list[PooledSpec], settings: Settings, backend: Backend
) -> tuple[Composition, list[list[PooledSpec]]]:
    """With each model's layers, which are none if it can't be packed."""
    (target, *drafters), chosen, device = models, settings.composition, backend.device
    denoises = target.sees != "causal"
    if denoises:
        obstacle = backend.direct_obstacle(target.survey.layers if target.survey else [])
        composition = denoising(settings, device.kind, target.sees == "blocks", obstacle)
    elif settings.denoising != DenoisingSettings():
        raise ConfigError(f"denoising can't be set: a {target.kind} model is autoregressive")
    elif any(drafter.sees != "causal" for drafter in drafters):
        raise ConfigError("composition.draft.model: a model that denoises can't draft")
    else:
        composition = resolve(chosen, device.kind)
    layers = [each.survey.layers if each.survey else [] for each in models]
    if target.survey:  # a drafter's KV stays plain: it is small, and can't change the output
        layers[0] = target.survey.coded(composition.kv, target.folder)
    if not denoises:
        obstacle = backend.direct_obstacle(list(chain(*layers, head_layers)))
        composition = resolve(chosen, device.kind, obstacle)
    return composition, layers


def _without_pools(settings: Settings, composition: Composition, why: str) -> Composition:
    if settings.memory.prefix_cache_dir is not None:
        raise ConfigError(f"memory.prefix_cache_dir can't be used: {why}")
    return unpacked(settings.composition, composition, why)
