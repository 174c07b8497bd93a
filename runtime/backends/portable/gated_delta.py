"""What a fused gated delta layer does before and after its recurrence."""

from typing import NamedTuple

import mlx.core as mx
from mlx_lm.models.activations import precise_swiglu
from mlx_lm.models.gated_delta import compute_g, normalize_qk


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

    def before(self, convolved: mx.array, projected: mx.array) -> list[mx.array]:
        """Returns the recurrence's inputs."""
        own, count = self.weights, len(convolved)
        size = own.key_heads * own.key_dim
        q, k, v = mx.split(convolved, [size, 2 * size], axis=1)
        q, k = (x.reshape(count, -1, own.key_dim) for x in (q, k))
        q, k = normalize_qk(q, k, inv_scale=own.key_dim**-0.5, eps=1e-6)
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
