"""The operations of a bidirectional encoder's layers, made of MLX's own."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from stepfuse.runtime.backends.portable.linear import Projection

ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "gelu": nn.gelu,
    "gelu_new": nn.gelu_approx,
    "gelu_pytorch_tanh": nn.gelu_approx,
    "silu": nn.silu,
    "relu": nn.relu,
}
"""By transformers' names."""


class Norm(NamedTuple):
    weight: mx.array
    bias: mx.array
    eps: float


class AfterAttention(NamedTuple):
    """A layer's weights from its attention's output projection up to its last norm."""

    output: Projection
    norm: Norm
    up: Projection
    down: Projection
    activation: str
    gated: bool
    norms_residual: bool


class Queries(NamedTuple):
    """Consecutive tokens of a forward. Each sees its own text, up to `band` to either side."""

    rows: np.ndarray
    """For each text, its first token and its end, and then those of its part among the queries."""
    band: int


class EncoderOps:
    def linear(self, projection: Projection, x: mx.array) -> mx.array:
        return projection(x)

    def after_attention(self, parts: AfterAttention, h: mx.array, mixed: mx.array) -> mx.array:
        """Takes the residual and attention's results, and returns what the last norm takes."""
        x = self.norm(h := h + parts.output(mixed), parts.norm)
        up, activate = parts.up(x), ACTIVATIONS[parts.activation]
        if parts.gated:
            inputs, gates = mx.split(up, 2, axis=1)
            inner = activate(inputs) * gates
        else:
            inner = activate(up)
        return (x if parts.norms_residual else h) + parts.down(inner)

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        return mx.fast.layer_norm(x, *norm)

    def attention(self, queries: Queries, heads: int) -> Projection:
        """Returns what takes all tokens' `[3 * hidden]`, and gives the queries' `[hidden]`.

        MLX's attention takes rectangles, so texts of about one length share a call.
        """
        classes = np.ceil(np.log2(np.maximum(queries.rows[:, 1] - queries.rows[:, 0], 32)))
        groups, tokens, done = [], [], 0
        for size in np.unique(classes):
            start, end, first, last = queries.rows[classes == size].T[..., None]
            keys = start + np.arange((end - start).max())
            own = first + np.arange((last - first).max())
            at, seen = np.minimum(own, last - 1), (keys < end)[:, None]
            if queries.band < keys.shape[1]:
                seen = seen & (np.abs(at[..., None] - keys[:, None]) <= queries.band)
            groups.append([mx.array(x) for x in (at, np.minimum(keys, end - 1), seen[:, None])])
            tokens.append([own[own < last], done + np.flatnonzero(own < last)])
            done += own.size
        indices, places = np.concatenate(tokens, axis=1)
        order = mx.array(places[indices.argsort()])

        def attend(qkv: mx.array) -> mx.array:
            split = qkv.reshape(len(qkv), 3, heads, -1)
            outputs = []
            for at, keys, seen in groups:
                q, k, v = (split[i, n].swapaxes(1, 2) for n, i in enumerate((at, keys, keys)))
                out = mx.fast.scaled_dot_product_attention(
                    q, k, v, scale=q.shape[-1] ** -0.5, mask=seen
                )
                outputs.append(out.swapaxes(1, 2).reshape(at.size, -1))
            return mx.concatenate(outputs)[order]

        return attend
