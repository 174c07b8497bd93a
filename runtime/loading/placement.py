"""Gives a model our caches if it can take packed tokens, and else its own."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from stepfuse.config.errors import ModelError
from stepfuse.config.presets import Composition
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.backends.portable.mixers import recurrence
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.hidden import hidden_spec
from stepfuse.runtime.cache.own import OwnCacheStore
from stepfuse.runtime.cache.spec import OwnSpec, PooledSpec
from stepfuse.runtime.cache.store import Store
from stepfuse.runtime.cache.stores import StoreOptions, hidden_store, stores_for
from stepfuse.runtime.engine.messages import MAX_PROPOSED
from stepfuse.runtime.engine.runner import WINDOW_CHUNK, ModelRunner
from stepfuse.runtime.loading import probe
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.forward import Recorder
from stepfuse.runtime.models.heads.base import HeadSpec
from stepfuse.runtime.models.heads.stored import StoredHead
from stepfuse.runtime.models.loading import PROBE_TOKENS, Model
from stepfuse.runtime.models.packed import PackedForward
from stepfuse.runtime.models.seam import Network
from stepfuse.runtime.models.stock import StockNetwork
from stepfuse.runtime.models.vision import VisionEncoder, largest_uncut_image


class Unpackable(Exception):
    pass


class Loaded(NamedTuple):
    """A model whose weights are in memory. The KV budget can be set only once all models are."""

    model: Model
    """For a draft head, its target."""
    layers: list[PooledSpec]
    """Those that use our caches, with their codecs. A rank's share has the whole model's."""
    forward: PackedForward
    network: Network
    loras: LoraWeights
    stores: Callable[[Budget], list[Store]]
    backend: Backend
    plain: "Loaded | None" = None
    """The same packed network with plain KV, for probes."""
    head: "Loaded | None" = None
    """Its draft head."""
    spec: HeadSpec | None = None
    """Set if it is a draft head itself."""
    options: StoreOptions | None = None

    def runner(self, budget: Budget, vocabulary: int) -> ModelRunner:
        sizes, head = (self.model.vocabulary, vocabulary), self.network.head
        return ModelRunner(self.forward, head, self.loras, self.stores(budget), budget, sizes)


def window_slack(model: Model) -> int:
    """The most tokens that a row with sliding windows writes in one forward."""
    return max(WINDOW_CHUNK + MAX_PROPOSED, largest_uncut_image(model.folder, model.config))


def is_direct(composition: Composition, layers: list[PooledSpec], backend: Backend) -> bool:
    """Whether these layers are to run on the backend's `direct` form."""
    if composition.paged_kv:
        return composition.paged_kv.direct
    return backend.direct_on_slabs and not backend.direct_obstacle(layers)


def packed(
    model: Model,
    layers: list[PooledSpec],
    composition: Composition,
    backend: Backend,
    encoder: VisionEncoder | None,
    head: StoredHead | None = None,
) -> Loaded:
    """`layers` have their codecs. Raises Unpackable, and the model is then used up."""
    network, loras = model.network(backend)
    backends = attention, mixers = backend.attention(), backend.mixers(model.dtype)
    short, slack = backend.device.short, window_slack(model)
    tensors = attention.tensors, mixers.tensors, backend.hidden_tensors()
    options = StoreOptions(*tensors, recurrence, short, slack)

    def loaded(
        own: Network,
        specs: list[PooledSpec],
        loras: LoraWeights,
        recorder: Recorder | None = None,
        compile: bool = composition.compiled_decode,
    ) -> Loaded:
        forward = PackedForward(own, [*specs], backends, compile, loras, encoder, recorder)
        stores: Any = partial(stores_for, specs, composition, options)
        return Loaded(model, specs, forward, own, loras, stores, backend, options=options)

    plain = loaded(network, model.layers(), loras, compile=False)
    # The probe feeds a text in pieces, which means nothing to a model that sees it whole.
    with model.share.side_by_side():
        if model.sees != "whole" and (fault := probe.fault(model, plain.runner, backend)):
            raise Unpackable(f"packed, {fault}")
    if not head:
        return loaded(model.share.serving(network), layers, loras)._replace(plain=plain)
    if isinstance(network, StockNetwork) and not network.splits:
        raise ModelError(
            f"composition.draft: a {model.kind} model's output head can't be run apart from its "
            "layers, as a draft head needs: use a draft model"
        )
    spec, name = head.spec, head.states_name()
    head_layers = layers if spec.shares_kv else head.attention(model.layers())
    head_network = head.network(network, backend)
    no_loras = LoraWeights.none(model.dtype, backend)
    of_head = loaded(head_network, head_layers, no_loras, Recorder((), lambda outputs: outputs[0]))
    target = loaded(network, layers, loras, Recorder(spec.layers, head_network.record))
    hidden = partial(hidden_store, hidden_spec(spec.width, model.dtype), name, composition, options)
    return target._replace(
        stores=lambda budget: [*target.stores(budget), hidden(budget)],
        plain=plain,
        head=of_head._replace(spec=spec),
    )


def unpacked(model: Model, backend: Backend) -> Loaded:
    if model.sees != "causal":
        raise ModelError(f"this {model.kind} model can't be served: {model.obstacle}")
    network, loras = model.stock(backend)
    used, backends = network.new_caches(), (backend.attention(), backend.mixers(model.dtype))

    def stores(budget: Budget) -> list[Store]:
        return [OwnCacheStore(network.new_caches, used, budget)]

    mx.eval(network.states(mx.array([PROBE_TOKENS]), used, ()))
    for mask_axes in (4, 5, None):
        forward = PackedForward(network, [OwnSpec(mask_axes)], backends, False, loras)
        loaded = Loaded(model, [], forward, network, loras, stores, backend)
        if not (fault := probe.fault(model, loaded.runner, backend)):
            return loaded
    raise ModelError(f"this {model.kind} model can't be served: fed in pieces, {fault}")
