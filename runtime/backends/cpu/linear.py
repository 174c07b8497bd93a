"""Linear layers whose weights are packed once for the panel kernel in sgemm.c."""

import ctypes
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from stepfuse.runtime.backends.cpu import blas


class Panels:
    """`x @ weight.T` in float32, for layers stacked along their outputs, without their biases.

    bfloat16 and quantised weights stay as small as they are, and are widened as they are read.
    With `gated`, the layers are a gate and an up projection, and the result is `silu(gate) * up`.
    """

    def __init__(self, layers: list[Any], gated: bool = False) -> None:
        assert blas.library is not None
        weight = mx.concatenate([layer.weight for layer in layers])
        (n, k), group, extras = weight.shape, 0, []
        if "scales" in layers[0]:
            bits, group = layers[0].bits, layers[0].group_size
            k = k * 32 // bits
            for name in ("scales", "biases"):
                extras.append(mx.concatenate([layer[name] for layer in layers]).astype(mx.float32))
        elif weight.dtype == mx.bfloat16:
            bits, weight = 16, weight.view(mx.uint16)
        else:
            bits, weight = 32, weight.astype(mx.float32)
        n //= 1 + gated
        shape = (n, k, bits, group, gated)
        # Two dimensions, because an MLX dimension is 32 bits. The extra row is room to align in.
        storage = mx.zeros((blas.library.stepfuse_packed_bytes(*shape) // 256 + 2, 64), mx.float32)
        sources = [np.ascontiguousarray(source) for source in (weight, *extras)]
        pointers = (ctypes.c_void_p * 3)(*(source.ctypes.data for source in sources))
        address = np.asarray(storage).ctypes.data
        skip = -address % 64
        blas.library.stepfuse_pack(*shape, pointers, address + skip)
        # MLX only hands this view's address to cblas_sgemm, which recognises the packed header.
        # Its elements mean nothing, and no other operation may read them.
        self._operand = mx.as_strided(storage, (k, n), (1, k), skip // 4)
        self._both = mx.as_strided(storage, (k, n * (1 + gated)), (1, k), skip // 4)
        mx.eval(self._operand, self._both)

    def __call__(self, x: mx.array) -> mx.array:
        """`x` must not be a transposed view: see `_rows`."""
        return x @ self._operand

    def both(self, x: mx.array) -> mx.array:
        """The gate's and the up projection's outputs side by side."""
        return x @ self._both


def can_pack(layer: Any, dtype: mx.Dtype) -> bool:
    if blas.library is None or dtype != mx.float32 or min(layer.weight.shape) < 4:
        return False
    return "scales" not in layer or (layer.mode == "affine" and layer.bits in (2, 4, 8))


def _rows(x: mx.array) -> mx.array:
    """MLX passes a transposed input to BLAS as it lies, and the panel kernel reads rows."""
    return mx.contiguous(x.astype(mx.float32))


def _linear(self: Any, x: mx.array) -> mx.array:
    y: mx.array = self.panels(_rows(x))
    return y + self.bias if "bias" in self else y


_PACKED = {
    stock: type(stock.__name__, (stock,), {method: _linear})
    for method, classes in {
        "__call__": (nn.Linear, nn.QuantizedLinear),
        "as_linear": (nn.Embedding, nn.QuantizedEmbedding),
    }.items()
    for stock in classes
}


def panel_bytes(module: Any, dtype: mx.Dtype) -> int:
    """About the size of a module's panels, or 0 if it gets none."""
    if type(module) not in _PACKED or not can_pack(module, dtype):
        return 0
    if "scales" in module:
        return int(module.weight.nbytes + 4 * (module.scales.size + module.biases.size))
    return int(module.weight.size * (2 if module.weight.dtype == mx.bfloat16 else 4))


def pack_layers(model: Any, dtype: mx.Dtype) -> list[Any]:
    """Send a stock model's products through panels. Returns the layers whose weights go unused."""
    tied = not any(name.endswith("lm_head") for name, _ in model.named_modules())
    unused = []
    for module in model.modules():
        linear = not hasattr(module, "as_linear")
        if type(module) in _PACKED and (linear or tied) and can_pack(module, dtype):
            module.panels, module.__class__ = Panels([module]), _PACKED[type(module)]
            unused += [module] * linear
    return unused
