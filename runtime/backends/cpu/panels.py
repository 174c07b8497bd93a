"""Linear layers whose weights are packed once, in the layout of kernels/panels.c."""

import ctypes
from typing import Any

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.cpu import blas, rows
from stepfuse.runtime.backends.cpu.calls import (
    Job,
    Tables,
    address_of,
    addresses,
    call,
    multiply,
    operand,
    words,
)
from stepfuse.runtime.backends.cpu.tensors import lazy_zeros
from stepfuse.runtime.backends.portable.activations import Activation
from stepfuse.runtime.backends.portable.linear import Biased, Projection, input_size

# As kernels/panels.c numbers them. Codes of 3, 5 or 6 bits are widened.
_TYPES = {mx.float32: 0, mx.bfloat16: 1, mx.float16: 2}
_CODES = {8: 3, 6: 3, 5: 3, 4: 4, 3: 4, 2: 5}
_MXFP4 = 6
_LINE = 64


class Rounding:
    """Whether products with quantised weights round their inputs to int8. Kernels read `flag`."""

    def __init__(self) -> None:
        self.flag = np.zeros(1, np.int32)


class Panels:
    """`x @ weight.T` in float32, for layers stacked along their outputs, without their biases.

    Weights stay as small as they are stored, and are widened as they are read. With an
    `activation`, the layers are a gate and an up projection.
    """

    def __init__(
        self,
        layers: list[Any],
        rounding: Rounding,
        activation: Activation | None = None,
        memory: mx.array | None = None,
    ) -> None:
        """`memory` is from `panel_memory`, if these panels aren't to have their own."""
        assert blas.library is not None
        counts = [layer.weight.shape[-2] for layer in layers]
        self.outputs, self._rounds = sum(counts) // (2 if activation else 1), rounding.flag
        header = _header(layers[0], self.outputs, activation, self._rounds)
        memory = panel_memory(_packed_bytes(header)) if memory is None else memory
        offset = -address_of(memory) % _LINE
        self.address = address_of(memory) + offset
        ctypes.memmove(self.address, header, len(header))
        for at, layer in enumerate(layers):
            sources = [_bytes_of(each) for each in _tensors(layer)]
            places = (0, at) if activation else (sum(counts[:at]), 0)
            bits = layer.bits if "scales" in layer else 8 * layer.weight.itemsize
            pointers = addresses(self.address, *map(address_of, sources)).ljust(32, b"\0")
            blas.library.stepfuse_pack(pointers + words(counts[at], *places, bits))
        self._operand, self._both = (
            operand(memory, (input_size(layers[0]), width), offset // 4)
            for width in (self.outputs, sum(counts))
        )
        mx.eval(self._operand, self._both)

    def __call__(self, x: mx.array) -> mx.array:
        return multiply(x, self._operand)

    def both(self, x: mx.array) -> mx.array:
        """The gate's and the up projection's outputs side by side."""
        return multiply(x, self._both)

    def biased(self, x: mx.array, bias: mx.array) -> mx.array:
        return self(x) + bias

    def look_up(self, indices: mx.array) -> mx.array:
        """The weights of these outputs, as an embedding gives them."""
        tables, width = Tables(indices.astype(mx.int32)), len(self._operand)
        found = call(
            Job.LOOK_UP, addresses(self.address), mx.zeros((indices.size, 2)), width, tables
        )
        return found.reshape(*indices.shape, width)


def panels_of(projection: Projection) -> tuple[Panels | None, mx.array | None]:
    """Returns its weights if they are packed, and its bias if it has one."""
    product, bias = projection, None
    if isinstance(projection, Biased):
        product, bias = projection.product, projection.bias
    return product if isinstance(product, Panels) else None, bias


def can_pack(layer: Any, dtype: mx.Dtype) -> bool:
    if not rows.has_kernels(dtype) or min(layer.weight.shape[-2:]) < 4:
        return False
    if "scales" in layer:
        return bool(layer.mode in ("mxfp4", "affine") and layer.bits in _CODES)
    return layer.weight.dtype in _TYPES and layer.weight.shape[-1] * layer.weight.itemsize % 4 == 0


def panel_memory(size: int) -> mx.array:
    """It has two dimensions, because an MLX dimension is 32 bits, and a spare row to align in."""
    return lazy_zeros((-(-size // 256) + 1, 64), mx.float32)


def panel_bytes(layer: Any) -> int:
    """For a layer that `can_pack`."""
    return _packed_bytes(_header(layer, layer.weight.shape[-2], None, None))


def _packed_bytes(header: bytes) -> int:
    assert blas.library is not None
    blas.library.stepfuse_packed_bytes.restype = ctypes.c_long
    return int(blas.library.stepfuse_packed_bytes(header))


def _header(layer: Any, outputs: int, activation: Activation | None, rounds: Any) -> bytes:
    weight, *scales = _tensors(layer)
    inputs, experts = input_size(layer), len(weight) if weight.ndim == 3 else 1
    if scales:
        form = _MXFP4 if layer.mode == "mxfp4" else _CODES[layer.bits]
        groups = layer.group_size, _TYPES[scales[0].dtype]
    else:
        form, groups = _TYPES[weight.dtype], (inputs, 0)
    sizes = words(Job.PRODUCT, form, outputs, inputs, experts, *groups, rows.GATES[activation])
    return blas.SIGNATURE + sizes + addresses(address_of(rounds), 0)


def _tensors(layer: Any) -> list[mx.array]:
    if "scales" not in layer:
        return [layer.weight]
    if layer.mode == "affine":
        return [layer.weight, layer.scales, layer.biases.astype(layer.scales.dtype)]
    # The kernels read a code as 12 more than twice its value. bfloat16 holds both of these exactly.
    scales = (layer.scales.astype(mx.uint16) << 7).view(mx.bfloat16) / 2
    return [layer.weight, scales, scales * -12]


def _bytes_of(tensor: Any) -> np.ndarray:
    """NumPy has no bfloat16."""
    tensor = tensor if memoryview(tensor).c_contiguous else mx.contiguous(tensor)
    return np.frombuffer(tensor, np.uint8)
