"""Builds an engine from a model folder and the settings, and checks it before it serves."""

import gc
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import mlx.core as mx

from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.config.log import log
from stepfuse.config.presets import Composition, Quantisation, resolve
from stepfuse.config.settings import MemorySettings, Settings, byte_count
from stepfuse.runtime import backend
from stepfuse.runtime.arrays import OnDevice, OnHost
from stepfuse.runtime.costs import CostModel
from stepfuse.runtime.cuda import direct
from stepfuse.runtime.cuda.sampling import KernelSampler
from stepfuse.runtime.engine import Engine, Lane
from stepfuse.runtime.forward import Forward, Span
from stepfuse.runtime.kv.codecs import PLAIN
from stepfuse.runtime.kv.disk import DiskCache
from stepfuse.runtime.kv.memory import Memory, Sequence
from stepfuse.runtime.kv.pages import PageStore
from stepfuse.runtime.kv.pool import Geometry, medium
from stepfuse.runtime.kv.portable import PortableReader
from stepfuse.runtime.kv.schemes import with_codecs
from stepfuse.runtime.kv.shelf import Budget
from stepfuse.runtime.kv.slabs import SlabStore
from stepfuse.runtime.kv.staged import StagedStore
from stepfuse.runtime.kv.store import Store
from stepfuse.runtime.models.files import fingerprint
from stepfuse.runtime.models.loading import PROBE_TOKENS, Model
from stepfuse.runtime.models.seam import fitted
from stepfuse.runtime.sampling import Sampler
from stepfuse.runtime.scheduler import Scheduler
from stepfuse.runtime.steps import MAX_PROPOSED, Traits
from stepfuse.runtime.warmup import warm_up

# A row with sliding windows brings at most this many known tokens to a forward.
WINDOW_CHUNK = 256


@contextmanager
def open_engine(
    folder: Path, settings: Settings, draft_folder: Path | None = None
) -> Iterator[tuple[Engine, Traits]]:
    device = backend.start()
    engine, traits = _assemble(folder, draft_folder, settings, device)
    # MLX keeps freed buffers for reuse, by default up to nearly all memory.
    spare = 2**31 if device.kind == "cuda" else 2**29
    before = mx.set_cache_limit(spare)
    try:
        with _wired(device):
            log.info("warming up")
            warm_up(engine, traits, device)
            try:
                yield engine, traits
            finally:
                engine.close()
    finally:
        vars(engine).clear()  # whoever still holds the engine must not hold the model
        gc.collect()
        mx.synchronize()
        mx.clear_cache()
        mx.set_cache_limit(before)


def _assemble(
    folder: Path, draft_folder: Path | None, settings: Settings, device: backend.Device
) -> tuple[Engine, Traits]:
    models = [Model(each, settings.model.dtype) for each in (folder, draft_folder) if each]
    model, vocabulary = models[0], models[0].survey.vocabulary
    scheme = resolve(settings.composition, device.kind).kv
    # A drafter's KV stays plain. It is small, and can't change the output.
    layers = [
        with_codecs(model.survey.layers, scheme, folder),
        *(m.survey.layers for m in models[1:]),
    ]
    has_sinks = any(each.survey.has_sinks for each in models)
    obstacle = direct.obstacle(list(chain(*layers)), has_sinks) if device.kind == "cuda" else None
    composition = resolve(settings.composition, device.kind, obstacle)
    forwards = [
        _forward(*pair, vocabulary, composition, device)
        for pair in zip(models, layers, strict=True)
    ]
    mx.clear_cache()

    budget = Budget(_budget(settings, device))
    stores = [_stores(forward, composition, device, budget) for forward in forwards]
    disk = _disk(settings.memory, folder, layers[0], scheme)
    memory = Memory(
        budget, list(chain(*stores)), settings.memory.prefix_cache, device.min_hit, disk
    )
    asked = settings.model.max_context or model.context
    context = memory.longest_row(stores[0], asked)
    if context < 2:
        least = sum(store.bytes_for(2) for store in stores[0])
        raise ConfigError(f"memory.kv_budget is {budget.limit} bytes, and one row needs {least}")
    lanes: list[Lane] = []
    for forward, own in zip(forwards, stores, strict=True):
        row_chunk = WINDOW_CHUNK if any(store.forgets for store in own) else context
        border = 0 if lanes else scheme.quantized_kv_start
        scheduler = Scheduler(composition, memory, device.chunk, row_chunk, border)
        lanes.append(Lane(forward, own, scheduler, CostModel(device.token_cost)))
    arrays = OnHost() if device.kind == "cpu" else OnDevice()
    kind = KernelSampler if device.kind == "cuda" else Sampler
    sampler = kind(arrays, composition.vector_greedy_sampling)
    traits = Traits(
        model=fingerprint(folder, whole=False),
        device=device.kind,
        dtype=str(model.dtype).rpartition(".")[2],
        vocabulary=vocabulary,
        max_context=context,
        context_is_budget=context < asked,
        kv_budget=budget.limit,
        composition=composition,
    )
    return Engine(lanes, composition, memory, sampler, arrays), traits


