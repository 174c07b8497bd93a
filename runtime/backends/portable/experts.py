"""A layer of gated experts, from MLX's gathered products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from stepfuse.runtime.backends.portable.activations import Activation, activated
from stepfuse.runtime.backends.portable.linear import quantisation, stacked, stacked_weights


class ExpertWeights(NamedTuple):
    """Each layer's weight is `[experts, outputs, inputs]`. The first two have one format."""

    gate: Any
    up: Any
    down: Any
    activation: Activation | Callable[[mx.array, mx.array], mx.array]
    """A model's own function takes the up projection first."""

    @property
    def named_activation(self) -> Activation | None:
        return self.activation if isinstance(self.activation, str) else None


def activator(activation: Any) -> Callable[[mx.array], mx.array]:
    """Returns the function of a gate and an up projection that lie side by side."""
    if callable(activation):
        return lambda both: activation(*mx.split(both, 2, axis=-1)[::-1])
    return lambda both: activated(both, activation)


class Experts:
    def __call__(self, x: mx.array, chosen: mx.array) -> mx.array:
        """Takes `[tokens, hidden]` and `[tokens, k]`. Returns `[tokens, k, hidden]`."""
        raise NotImplementedError

    def routed(self, x: mx.array, logits: mx.array, count: int, normalised: bool) -> mx.array:
        """Sums each token's best experts by their softmax, over just those if `normalised`."""
        chosen = mx.argpartition(logits, -count, axis=-1)[:, -count:]
        if normalised:
            shares = mx.softmax(mx.take_along_axis(logits, chosen, -1), -1, precise=True)
        else:
            shares = mx.take_along_axis(mx.softmax(logits, -1, precise=True), chosen, -1)
        return (self(x, chosen) * shares[..., None]).sum(axis=1)


class GatheredExperts(Experts):
    def __init__(self, weights: ExpertWeights, dtype: mx.Dtype, sorted_from: int) -> None:
        """From `sorted_from` pairs of a token and an expert on, it pays to sort them by expert."""
        self._both = _gathered([weights.gate, weights.up], dtype)
        self._down = _gathered([weights.down], dtype)
        self._activate, self._sorted_from = activator(weights.activation), sorted_from

    def __call__(self, x: mx.array, chosen: mx.array) -> mx.array:
        def through(x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
            hidden = self._activate(self._both(x, experts, is_sorted))
            return self._down(hidden, experts, is_sorted).squeeze(-2)

        if chosen.size < self._sorted_from:
            return through(x[:, None, None], chosen, False)
        order = mx.argsort(chosen.flatten())
        out = through(x[order // chosen.shape[1], None], chosen.flatten()[order], True)
        return out[mx.argsort(order)].reshape(*chosen.shape, -1)


def _gathered(layers: list[Any], dtype: mx.Dtype) -> Callable[[mx.array, mx.array, bool], mx.array]:
    (weight, *rest), form = stacked_weights(layers, dtype), quantisation(layers[0])
    bias = stacked(layers, "bias", dtype)[:, None] if "bias" in layers[0] else None

    def product(x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        options: dict[str, Any] = {"rhs_indices": experts, "sorted_indices": is_sorted}
        if form:
            y = mx.gather_qmm(x, weight, rest[0], (*rest, None)[1], **form, **options)
        else:
            y = mx.gather_mm(x, weight.swapaxes(1, 2), **options)
        return y if bias is None else y + bias[experts]

    return product
