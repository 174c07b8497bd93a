"""Linear layers and experts whose weights are packed once for the panel kernel in sgemm.c."""

import ctypes
from typing import Any

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.cpu import blas, rows
from stepfuse.runtime.backends.cpu.calls import Job, call
from stepfuse.runtime.backends.portable.activations import Activation
from stepfuse.runtime.backends.portable.experts import Experts, ExpertWeights, activator
from stepfuse.runtime.backends.portable.linear import (
    REPLACEABLE,
    Projection,
    replace_products,
    stacked,
)


class Panels:
    """`x @ weight.T` in float32, for layers stacked along their outputs, without their biases.

    bfloat16 and quantised weights stay as small as they are, and are widened as they are read.
    With an `activation` from `rows.GATES`, the layers are a gate and an up projection.
    """

    def __init__(self, layers: list[Any], activation: Activation | None = None) -> None:
        assert blas.library is not None
        first, axis = layers[0], layers[0].weight.ndim - 2

        def joined(name: str) -> mx.array:
            return mx.concatenate([layer[name] for layer in layers], axis=axis)

        weight, group, extras = joined("weight"), 0, []
        (n, k), is_mxfp4 = weight.shape[-2:], "scales" in first and first.mode == "mxfp4"
        if is_mxfp4:  # the kernel reads each code as twice its value
            scales = ((joined("scales").astype(mx.uint32) << 23).view(mx.float32)) / 2
            extras = [scales, mx.zeros_like(scales)]
        elif "scales" in first:
            extras = [joined(name).astype(mx.float32) for name in ("scales", "biases")]
        if extras:
            bits, group, k = first.bits, first.group_size, k * 32 // first.bits
        elif weight.dtype == mx.bfloat16:
            bits, weight = 16, weight.view(mx.uint16)
        else:
            bits, weight = 32, weight.astype(mx.float32)
        n //= 2 if activation else 1
        shape, count = (n, k, bits, group, rows.GATES[activation]), len(weight) if axis else 1
        size = -(-blas.library.stepfuse_packed_bytes(*shape) // 256) * 256
        # Two dimensions, because an MLX dimension is 32 bits. The extra row is room to align in.
        storage = mx.zeros((count * size // 256 + 1, 64), mx.float32)
        address = np.asarray(storage).ctypes.data
        skip = -address % 64
        sources = [np.ascontiguousarray(each).reshape(count, -1) for each in (weight, *extras)]
        for at in range(count):
            pointers = (ctypes.c_void_p * 3)(*(source[at].ctypes.data for source in sources))
            blas.library.stepfuse_pack(*shape, is_mxfp4, pointers, address + skip + at * size)
        # MLX only hands this view's address to cblas_sgemm, which recognises the packed header.
        # Its elements mean nothing, and no other operation may read them.
        self._operand = mx.as_strided(storage, (k, n), (1, k), skip // 4)
        self._both = mx.as_strided(storage, (k, weight.shape[-2]), (1, k), skip // 4)
        mx.eval(self._operand, self._both)
        self._experts = [*np.array([address + skip]).view(np.int32).tolist(), size // 256, count]

    def __call__(self, x: mx.array) -> mx.array:
        """`x` must not be a transposed view, since MLX passes that to BLAS as it lies."""
        return x @ self._operand

    def both(self, x: mx.array) -> mx.array:
        """The gate's and the up projection's outputs side by side."""
        return x @ self._both

    def biased(self, x: mx.array, bias: mx.array) -> mx.array:
        return self(x) + bias

    def grouped(self, x: mx.array, chosen: mx.array) -> mx.array:
        """For experts: takes `[rows, inputs]` and `[rows, k]`, and gives each pair a row."""
        width, sizes = chosen.shape[1] * self._operand.shape[1], [*self._experts, chosen.shape[1]]
        out = call(Job.GROUPED, sizes, x, [chosen.astype(mx.int32)], width)
        return out.reshape(chosen.size, -1)


class PanelExperts(Experts):
    def __init__(self, weights: ExpertWeights) -> None:
        both, down, name = [weights.gate, weights.up], [weights.down], weights.named_activation
        fused = name if name in rows.GATES and "bias" not in weights.gate else None
        self._both, self._down = Panels(both, fused), Panels(down)
        self._activate = None if fused else activator(weights.activation)
        self._biases = [
            stacked(own, "bias", mx.float32) if "bias" in own[0] else None for own in (both, down)
        ]

    def __call__(self, x: mx.array, chosen: mx.array) -> mx.array:
        def biased(y: mx.array, bias: mx.array | None) -> mx.array:
            return y if bias is None else y + bias[chosen.flatten()]

        hidden = biased(self._both.grouped(x, chosen), self._biases[0])
        hidden = self._activate(hidden) if self._activate else hidden
        out = biased(self._down.grouped(hidden, chosen.reshape(-1, 1)), self._biases[1])
        return out.reshape(*chosen.shape, -1)


def can_pack(layer: Any, dtype: mx.Dtype) -> bool:
    if blas.library is None or dtype != mx.float32 or min(layer.weight.shape[-2:]) < 4:
        return False
    if "scales" not in layer:
        return True
    return bool(layer.mode == "mxfp4" or (layer.mode == "affine" and layer.bits in (2, 4, 8)))


def panel_bytes(module: Any, dtype: mx.Dtype) -> int:
    """About the size of a module's panels, or 0 if it gets none."""
    is_experts = type(module).__name__.endswith("SwitchLinear")
    if not (type(module) in REPLACEABLE or is_experts) or not can_pack(module, dtype):
        return 0
    if "scales" in module:
        return int(module.weight.nbytes + 8 * module.scales.size)
    return int(module.weight.size * (2 if module.weight.dtype == mx.bfloat16 else 4))


def pack_layers(model: Any, dtype: mx.Dtype) -> list[Any]:
    """Send a stock model's products through panels. Returns the layers whose weights go unused."""

    def product(module: Any) -> Projection | None:
        if not can_pack(module, dtype):
            return None
        panels = Panels([module])
        return lambda x: panels(mx.contiguous(x.astype(mx.float32)))

    return replace_products(model, product)
