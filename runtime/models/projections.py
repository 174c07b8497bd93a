"""Joins linear layers that read the same input into one product, the device's fastest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from stepfuse.runtime.backends.portable.backend import Backend, stacked, stacked_weights

Projection = Callable[[mx.array], mx.array]


class Projector(NamedTuple):
    dtype: mx.Dtype
    backend: Backend

    def joined(self, layers: list[Any]) -> Projection:
        """The layers' outputs side by side. A tied embedding counts as the head that it also is."""
        if len({_format(layer) for layer in layers}) > 1:
            parts = [self.joined([layer]) for layer in layers]
            return lambda x: mx.concatenate([part(x) for part in parts], axis=-1)
        product = self.backend.product(layers, self.dtype, gated=False) or self._portable(layers)
        if "bias" not in layers[0]:
            return product
        bias = stacked(layers, "bias", self.dtype)
        return lambda x: product(x) + bias

    def gated(self, gate: Any, up: Any) -> tuple[Projection, Projection]:
        """`silu(gate(x)) * up(x)`, and the two outputs side by side."""
        alike = _format(gate) == _format(up) and "bias" not in gate
        if alike and (native := self.backend.product([gate, up], self.dtype, gated=True)):
            return native, native.both
        both = self.joined([gate, up])
        return lambda x: self.backend.activated(both(x)), both

    def _portable(self, layers: list[Any]) -> Projection:
        first, tensors = layers[0], stacked_weights(layers, self.dtype)
        if "scales" not in first:
            transposed = tensors[0].T
            mx.eval(transposed)
            return lambda x: x @ transposed
        form: dict[str, Any] = {key: getattr(first, key) for key in ("group_size", "bits", "mode")}
        return lambda x: mx.quantized_matmul(x, *tensors, **form)


def _format(layer: Any) -> tuple[Any, ...]:
    quantisation = (getattr(layer, name, None) for name in ("bits", "group_size", "mode"))
    return (*quantisation, layer.weight.dtype, *sorted(layer))
