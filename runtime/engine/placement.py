"""Loads a model for the packed forward if it can take that, and else for its own caches."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from stepfuse.config.errors import ModelError
from stepfuse.config.presets import Composition
from stepfuse.runtime.backends.cuda import attention as direct
from stepfuse.runtime.backends.portable.attention import PortableAttentionBackend
from stepfuse.runtime.backends.startup import Device
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.codecs import PLAIN
from stepfuse.runtime.cache.own import OwnCacheStore
from stepfuse.runtime.cache.pages import PageStore
from stepfuse.runtime.cache.slabs import SlabStore
from stepfuse.runtime.cache.staged import StagedStore
from stepfuse.runtime.cache.store import PooledStore, Store
from stepfuse.runtime.cache.tensors import CacheSpec, storage_spec
from stepfuse.runtime.engine import probe
from stepfuse.runtime.engine.messages import MAX_PROPOSED
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.loading import PROBE_TOKENS, Model
from stepfuse.runtime.models.own_cache import OwnCacheForward
from stepfuse.runtime.models.packed import PackedForward
from stepfuse.runtime.models.seam import fitted
from stepfuse.runtime.models.vision import VisionEncoder

# A row with sliding windows brings at most this many known tokens to a forward.
WINDOW_CHUNK = 256
_UNLIMITED = 2**62


class Unpackable(Exception):
    pass


class Loaded(NamedTuple):
    forward: PackedForward | OwnCacheForward
    stores: Callable[[Budget], list[Store]]
    loras: LoraWeights


def packed(
    model: Model,
    layers: list[CacheSpec],
    vocabulary: int,
    composition: Composition,
    device: Device,
    encoder: VisionEncoder | None,
) -> Loaded:
    """`layers` have their codecs. Raises Unpackable, and the model is then used up."""
    assert model.survey
    in_place = bool(composition.paged_kv and composition.paged_kv.direct)
    attention = direct.DirectAttentionBackend() if in_place else PortableAttentionBackend(device)
    network, loras = model.network(in_place)
    probed = PackedForward(network, model.survey.layers, attention, False, loras)
    stores = _stores(probed, composition, device, Budget(_UNLIMITED))
    # The probe feeds a text in pieces, which means nothing to a model that sees it whole.
    if model.sees != "whole" and (fault := probe.fault(model, probed, stores)):
        raise Unpackable(f"packed, {fault}")
    network = fitted(network, model.vocabulary, vocabulary)
    forward = PackedForward(network, layers, attention, composition.compiled_decode, loras, encoder)
    return Loaded(forward, partial(_stores, forward, composition, device), loras)


def unpacked(model: Model, vocabulary: int) -> Loaded:
    if model.sees != "causal":
        raise ModelError(f"this {model.kind} model can't be served: {model.obstacle}")
    stock, loras = model.stock()
    forward = OwnCacheForward(stock, loras, model.vocabulary, vocabulary)
    used = make_prompt_cache(stock)

    def stores(budget: Budget) -> list[Store]:
        return [OwnCacheStore(partial(make_prompt_cache, stock), used, budget)]

    mx.eval(stock(mx.array([PROBE_TOKENS]), cache=used))
    for grouping in (4, 5, None):
        forward.grouping = grouping
        if not (fault := probe.fault(model, forward, stores(Budget(_UNLIMITED)))):
            return Loaded(forward, stores, loras)
    raise ModelError(f"this {model.kind} model can't be served: fed in pieces, {fault}")


def _stores(
    forward: PackedForward, composition: Composition, device: Device, budget: Budget
) -> list[Store]:
    paging, border = composition.paged_kv, composition.kv.quantized_kv_start

    def store(spec: CacheSpec, layers: int) -> PooledStore:
        if paging and not spec.window:
            return PageStore(storage_spec(spec, layers, paged=True), budget, paging.block_size)
        window = spec.window
        slack = WINDOW_CHUNK + MAX_PROPOSED + -window % direct.TILE if window else 0
        return SlabStore(
            storage_spec(spec, layers, paged=False), budget, device.short, window, slack
        )

    return [
        StagedStore(store(spec._replace(codec=PLAIN), layers), store(spec, layers), border)
        if border and spec.codec != PLAIN
        else store(spec, layers)
        for spec, layers in forward.groups.items()
    ]
