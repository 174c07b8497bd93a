"""Builds an engine from a model folder and the settings, and checks it before it serves."""

import gc
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import mlx.core as mx

from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.config.log import log
from stepfuse.config.presets import Composition, Quantisation, denoising, resolve, unpacked
from stepfuse.config.settings import (
    DenoisingSettings,
    MemorySettings,
    ModelSettings,
    RopeScaling,
    Settings,
    byte_count,
)
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.disk import DiskCache
from stepfuse.runtime.cache.manager import KVCacheManager
from stepfuse.runtime.cache.schemes import with_codecs
from stepfuse.runtime.cache.spec import AttentionSpec, PooledSpec
from stepfuse.runtime.engine import placement
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.engine.costs import ChunkSizer, CostModel
from stepfuse.runtime.engine.messages import EngineInfo
from stepfuse.runtime.engine.placement import WINDOW_CHUNK
from stepfuse.runtime.engine.scheduler import Scheduler
from stepfuse.runtime.engine.warmup import warm_up
from stepfuse.runtime.engine.worker import ModelWorker
from stepfuse.runtime.models import reading
from stepfuse.runtime.models.configs import context_length
from stepfuse.runtime.models.files import fingerprint
from stepfuse.runtime.models.footprint import Footprint, footprint, require_room
from stepfuse.runtime.models.fused import can_fuse
from stepfuse.runtime.models.loading import Model
from stepfuse.runtime.models.stored import StoredModel
from stepfuse.runtime.models.vision import VisionEncoder, why_no_images

_ROLES = ("its weights", "the draft model")


@contextmanager
def open_engine(
    folder: Path, settings: Settings, draft_folder: Path | None = None
) -> Iterator[tuple[Engine, EngineInfo]]:
    backend = current_backend()
    # Set before loading, or MLX would keep each layer's stored weights beside the prepared ones.
    with _cache_limit(backend.spare_bytes):
        engine, info = _assemble(folder, draft_folder, settings, backend)
        try:
            with backend.serving():
                log.info("warming up")
                warm_up(engine, info, backend.device)
                try:
                    yield engine, info
                finally:
                    engine.close()
        finally:
            mx.synchronize()  # kernels may still be using memory that MLX doesn't know they have
            vars(engine).clear()  # whoever still holds the engine must not hold the model
            gc.collect()
            mx.synchronize()
            mx.clear_cache()


@contextmanager
def _cache_limit(size: int) -> Iterator[None]:
    before = mx.set_cache_limit(size)
    try:
        yield
    finally:
        mx.set_cache_limit(before)


def _assemble(
    folder: Path, draft_folder: Path | None, settings: Settings, backend: Backend
) -> tuple[Engine, EngineInfo]:
    chosen, device = settings.model, backend.device
    stored = partial(
        StoredModel, dtype=chosen.dtype, backend=backend, trusted=chosen.trust_remote_code
    )
    target = partial(stored, folder, scaling=chosen.rope_scaling, bits=chosen.quantize)
    sources = [target()]
    rounds = _rounds_activations(chosen, sources[0], backend)
    sources += [stored(draft_folder)] if draft_folder else []
    no_images = why_no_images(folder) or _why_no_place_for_images(sources[0])
    models = _read(sources, not no_images, backend)
    del sources
    model, vocabulary, encoder = models[0], models[0].vocabulary, None
    composition, layers = _composition(models, settings, backend)
    if not no_images:
        try:
            with reading.watching_files(reading.read_encoder):
                encoder = VisionEncoder(folder, model.dtype, device.encoder_patches)
        except ModelError as error:
            log.warning(f"serving text only: {(no_images := str(error))}")
    loaded: list[placement.Loaded] = []
    for each, own in zip(models, layers, strict=True):
        if own:
            packing = backend.direct() if _is_direct(composition, own, backend) else backend
            try:
                own_encoder = None if loaded else encoder
                loaded.append(placement.packed(each, own, composition, packing, own_encoder))
                continue
            except placement.Unpackable as reason:
                obstacle = str(reason)
            source = stored(each.folder) if loaded else target()
            each = _read_again(source, _ROLES[len(loaded)], backend)
            each.obstacle = obstacle
        why = f"this {each.kind} model keeps its own caches, since {each.obstacle}"
        (log.warning if own else log.info)(why)
        if not loaded:
            composition = _without_pools(settings, composition, why)
            no_images, encoder = no_images or why, None
        loaded.append(placement.unpacked(each, backend))
    mx.clear_cache()
    backend.give_back_memory()
    if rounds:  # only now, since the probes compare with float products
        backend.round_activations()
        log.info("quantised products round their inputs to int8")
    changes = _changes(chosen.quantize, rounds)

    limit = settings.memory.kv_budget
    size = backend.default_budget() if limit is None else byte_count(limit)
    budget = Budget(size, device.copy_bytes)
    runners = [each.runner(budget, vocabulary) for each in loaded]
    stores = [runner.stores for runner in runners]
    disk = _disk(settings.memory, model, layers[0], composition.kv, changes)
    memory = KVCacheManager(
        budget, list(chain(*stores)), settings.memory.prefix_cache, device.min_hit, disk
    )
    asked = _context(model, chosen.max_context)
    context = memory.longest_row(stores[0], asked)
    if context < 2:
        least = sum(store.bytes_for(2) for store in stores[0])
        raise ConfigError(f"memory.kv_budget is {budget.limit} bytes, and one row needs {least}")
    sampler = backend.sampler(composition.vector_greedy_sampling)
    workers: list[ModelWorker] = []
    for runner in runners:
        row_chunk = (
            WINDOW_CHUNK if runner.rings or (runner.exact and not runner.packed) else context
        )
        border = 0 if workers else composition.kv.quantized_kv_start
        costs = CostModel(device.token_cost)
        chunks = ChunkSizer(device.chunk, costs)
        scheduler = Scheduler(composition, memory, chunks, row_chunk, border)
        if workers:
            workers[0].scheduler.rivals = scheduler
        workers.append(ModelWorker(runner, scheduler, costs, memory, sampler, backend.arrays))
    engine = Engine(workers, composition, memory, backend, encoder)
    info = EngineInfo(
        fingerprint=_fingerprint(folder, chosen.rope_scaling, changes),
        kv_scheme=_scheme_name(composition.kv, layers[0]),
        device=device.kind,
        dtype=str(model.dtype).rpartition(".")[2],
        packed=runners[0].packed,
        most_proposed=engine.most_proposed,
        context=model.sees,
        adaptable=loaded[0].loras.shapes,
        why_no_images=no_images,
        vocab_size=vocabulary,
        max_context=context,
        context_is_budget=context < asked,
        kv_budget=budget.limit,
        composition=composition,
    )
    return engine, info


