"""Chooses the store for each group of layers from its `CacheSpec`."""

from collections import Counter

from stepfuse.config.presets import Composition
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.codecs import PLAIN
from stepfuse.runtime.cache.pages import PageStore
from stepfuse.runtime.cache.slabs import SlabStore
from stepfuse.runtime.cache.spec import CacheSpec
from stepfuse.runtime.cache.staged import StagedStore
from stepfuse.runtime.cache.store import PooledStore, Store
from stepfuse.runtime.cache.tensors import PoolTensors, storage_spec

# Attention kernels read this many keys at a time, so a ring's length is a multiple of it.
_KEY_TILE = 16


def stores_for(
    layers: list[CacheSpec],
    composition: Composition,
    tensors: type[PoolTensors],
    short: int,
    slack: int,
    budget: Budget,
) -> list[Store]:
    """Returns a store for each distinct spec, in the order of their first layers.

    Unpaged rows of up to `short` tokens share a slab. No step writes more than `slack` tokens.
    """
    paging, border = composition.paged_kv, composition.kv.quantized_kv_start

    def store(spec: CacheSpec, count: int) -> PooledStore:
        storage = storage_spec(spec, count, bool(paging and not spec.window), tensors)
        if paging and not spec.window:
            return PageStore(storage, budget, paging.block_size)
        beyond = slack + -spec.window % _KEY_TILE if spec.window else 0
        return SlabStore(storage, budget, short, spec.window, beyond)

    return [
        StagedStore(store(spec._replace(codec=PLAIN), count), store(spec, count), border)
        if border and spec.codec != PLAIN
        else store(spec, count)
        for spec, count in Counter(layers).items()
    ]
