"""Joins linear layers that read the same input into one product, the device's fastest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from stepfuse.runtime.backends.cpu.linear import Panels, can_pack
from stepfuse.runtime.backends.cpu.rows import activated
from stepfuse.runtime.backends.cuda.linear import Streamed, can_stream

Projection = Callable[[mx.array], mx.array]


class Projector(NamedTuple):
    dtype: mx.Dtype
    cuda_kernels: bool

    def joined(self, layers: list[Any]) -> Projection:
        """The layers' outputs side by side. A tied embedding counts as the head that it also is."""
        if len({_format(layer) for layer in layers}) > 1:
            parts = [self.joined([layer]) for layer in layers]
            return lambda x: mx.concatenate([part(x) for part in parts], axis=-1)
        product = self._native(layers, gated=False) or self._portable(layers)
        if "bias" not in layers[0]:
            return product
        bias = self._stack(layers, "bias")
        return lambda x: product(x) + bias

    def gated(self, gate: Any, up: Any) -> tuple[Projection, Projection]:
        """`silu(gate(x)) * up(x)`, and the two outputs side by side."""
        alike = _format(gate) == _format(up) and "bias" not in gate
        if alike and (native := self._native([gate, up], gated=True)):
            return native, native.both
        both = self.joined([gate, up])
        return lambda x: activated(both(x)), both

    def _native(self, layers: list[Any], gated: bool) -> Panels | Streamed | None:
        first = layers[0]
        if can_pack(first, self.dtype):
            return Panels(layers, gated)
        if self.cuda_kernels and can_stream(first, self.dtype):
            bits, group = getattr(first, "bits", 16), getattr(first, "group_size", 1)
            return Streamed(self._tensors(layers), bits, group, gated)
        return None

    def _portable(self, layers: list[Any]) -> Projection:
        first, tensors = layers[0], self._tensors(layers)
        if "scales" not in first:
            transposed = tensors[0].T
            mx.eval(transposed)
            return lambda x: x @ transposed
        form: dict[str, Any] = {key: getattr(first, key) for key in ("group_size", "bits", "mode")}
        return lambda x: mx.quantized_matmul(x, *tensors, **form)

    def _tensors(self, layers: list[Any]) -> list[Any]:
        names = [name for name in ("weight", "scales", "biases") if name in layers[0]]
        return [self._stack(layers, name) for name in names]

    def _stack(self, layers: list[Any], name: str) -> mx.array:
        stack = mx.concatenate([layer[name] for layer in layers])
        stack = stack.astype(self.dtype) if mx.issubdtype(stack.dtype, mx.floating) else stack
        mx.eval(stack)
        return stack


def _format(layer: Any) -> tuple[Any, ...]:
    quantisation = (getattr(layer, name, None) for name in ("bits", "group_size", "mode"))
    return (*quantisation, layer.weight.dtype, *sorted(layer))
