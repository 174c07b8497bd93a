"""Sends the products and embeddings of one of mlx-lm's own models through panels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from stepfuse.config.long_work import pause
from stepfuse.runtime.backends.cpu.calls import addresses
from stepfuse.runtime.backends.cpu.experts import grouped
from stepfuse.runtime.backends.cpu.panels import (
    Panels,
    Rounding,
    can_pack,
    panel_bytes,
    panel_memory,
)


def _linear(layer: Any, x: mx.array) -> mx.array:
    y: mx.array = layer.with_panels(lambda panels: panels(mx.contiguous(x.astype(mx.float32))))
    return y + layer.bias if "bias" in layer else y


def _look_up(layer: Any, indices: mx.array) -> mx.array:
    found: mx.array = layer.with_panels(lambda panels: panels.look_up(mx.array(indices)))
    return found


def _switch(layer: Any, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
    """As `mx.gather_mm`, for `[..., 1, inputs]`."""
    shape = mx.broadcast_shapes(x.shape[:-2], indices.shape)
    pairs = mx.broadcast_to(x, (*shape, *x.shape[-2:])).reshape(-1, x.shape[-1])
    chosen = mx.repeat(mx.broadcast_to(indices, shape).reshape(-1, 1), x.shape[-2], axis=0)
    y: mx.array = layer.with_panels(
        lambda panels: grouped(addresses(panels.address, 0), pairs, chosen, panels.outputs)
    ).reshape(*shape, x.shape[-2], -1)
    return y + layer.bias[indices][..., None, :] if "bias" in layer else y


_METHODS: dict[tuple[type, type], dict[str, Any]] = {
    (nn.Linear, nn.QuantizedLinear): {"__call__": _linear},
    (nn.Embedding, nn.QuantizedEmbedding): {"__call__": _look_up, "as_linear": _linear},
    (SwitchLinear, QuantizedSwitchLinear): {"__call__": _switch},
}
_REPLACEMENTS = {
    stock: type(stock.__name__, (stock,), methods)
    for classes, methods in _METHODS.items()
    for stock in classes
}

Use = Callable[[Panels], mx.array]


def is_packable(module: Any, dtype: mx.Dtype) -> bool:
    return type(module) in _REPLACEMENTS and can_pack(module, dtype)


def pack_layers(model: Any, dtype: mx.Dtype, rounding: Rounding) -> list[Any]:
    """Frees each layer's stored weights as it goes, and returns those layers."""
    layers = [module for module in model.modules() if is_packable(module, dtype)]
    for layer in layers:
        if type(layer) not in _REPLACEMENTS:
            continue  # the model has it in two places
        pause()
        panels = Panels([layer], rounding)
        layer.with_panels, layer.__class__ = _keeping(panels), _REPLACEMENTS[type(layer)]
        # A few models read a plain matrix themselves. It is unpacked only if they do.
        if "scales" not in layer and layer.weight.ndim == 2:
            layer.weight = panels.look_up(mx.arange(panels.outputs)).astype(layer.weight.dtype)
            continue
        for name in layer.keys() & {"weight", "scales", "biases"}:
            layer[name] = mx.zeros(layer[name].shape, layer[name].dtype)
    return layers


@contextmanager
def packing_briefly(model: Any, dtype: mx.Dtype) -> Iterator[None]:
    """Meanwhile each layer packs the weights that it has now for each call, and computes at once.

    MLX's own products would take a float32 copy of plain weights, and minutes with quantised ones.
    """
    layers = {id(m): (m, copy(m)) for m in model.modules() if is_packable(m, dtype)}
    memory = panel_memory(max((panel_bytes(layer) for layer, _ in layers.values()), default=0))
    for layer, stored in layers.values():
        layer.with_panels = _discarding(stored, memory)
        layer.__class__ = _REPLACEMENTS[type(stored)]
    try:
        yield
    finally:
        for layer, stored in layers.values():
            layer.with_panels, layer.__class__ = None, type(stored)


def _keeping(panels: Panels) -> Callable[[Use], mx.array]:
    return lambda use: use(panels)


def _discarding(stored: Any, memory: mx.array) -> Callable[[Use], mx.array]:
    def with_panels(use: Use) -> mx.array:
        panels = Panels([stored], Rounding(), memory=memory)
        mx.eval(out := use(panels))
        pause()
        return out

    return with_panels
