"""Chooses the store for each group of layers from its `CacheSpec`."""

from collections import Counter
from typing import NamedTuple

from stepfuse.config.presets import Composition
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.codecs import PLAIN
from stepfuse.runtime.cache.hidden import HiddenStore
from stepfuse.runtime.cache.pages import PageStore
from stepfuse.runtime.cache.slabs import SlabStore
from stepfuse.runtime.cache.spec import AttentionSpec, PooledSpec
from stepfuse.runtime.cache.staged import StagedStore
from stepfuse.runtime.cache.states import StateStore
from stepfuse.runtime.cache.store import PooledStore
from stepfuse.runtime.cache.tensors import Recurrence, TensorsKind, storage_spec

# Attention kernels read this many keys at a time, so a ring's length is a multiple of it.
_KEY_TILE = 16


class StoreOptions(NamedTuple):
    """What a backend and a model ask of the stores."""

    kv_tensors: TensorsKind
    state_tensors: TensorsKind
    hidden_tensors: TensorsKind
    recurrence: Recurrence
    short: int
    """Unpaged rows of up to this many tokens share a slab."""
    slack: int
    """No step writes more tokens than this to a window."""


def stores_for(
    layers: list[PooledSpec], composition: Composition, options: StoreOptions, budget: Budget
) -> list[PooledStore]:
    """Returns a store for each distinct spec, in the order of their first layers."""
    paging, border = composition.paged_kv, composition.kv.quantized_kv_start

    def kv_store(spec: AttentionSpec, count: int) -> PooledStore:
        window, tensors = spec.window, options.kv_tensors
        beyond = options.slack + -(window + options.slack) % _KEY_TILE if window else 0
        # Only kernels that read pages in place gain from a ring of them.
        if paging and (
            not window or (tensors.fixed and (window + beyond) % paging.block_size == 0)
        ):
            storage = storage_spec(spec, count, True, tensors)
            return PageStore(storage, budget, paging.block_size, window, beyond)
        storage = storage_spec(spec, count, False, tensors)
        return SlabStore(storage, budget, options.short, window, beyond)

    def store(spec: PooledSpec, count: int) -> PooledStore:
        if not isinstance(spec, AttentionSpec):
            tensors = options.state_tensors
            storage = storage_spec(spec, count, False, tensors)
            return StateStore(spec, count, storage, budget, options.recurrence, not tensors.fixed)
        if border and spec.codec != PLAIN:
            plain = kv_store(spec._replace(codec=PLAIN), count)
            return StagedStore(plain, kv_store(spec, count), border)
        return kv_store(spec, count)

    return [store(spec, count) for spec, count in Counter(layers).items()]


def hidden_store(
    spec: AttentionSpec, head: str, composition: Composition, options: StoreOptions, budget: Budget
) -> HiddenStore:
    options = options._replace(kv_tensors=options.hidden_tensors)
    return HiddenStore(stores_for([spec], composition, options, budget)[0], head)
