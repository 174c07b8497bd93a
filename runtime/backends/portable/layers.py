"""Describes a fused decoder layer to a backend that may be able to run it whole."""

from typing import Any, NamedTuple

import mlx.core as mx

from stepfuse.runtime.backends.attention import Attention, HeadWeights, Rotary
from stepfuse.runtime.backends.portable.experts import Experts
from stepfuse.runtime.backends.portable.linear import Projection


class AttentionParts(NamedTuple):
    inputs: Projection
    """Gives the query, key and value heads side by side."""
    output: Projection
    heads: HeadWeights
    scale: float


class DenseParts(NamedTuple):
    gated: Projection
    down: Projection


class RoutedParts(NamedTuple):
    router: Projection
    experts: Experts
    top_k: int
    normalised: bool


class LayerParts(NamedTuple):
    """Without adapters."""

    attention: AttentionParts
    feed_forward: DenseParts | RoutedParts
    norms: tuple[mx.array, mx.array]
    """The weights for the input of `feed_forward`, and then for that of whatever comes next."""
    output_norms: tuple[mx.array | None, mx.array | None]
    """Gemma also norms what each of the two adds to the residual."""
    residual_scale: float
    """Granite scales it."""
    eps: float


class LayerCall(NamedTuple):
    """One layer in one forward."""

    layer: Any
    """What `Backend.whole_layer` returned."""
    attention: Attention
    group_index: int
    """Its index among the layers that share `attention`."""
    rotary: Rotary


class RankSum(NamedTuple):
    """Adds up all ranks' results, where each has only some of a layer's heads and MLP."""

    over_ranks: Projection
    is_first: bool
    """This rank brings whatever the sum is to have only once."""
