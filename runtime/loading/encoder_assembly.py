"""Builds the engine of a text encoder, whose rows have one step and no KV."""

from contextlib import ExitStack
from pathlib import Path

from stepfuse.config.errors import ConfigError
from stepfuse.config.presets import encoding
from stepfuse.config.settings import Settings
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.manager import KVCacheManager
from stepfuse.runtime.cache.stateless import StatelessStore
from stepfuse.runtime.cache.store import Store
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.engine.costs import ChunkSizer, CostModel
from stepfuse.runtime.engine.messages import EngineInfo
from stepfuse.runtime.engine.runner import ModelRunner
from stepfuse.runtime.engine.scheduler import Scheduler
from stepfuse.runtime.engine.worker import ModelWorker
from stepfuse.runtime.loading import identity
from stepfuse.runtime.loading.resources import SharedResources
from stepfuse.runtime.models.encoder import EncoderForward
from stepfuse.runtime.models.footprint import footprint
from stepfuse.runtime.models.pooler import Pooler
from stepfuse.runtime.models.pooling_spec import PoolingSpec
from stepfuse.runtime.models.projections import Projector
from stepfuse.runtime.models.stored import StoredModel, rounds_activations


def assemble_encoder(
    folder: Path,
    settings: Settings,
    pooling: PoolingSpec,
    backend: Backend,
    resources: SharedResources,
    stack: ExitStack,
) -> tuple[Engine, EngineInfo]:
    """Its weights count against the budget until `stack` is closed."""
    chosen, device, composition = settings.model, backend.device, encoding(settings)
    source = StoredModel(folder, chosen.dtype, backend, bits=chosen.quantize, pooling=pooling)
    rounds, dtype = rounds_activations(chosen, source, backend), source.dtype
    sizes = [footprint("its weights", source, backend)]
    weights = stack.enter_context(resources.holding(sizes, dtype))
    context = source.module.parts().max_tokens
    if (chosen.max_context or 0) > context:
        raise ConfigError(f"model.max_context can't be over {context}, this encoder's positions")
    source.read()
    parts = vars(source).pop("module").parts()
    forward, vocabulary = EncoderForward(parts, Projector(dtype, backend)), len(parts.tokens.weight)
    if rounds:
        backend.round_activations()
    backend.give_back_memory()

    stores: list[Store] = [StatelessStore()]
    memory = KVCacheManager(budget := Budget(0), stores, caching=False, min_hit=1)
    runner = ModelRunner(forward, lambda states: states, None, stores, budget, (vocabulary,) * 2)
    runner.pooler = Pooler(pooling, source.config, source.head_tensors, backend)
    costs = CostModel(device.token_cost)
    scheduler = Scheduler(composition, memory, ChunkSizer(device.encoder_chunk, costs), context)
    worker = ModelWorker(runner, scheduler, costs, memory, backend.sampler(False))
    info = EngineInfo(
        fingerprint=identity.answers_key(folder, None, identity.changes(chosen.quantize, rounds)),
        kv_scheme="off",
        device=device.kind,
        dtype=str(dtype).rpartition(".")[2],
        packed=True,
        most_proposed=0,
        context="whole",
        adaptable={},
        why_no_images="it is a text encoder",
        vocab_size=vocabulary,
        max_context=chosen.max_context or context,
        context_is_budget=False,
        kv_budget=0,
        composition=composition,
        weight_bytes=weights,
        generates=False,
    )
    return Engine(worker, composition, memory, backend, None, patience=0), info