def _forward(
    model: Model,
    layers: list[Geometry],
    vocabulary: int,
    composition: Composition,
    device: backend.Device,
) -> Forward:
    in_place = bool(composition.paged_kv and composition.paged_kv.direct)
    reader = direct.DirectReader() if in_place else PortableReader(device)
    network, own = model.network(in_place), model.survey.vocabulary
    probed = Forward(network, model.survey.layers, reader, compile=False)
    _probe(model, probed, _stores(probed, composition, device, Budget(2**62)))
    return Forward(fitted(network, own, vocabulary), layers, reader, composition.compiled_decode)


def _budget(settings: Settings, device: backend.Device) -> int:
    if settings.memory.kv_budget is not None:
        return byte_count(settings.memory.kv_budget)
    # A discrete GPU's memory is ours. Main memory is shared with everything else that runs.
    return int(backend.free_memory(device) * (0.8 if device.kind == "cuda" else 0.5))


def _stores(
    forward: Forward, composition: Composition, device: backend.Device, budget: Budget
) -> list[Store]:
    paging, border = composition.paged_kv, composition.kv.quantized_kv_start

    def store(geometry: Geometry, layers: int) -> Store:
        if paging and not geometry.window:
            return PageStore(medium(geometry, layers, paged=True), budget, paging.block_size)
        window = geometry.window
        slack = WINDOW_CHUNK + MAX_PROPOSED + -window % direct.TILE if window else 0
        return SlabStore(medium(geometry, layers, paged=False), budget, device.short, window, slack)

    return [
        StagedStore(store(geometry._replace(codec=PLAIN), layers), store(geometry, layers), border)
        if border and geometry.codec != PLAIN
        else store(geometry, layers)
        for geometry, layers in forward.groups.items()
    ]


def _disk(
    settings: MemorySettings, folder: Path, layers: list[Geometry], scheme: Quantisation
) -> DiskCache | None:
    if settings.prefix_cache_dir is None:
        return None
    # Stored files are found by this key, so it may change only when their KV would.
    shapes = [(layer.dtype.size, layer.dtype == mx.float16, layer.codec.name) for layer in layers]
    recipe = [fingerprint(folder, whole=True), scheme.name, shapes, WINDOW_CHUNK + MAX_PROPOSED]
    key = hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:32]
    limit = byte_count(settings.prefix_cache_dir_size)
    return DiskCache(Path(settings.prefix_cache_dir).expanduser(), limit, key)


def _probe(model: Model, forward: Forward, stores: list[Store]) -> None:
    """Two rows at different positions share a forward, and must give the stock model's logits."""
    memory = Memory(Budget(0), stores, caching=False, min_hit=1)
    first, second = Sequence(stores, ""), Sequence(stores, "")
    size, lead = len(PROBE_TOKENS), len(PROBE_TOKENS) - 1
    for sequence in (first, second):
        memory.reserve(sequence, size)
    mx.eval(forward.build([Span(first, lead, 0)], mx.array(PROBE_TOKENS[:lead])).everything)
    first.length = lead
    spans = [Span(second, lead, lead), Span(first, 1, 1)]
    logits = forward.build(spans, mx.array(PROBE_TOKENS)).logits
    assert logits is not None
    error = float(mx.linalg.norm(logits - model.probe_logits) / mx.linalg.norm(model.probe_logits))
    memory.clear()
    exact = model.dtype == mx.float32 and mx.default_device() == mx.cpu
    if not error < (1e-3 if exact else 0.1):
        raise ModelError(
            f"this {model.kind} model can't be served: "
            f"packed logits differ from the stock model's by {error:.1%}"
        )


@contextmanager
def _wired(device: backend.Device) -> Iterator[None]:
    """Keep macOS from paging the weights out, as mlx-lm does while it generates."""
    if device.kind != "metal":
        yield
        return
    before = mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
    try:
        yield
    finally:
        mx.synchronize()
        mx.set_wired_limit(before)
