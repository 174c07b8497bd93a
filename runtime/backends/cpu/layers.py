"""Runs consecutive layers of the fused decoder as one job, in kernels/layers.c."""

from collections.abc import Sequence
from typing import Any, cast

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.cpu.attention import CpuAttention
from stepfuse.runtime.backends.cpu.calls import Job, Tables, address_of, addresses, call, words
from stepfuse.runtime.backends.cpu.experts import PanelExperts
from stepfuse.runtime.backends.cpu.panels import panels_of
from stepfuse.runtime.backends.cpu.rows import call_on_pair
from stepfuse.runtime.backends.portable.layers import DenseParts, LayerCall, LayerParts, RankSum
from stepfuse.runtime.backends.portable.linear import Projection

_ABSENT = addresses(0, 0)


def whole_layer(parts: LayerParts) -> np.ndarray | None:
    """Returns a `Layer` of kernels/layers.c, which points into `parts`. All must be panels."""
    attention, feed = parts.attention, parts.feed_forward
    linear = [_linear(attention.inputs), _linear(attention.output)]
    if isinstance(feed, DenseParts):
        linear += [_ABSENT, _linear(feed.gated), _linear(feed.down)]
        routing = words(0, False)
    elif isinstance(feed.experts, PanelExperts) and not feed.experts.own_activation:
        linear += [_linear(feed.router), *feed.experts.layers]
        routing = words(feed.top_k, feed.normalised)
    else:
        return None
    if not all(linear):
        return None
    heads = attention.heads
    weights = addresses(
        *map(address_of, (heads.norm, heads.sinks, *parts.norms, *parts.output_norms))
    )
    factors = words(*map(float, (attention.scale, parts.eps, parts.residual_scale)), heads.gated)
    return np.frombuffer(b"".join([*linear, routing, weights, factors]), np.uint64)


def _linear(projection: Projection) -> bytes:
    """Empty if the kernels can't run it."""
    panels, bias = panels_of(projection)
    return addresses(panels.address, address_of(bias)) if panels else b""


def run_layers(calls: Sequence[LayerCall], h: mx.array, x: mx.array) -> tuple[mx.array, mx.array]:
    # The first table says where the others lie, so it is given its place before its content.
    tables = Tables(mx.zeros(6 * len(calls), mx.int32))
    entries = _entries(calls, tables)
    tables.parts[0] = mx.array(np.frombuffer(b"".join(entries), np.int32))
    return call_on_pair(Job.LAYERS, words(len(calls)), h, x, tables)


def run_shards(
    calls: Sequence[LayerCall], norms: list[mx.array], h: mx.array, summed: RankSum
) -> mx.array:
    """The sums are MLX's, so each half of a layer is a job of its own."""
    entries = _entries(calls, tables := Tables())
    for at, norm in enumerate(norms):
        layer, is_feed = divmod(at, 2)
        arguments = entries[layer] + addresses(address_of(norm)) + words(is_feed, summed.is_first)
        part = call(Job.HALF_LAYER, arguments, h, h.shape[1], None if is_feed else tables)
        h = summed.over_ranks(part)
    return h


def _entries(calls: Sequence[LayerCall], tables: Tables) -> list[bytes]:
    """Returns each as a `LayerCall` of kernels/layers.c, and adds the tables that they read."""
    offsets: dict[Any, int] = {}
    entries = []
    for layer, attention, index, rotary in calls:
        if attention not in offsets:
            offsets[attention] = tables.add(cast(CpuAttention, attention).plan)
        if rotary not in offsets:
            offsets[rotary] = tables.add(rotary.tables)
        places = words(offsets[attention], index, offsets[rotary], rotary.tables.shape[1])
        entries.append(addresses(address_of(layer)) + places)
    return entries
