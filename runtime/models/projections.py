"""Joins linear layers that read the same input into one product."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from stepfuse.runtime.cpu.linear import Panels, can_pack

Projection = Callable[[mx.array], mx.array]


def joined(layers: list[Any], dtype: mx.Dtype) -> Projection:
    """The layers' outputs side by side. A tied embedding counts as the head that it also is."""
    if len({_format(layer) for layer in layers}) > 1:
        parts = [joined([layer], dtype) for layer in layers]
        return lambda x: mx.concatenate([part(x) for part in parts], axis=-1)
    product = _product(layers, dtype)
    if "bias" not in layers[0]:
        return product
    bias = _stack(layers, "bias", dtype)
    return lambda x: product(x) + bias


def gated(gate: Any, up: Any, dtype: mx.Dtype, activation: Projection) -> Projection:
    """`silu(gate(x)) * up(x)`. `activation` does that to the two outputs side by side."""
    if can_pack(gate, dtype) and _format(gate) == _format(up) and "bias" not in gate:
        return Panels([gate, up], gated=True)
    both = joined([gate, up], dtype)
    return lambda x: activation(both(x))


def _format(layer: Any) -> tuple[Any, ...]:
    quantisation = (getattr(layer, name, None) for name in ("bits", "group_size", "mode"))
    return (*quantisation, layer.weight.dtype, *sorted(layer))


def _product(layers: list[Any], dtype: mx.Dtype) -> Projection:
    first = layers[0]
    if can_pack(first, dtype):
        return Panels(layers)
    if type(first) in (nn.Linear, nn.Embedding):
        transposed = _stack(layers, "weight", dtype).T
        mx.eval(transposed)
        return lambda x: x @ transposed
    names = [name for name in ("weight", "scales", "biases") if name in first]
    stacks: list[Any] = [_stack(layers, name, dtype) for name in names]
    form: dict[str, Any] = {name: getattr(first, name) for name in ("group_size", "bits", "mode")}
    return lambda x: mx.quantized_matmul(x, *stacks, **form)


def _stack(layers: list[Any], name: str, dtype: mx.Dtype) -> mx.array:
    stack = mx.concatenate([layer[name] for layer in layers])
    stack = stack.astype(dtype) if mx.issubdtype(stack.dtype, mx.floating) else stack
    mx.eval(stack)
    return stack
