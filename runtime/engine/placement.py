"""Loads a model for the packed forward if it can take that, and else for its own caches."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from stepfuse.config.errors import ModelError
from stepfuse.config.presets import Composition
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.own import OwnCacheStore
from stepfuse.runtime.cache.spec import CacheSpec
from stepfuse.runtime.cache.store import Store
from stepfuse.runtime.cache.stores import stores_for
from stepfuse.runtime.engine import probe
from stepfuse.runtime.engine.messages import MAX_PROPOSED
from stepfuse.runtime.engine.runner import ModelRunner
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.forward import Forward
from stepfuse.runtime.models.loading import PROBE_TOKENS, Model
from stepfuse.runtime.models.own_cache import OwnCacheForward
from stepfuse.runtime.models.packed import PackedForward
from stepfuse.runtime.models.seam import Network
from stepfuse.runtime.models.vision import VisionEncoder

# A row with sliding windows brings at most this many known tokens to a forward.
WINDOW_CHUNK = 256


class Unpackable(Exception):
    pass


class Loaded(NamedTuple):
    """A model whose weights are in memory. The KV budget can be set only once all models are."""

    forward: Forward
    network: Network
    loras: LoraWeights
    stores: Callable[[Budget], list[Store]]
    vocabulary: int

    def runner(self, budget: Budget, vocabulary: int) -> ModelRunner:
        sizes, head = (self.vocabulary, vocabulary), self.network.head
        return ModelRunner(self.forward, head, self.loras, self.stores(budget), budget, sizes)


def packed(
    model: Model,
    layers: list[CacheSpec],
    composition: Composition,
    backend: Backend,
    encoder: VisionEncoder | None,
) -> Loaded:
    """`layers` have their codecs. Raises Unpackable, and the model is then used up."""
    assert model.survey
    (network, loras), attention = model.network(backend), backend.attention()

    def loaded(specs: list[CacheSpec], compile: bool) -> Loaded:
        forward = PackedForward(network, specs, attention, compile, loras, encoder)
        short, slack = backend.device.short, WINDOW_CHUNK + MAX_PROPOSED
        stores = partial(stores_for, specs, composition, attention.tensors, short, slack)
        return Loaded(forward, network, loras, stores, model.vocabulary)

    # The probe feeds a text in pieces, which means nothing to a model that sees it whole.
    plain = loaded(model.survey.layers, compile=False)
    if model.sees != "whole" and (fault := probe.fault(model, plain.runner, backend)):
        raise Unpackable(f"packed, {fault}")
    return loaded(layers, composition.compiled_decode)


def unpacked(model: Model, backend: Backend) -> Loaded:
    if model.sees != "causal":
        raise ModelError(f"this {model.kind} model can't be served: {model.obstacle}")
    network, loras = model.stock(backend)
    forward, used = OwnCacheForward(network, loras), network.new_caches()

    def stores(budget: Budget) -> list[Store]:
        return [OwnCacheStore(network.new_caches, used, budget)]

    mx.eval(network.states(mx.array([PROBE_TOKENS]), used, ()))
    loaded = Loaded(forward, network, loras, stores, model.vocabulary)
    for grouping in (4, 5, None):
        forward.grouping = grouping
        if not (fault := probe.fault(model, loaded.runner, backend)):
            return loaded
    raise ModelError(f"this {model.kind} model can't be served: fed in pieces, {fault}")
