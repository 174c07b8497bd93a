"""What a fused gated delta layer does before and after its recurrence."""

from typing import NamedTuple

import mlx.core as mx
from mlx_lm.models.activations import precise_swiglu
from mlx_lm.models.gated_delta import compute_g


class DeltaWeights(NamedTuple):
    """The layer's joined projection has q, k, v, the output's gate, beta and the decay, in turn."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    log_rate: mx.array
    dt_bias: mx.array
    norm: mx.array
    eps: float


class DeltaSteps:
    def __init__(self, weights: DeltaWeights) -> None:
        self.weights = weights
        # After an RMS norm, these give keys unit length, and queries attention's scale as well.
        self._scales = mx.array([[[1 / weights.key_dim]], [[weights.key_dim**-0.5]]])

    def before(self, convolved: mx.array, projected: mx.array) -> list[mx.array]:
        """Returns the recurrence's inputs."""
        own, count = self.weights, len(convolved)
        both, v = mx.split(convolved, [2 * own.key_heads * own.key_dim], axis=1)
        both = mx.fast.rms_norm(both.reshape(count, 2, -1, own.key_dim), None, 1e-6 / own.key_dim)
        q, k = (x.squeeze(1) for x in mx.split(both * self._scales.astype(v.dtype), 2, axis=1))
        beta, rate = mx.split(projected[:, -2 * own.heads :], 2, axis=1)
        decay, beta = compute_g(own.log_rate, rate, own.dt_bias), mx.sigmoid(beta)
        return [q, k, v.reshape(count, own.heads, -1), decay, beta.astype(mx.float32)]

    def after(self, mixed: mx.array, projected: mx.array) -> mx.array:
        """Norms and gates the recurrence's output. Returns `[tokens, heads * value_dim]`."""
        own = self.weights
        gate = projected[:, -own.heads * (own.value_dim + 2) : -2 * own.heads]
        normed = mx.fast.rms_norm(mixed, own.norm, own.eps).flatten(1)
        out: mx.array = precise_swiglu(normed, gate, normed)
        return out
