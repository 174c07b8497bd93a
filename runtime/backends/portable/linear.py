"""Joins linear layers' tensors, and gives a stock model's layers another product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn

Projection = Callable[[mx.array], mx.array]


class Product(Protocol):
    """A backend's own kernel for linear layers that read one input."""

    def __call__(self, x: mx.array) -> mx.array: ...

    def both(self, x: mx.array) -> mx.array:
        """For a gated product, returns the gate's and the up projection's outputs side by side."""

    def biased(self, x: mx.array, bias: mx.array) -> mx.array: ...


@dataclass(frozen=True)
class Biased:
    product: Product
    bias: mx.array

    def __call__(self, x: mx.array) -> mx.array:
        return self.product.biased(x, self.bias)


def stacked(layers: list[Any], name: str, dtype: mx.Dtype) -> mx.array:
    """Joins one tensor of each layer along its outputs. Experts' have one more axis before that."""
    stack = mx.concatenate([layer[name] for layer in layers], axis=layers[0].weight.ndim - 2)
    stack = stack.astype(dtype) if mx.issubdtype(stack.dtype, mx.floating) else stack
    mx.eval(stack := mx.contiguous(stack))  # a lone layer's may be a view
    return stack


def stacked_weights(layers: list[Any], dtype: mx.Dtype) -> list[Any]:
    """Returns the joined weight, with its scales and biases if it is quantised."""
    names = [name for name in ("weight", "scales", "biases") if name in layers[0]]
    return [stacked(layers, name, dtype) for name in names]


def input_size(layer: Any) -> int:
    width: int = layer.weight.shape[-1]
    return int(width * 32 // layer.bits) if "scales" in layer else width


def weight_format(layer: Any) -> tuple[Any, ...]:
    """Layers can be joined if they agree on this."""
    types = [layer[name].dtype for name in ("weight", "scales") if name in layer]
    return (*quantisation(layer).values(), *types, *sorted(layer))


def quantisation(layer: Any) -> dict[str, Any]:
    """Returns the arguments for MLX's quantised operations, or none for a plain layer."""
    return {key: getattr(layer, key) for key in ("group_size", "bits", "mode") if "scales" in layer}


def _linear(self: Any, x: mx.array) -> mx.array:
    y: mx.array = self.product(x)
    return y + self.bias if "bias" in self else y


_REPLACEABLE = {
    stock: type(stock.__name__, (stock,), {method: _linear})
    for method, classes in {
        "__call__": (nn.Linear, nn.QuantizedLinear),
        "as_linear": (nn.Embedding, nn.QuantizedEmbedding),
    }.items()
    for stock in classes
}


def replace_products(model: Any, make: Callable[[Any], Projection | None]) -> list[Any]:
    """Gives each layer any product that `make` has. Returns those whose weights go unused."""
    tied = not any(name.endswith("lm_head") for name, _ in model.named_modules())
    unused = []
    for module in model.modules():
        linear = not hasattr(module, "as_linear")
        if type(module) in _REPLACEABLE and (linear or tied) and (product := make(module)):
            module.product, module.__class__ = product, _REPLACEABLE[type(module)]
            unused += [module] * linear
    return unused
