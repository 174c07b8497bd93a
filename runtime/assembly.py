"""Builds an engine from a model folder and the settings, and checks it before it serves."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx

from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.config.log import log
from stepfuse.config.presets import Composition, resolve
from stepfuse.config.settings import Settings, byte_count
from stepfuse.runtime import backend
from stepfuse.runtime.arrays import OnDevice, OnHost
from stepfuse.runtime.cuda import direct
from stepfuse.runtime.cuda.sampling import KernelSampler
from stepfuse.runtime.engine import Engine
from stepfuse.runtime.forward import Forward, Span
from stepfuse.runtime.kv.memory import Memory, Sequence
from stepfuse.runtime.kv.pages import PageStore
from stepfuse.runtime.kv.pool import medium
from stepfuse.runtime.kv.portable import PortableReader
from stepfuse.runtime.kv.shelf import Budget
from stepfuse.runtime.kv.slabs import SlabStore
from stepfuse.runtime.kv.store import Store
from stepfuse.runtime.models.loading import PROBE_TOKENS, Model
from stepfuse.runtime.sampling import Sampler
from stepfuse.runtime.scheduler import Scheduler
from stepfuse.runtime.steps import MAX_PROPOSED, Traits
from stepfuse.runtime.warmup import warm_up

# A row with sliding windows brings at most this many known tokens to a forward.
WINDOW_CHUNK = 256


@contextmanager
def open_engine(folder: Path, settings: Settings) -> Iterator[tuple[Engine, Traits]]:
    device = backend.start()
    engine, traits = _assemble(folder, settings, device)
    # MLX keeps freed buffers for reuse, by default up to nearly all memory.
    spare = 2**31 if device.kind == "cuda" else 2**29
    before = mx.set_cache_limit(spare)
    try:
        with _wired(device):
            log.info("warming up")
            warm_up(engine, traits, device)
            yield engine, traits
    finally:
        vars(engine).clear()  # whoever still holds the engine must not hold the model
        gc.collect()
        mx.synchronize()
        mx.clear_cache()
        mx.set_cache_limit(before)


def _assemble(folder: Path, settings: Settings, device: backend.Device) -> tuple[Engine, Traits]:
    model = Model(folder, settings.model.dtype)
    layers, vocabulary, has_sinks = model.survey
    obstacle = direct.obstacle(layers, has_sinks) if device.kind == "cuda" else None
    composition = resolve(settings.composition, device.kind, obstacle)
    in_place = bool(composition.paged_kv and composition.paged_kv.direct)
    reader = direct.DirectReader() if in_place else PortableReader(device)
    forward = Forward(model.network(in_place), layers, reader, composition.compiled_decode)
    _probe(model, forward, _stores(forward, composition, device, Budget(2**62)))
    mx.clear_cache()

    budget = Budget(_budget(settings, device))
    stores = _stores(forward, composition, device, budget)
    memory = Memory(budget, stores, settings.memory.prefix_cache, device.min_hit)
    asked = settings.model.max_context or model.context
    context = memory.longest_row(asked)
    if context < 2:
        least = sum(store.bytes_for(2) for store in stores)
        raise ConfigError(f"memory.kv_budget is {budget.limit} bytes, and one row needs {least}")
    row_chunk = WINDOW_CHUNK if any(store.forgets for store in stores) else context
    scheduler = Scheduler(composition, memory, device.chunk, row_chunk)
    arrays = OnHost() if device.kind == "cpu" else OnDevice()
    kind = KernelSampler if device.kind == "cuda" else Sampler
    sampler = kind(arrays, composition.vector_greedy_sampling)
    traits = Traits(
        device=device.kind,
        dtype=str(model.dtype).rpartition(".")[2],
        vocabulary=vocabulary,
        max_context=context,
        context_is_budget=context < asked,
        kv_budget=budget.limit,
        composition=composition,
    )
    return Engine(forward, stores, memory, scheduler, sampler, arrays), traits


def _budget(settings: Settings, device: backend.Device) -> int:
    if settings.memory.kv_budget is not None:
        return byte_count(settings.memory.kv_budget)
    # A discrete GPU's memory is ours. Main memory is shared with everything else that runs.
    return int(backend.free_memory(device) * (0.8 if device.kind == "cuda" else 0.5))


def _stores(
    forward: Forward, composition: Composition, device: backend.Device, budget: Budget
) -> list[Store]:
    stores: list[Store] = []
    for geometry, layers in forward.groups.items():
        kind, window = medium(geometry, layers), geometry.window
        if window:
            slack = WINDOW_CHUNK + MAX_PROPOSED + -window % direct.TILE
            stores.append(SlabStore(kind, budget, device.short, window, slack))
        elif composition.paged_kv:
            stores.append(PageStore(kind, budget, composition.paged_kv.block_size))
        else:
            stores.append(SlabStore(kind, budget, device.short))
    return stores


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
