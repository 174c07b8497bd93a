"""The gated activations that backends may fuse into their products."""

from collections.abc import Callable
from typing import Literal

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.activations import swiglu, swiglu_oai

Activation = Literal["silu", "gelu", "clamped"]
"""Of a gate, times an up projection. "gelu" is by tanh, and "clamped" is gpt-oss's."""

ACTIVATIONS: dict[Activation, Callable[[mx.array, mx.array], mx.array]] = {
    "silu": swiglu,
    "gelu": lambda gate, up: nn.gelu_approx(gate) * up,
    "clamped": swiglu_oai,
}


def activated(both: mx.array, activation: Activation) -> mx.array:
    """Takes the gate and the up projection side by side."""
    return ACTIVATIONS[activation](*mx.split(both, 2, axis=-1))
