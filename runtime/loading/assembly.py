"""Builds an engine from a model folder and the settings, and checks it before it serves."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import mlx.core as mx
from msgspec.structs import replace

from stepfuse.config.errors import ConfigError
from stepfuse.config.log import log
from stepfuse.config.presets import Composition
from stepfuse.config.settings import Settings
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.cache import handover
from stepfuse.runtime.cache.manager import KVCacheManager, row_bytes
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.engine.costs import ChunkSizer, CostModel
from stepfuse.runtime.engine.messages import EngineInfo
from stepfuse.runtime.engine.scheduler import Scheduler
from stepfuse.runtime.engine.worker import ModelWorker
from stepfuse.runtime.loading import identity, placement, replaying
from stepfuse.runtime.loading.decoder_loading import LoadedDecoder, load_decoder
from stepfuse.runtime.loading.drafter_assembly import drafter_for
from stepfuse.runtime.loading.encoder_assembly import assemble_encoder
from stepfuse.runtime.loading.rank_assembly import RankAssembly
from stepfuse.runtime.loading.resources import SharedResources
from stepfuse.runtime.loading.warmup import warm_up, warm_up_pooler
from stepfuse.runtime.models.configs import context_length
from stepfuse.runtime.models.loading import Model
from stepfuse.runtime.models.pooler import Pooler
from stepfuse.runtime.models.pooling_spec import PoolingSpec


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
            shared = settings, pooling, backend, resources, ranks, stack
            # Not kept in a variable, since this frame outlives the model.
            engine, info = _assemble(load_decoder(folder, draft_folder, *shared), *shared)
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
    decoder: LoadedDecoder,
    settings: Settings,
    pooling: PoolingSpec | None,
    backend: Backend,
    resources: SharedResources,
    ranks: RankAssembly | None,
    stack: ExitStack,
) -> tuple[Engine, EngineInfo]:
    """Gives the models their graphs and their KV, and builds the engine around them."""
    target, composition, device = decoder.target, decoder.composition, backend.device
    model, loaded = target.model, [target, *filter(None, [decoder.drafter])]
    asked = _context(model, settings.model.max_context)
    # Before KV's budget is set, since graphs take memory too.
    no_replay = "it is shared out among ranks" if ranks else None
    no_replay = "its requests have no decode steps" if pooling else no_replay
    replays, no_replay = _replays(loaded, composition, asked, no_replay, stack)

    budget = resources.kv_budget(decoder.weight_bytes)
    if ranks:
        runner = ranks.runner(target, composition, ranks.tightest(budget), stack)
    else:
        runner = target.runner(budget, model.vocabulary)
    runners = [runner, *(each.runner(budget, model.vocabulary) for each in loaded[1:])]
    if pooling:
        logits = partial(_logits_of, runner.logits, model.dtype)
        runner.pooler = Pooler(pooling, model.config, model.head_tensors, backend, logits)
    disk = None
    if settings.memory.prefix_cache_dir is not None:
        key = identity.disk_key(model, target.layers, composition.kv, decoder.changes)
        disk = resources.disk(key)
    stores = [store for each in runners for store in each.stores]
    memory = KVCacheManager(budget, stores, settings.memory.prefix_cache, device.min_hit, disk)
    context = memory.longest_row(runner.stores, asked)
    if context < 2:
        least = row_bytes(runner.stores, 2)
        limit = "kv_budget is" if settings.memory.budget is None else "budget leaves KV"
        raise ConfigError(f"memory.{limit} {budget.limit} bytes, and one row needs {least}")

    sampler = backend.sampler(composition.vector_greedy_sampling)
    samplers = [replay.sampler if replay else sampler for replay in replays]
    for each, replay in zip(runners, replays, strict=True):
        each.replayed = replay and replay.forward
    drafter = None
    if decoder.drafter:
        head = decoder.drafter.spec
        drafter = drafter_for(head, runners, samplers[1], memory, composition, device)
    costs, border = CostModel(device.token_cost), composition.kv.quantized_kv_start
    chunks = ChunkSizer(device.chunk, costs)
    row_chunk, stages = runner.row_chunk or context, runner.forward.stages
    scheduler = Scheduler(composition, memory, chunks, row_chunk, border, stages, drafter)
    worker = ModelWorker(runner, scheduler, costs, memory, samplers[0], drafter)
    patience = settings.memory.wait_seconds
    engine = Engine(worker, composition, memory, backend, decoder.vision, patience)
    info = EngineInfo(
        fingerprint=identity.answers_key(
            model.folder, settings.model.rope_scaling, decoder.changes
        ),
        kv_scheme=identity.scheme_name(composition.kv, target.layers),
        device=device.kind,
        dtype=str(model.dtype).rpartition(".")[2],
        packed=runner.packed,
        most_proposed=engine.most_proposed,
        context=model.sees,
        adaptable=runner.loras.shapes if runner.loras else {},
        why_no_images=decoder.why_no_images,
        why_no_replay=no_replay,
        vocab_size=model.vocabulary,
        max_context=context,
        context_is_budget=context < asked,
        kv_budget=budget.limit,
        composition=composition,
        weight_bytes=decoder.weight_bytes,
        generates=model.generates,
        distributed=ranks.info if ranks else None,
    )
    return engine, info


def _replays(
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
        name = "the draft head" if own.spec else f"this {own.model.kind} model"
        try:
            if own.spec:
                replays[at] = replaying.replay_head(own, composition, context, replays[0])
            else:
                sizes = loaded[0].model.vocabulary, context
                replays[at] = replaying.replay(
                    own.model, own, composition, sizes, stack, replays[0]
                )
        except replaying.Unreplayable as reason:
            reasons[at] = str(reason)
            log.warning(f"{name}'s steps aren't replayed as graphs: {reason}")
    return replays, reasons[0]


def _logits_of(head: Callable[[mx.array], mx.array], dtype: mx.Dtype, states: mx.array) -> mx.array:
    return head(states.astype(dtype))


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