def _why_no_place_for_images(source: StoredModel) -> str | None:
    if source.config["model_type"] == "gemma4" or can_fuse(source.module):
        return None
    return "its layers aren't of the usual kind"


def _rounds_activations(chosen: ModelSettings, source: StoredModel, backend: Backend) -> bool:
    obstacle = backend.int8_obstacle(source.module, source.dtype)
    if chosen.activations == "int8" and obstacle:
        raise ConfigError(f'model.activations can\'t be "int8": {obstacle}')
    if not (obstacle or chosen.activations or chosen.quantize):
        log.info(
            'this quantised model runs faster on a CPU with model.activations = "int8", '
            "which changes its output a little"
        )
    return not obstacle and (chosen.activations or (chosen.quantize and "int8")) == "int8"


def _changes(bits: int | None, rounds: bool) -> list[str]:
    """What sets the answers apart from those of the weights as they are stored."""
    return [f"quantize {bits}"] * bool(bits) + ["activations int8"] * rounds


def _is_direct(composition: Composition, layers: list[PooledSpec], backend: Backend) -> bool:
    if composition.paged_kv:
        return composition.paged_kv.direct
    return backend.direct_on_slabs and not backend.direct_obstacle(layers)


def _fingerprint(folder: Path, scaling: RopeScaling | None, changes: list[str]) -> str:
    """A checkpoint is resumed only by a model that gives the same answers."""
    weights = fingerprint(folder, whole=False)
    if not (others := [*([scaling.as_config()] if scaling else ()), *changes]):
        return weights
    return hashlib.sha256(json.dumps([weights, *others]).encode()).hexdigest()[:32]


def _read(sources: list[StoredModel], sighted: bool, backend: Backend) -> list[Model]:
    """Reads no model's weights unless all will fit."""
    parts = [footprint(role, each, backend) for role, each in zip(_ROLES, sources, strict=False)]
    if sighted:
        parts.append(Footprint("the vision encoder", size := sources[0].encoder_bytes(), size))
    require_room(parts, sources[0].dtype, backend)
    return [Model(source) for source in sources]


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
    models: list[Model], settings: Settings, backend: Backend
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
    if (
        found := target.survey
    ):  # a drafter's KV stays plain: it is small, and can't change the output
        coded = with_codecs(found.attention, found.caches, composition.kv, target.folder)
        layers[0] = [*coded, *found.mixers]
    if not denoises:
        obstacle = backend.direct_obstacle(list(chain(*layers)))
        composition = resolve(chosen, device.kind, obstacle)
    return composition, layers


def _without_pools(settings: Settings, composition: Composition, why: str) -> Composition:
    if settings.memory.prefix_cache_dir is not None:
        raise ConfigError(f"memory.prefix_cache_dir can't be used: {why}")
    return unpacked(settings.composition, composition, why)


def _codec_name(layer: PooledSpec) -> str:
    return layer.codec.name if isinstance(layer, AttentionSpec) else type(layer).__name__


def _scheme_name(scheme: Quantisation, layers: list[PooledSpec]) -> str:
    digest = hashlib.sha256(str(list(map(_codec_name, layers))).encode()).hexdigest()
    return f"{scheme.name} {digest[:12]}" if scheme.override == "config" else scheme.name


def _disk(
    settings: MemorySettings,
    model: Model,
    layers: list[PooledSpec],
    scheme: Quantisation,
    changes: list[str],
) -> DiskCache | None:
    if settings.prefix_cache_dir is None:
        return None
    # Stored files are found by this key, so it may change only when their KV would.
    shapes = [(each.dtype.size, each.dtype == mx.float16, _codec_name(each)) for each in layers]
    recipe = [
        fingerprint(model.folder, whole=True),
        scheme.name,
        shapes,
        placement.window_slack(model),
    ]
    recipe += [model.corrections] if model.corrections else []
    recipe += changes
    key = hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:32]
    limit = byte_count(settings.prefix_cache_dir_size)
    return DiskCache(Path(settings.prefix_cache_dir).expanduser(), limit, key)
