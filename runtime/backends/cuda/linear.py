"""Linear layers for decode steps, whose products are too small to hide cuBLAS's host time.

MLX spends about three times as long launching a cuBLAS product as launching a custom kernel, and
takes a minute to build each of its quantised kernels for more than one token.
"""

from typing import Any

import mlx.core as mx

from stepfuse.runtime.backends.cuda import kernels

# With more tokens, arithmetic matters, and cuBLAS wins even after widening quantised weights.
_FEW = 64


def can_stream(layer: Any, dtype: mx.Dtype) -> bool:
    if dtype == mx.float32 or layer.weight.shape[0] % 8:
        return False
    if "scales" in layer:
        return layer.mode == "affine" and layer.bits in (4, 8)
    return bool(layer.weight.shape[1] % 8 == 0)


class Streamed:
    """`x @ weight.T`, or with `gated`, `silu(gate) * up` for a weight that has one after the other.

    `tensors` has the weight, and its scales and biases if it is quantised.
    """

    def __init__(self, tensors: list[mx.array], bits: int, group: int, gated: bool) -> None:
        self._tensors, self._bits, self._group, self._gated = tensors, bits, group, gated

    def __call__(self, x: mx.array) -> mx.array:
        if len(x) <= _FEW:
            return self._few(x)
        weight, *rest = self._tensors
        if rest:
            weight = mx.dequantize(weight, rest[0], rest[1], self._group, self._bits)
        return kernels.gate(x @ weight.T) if self._gated else x @ weight.T

    def both(self, x: mx.array) -> mx.array:
        """The gate's and the up projection's outputs side by side."""
        return Streamed(self._tensors, self._bits, self._group, gated=False)(x)

    def _few(self, x: mx.array) -> mx.array:
        weight, *rest = self._tensors
        columns, rows, steps = self._tiling(len(x))
        out: mx.array = kernels.kernel("product")(
            inputs=[x, weight, *(rest or [x, x])],
            template=[
                *{"T": x.dtype, "BITS": self._bits, "GROUP": self._group}.items(),
                *{"GATED": self._gated, "COLUMNS": columns, "ROWS": rows, "STEPS": steps}.items(),
            ],
            grid=(-(-len(x) // (8 * columns)) * 256, -(-len(weight) // (16 * rows)), 1),
            threadgroup=(256, 1, 1),
            output_shapes=[(len(x), len(weight) // (1 + self._gated))],
            output_dtypes=[x.dtype],
        )[0]
        return out

    def _tiling(self, tokens: int) -> tuple[int, int, int]:
        """A warp's tiles of 8 tokens and of 16 outputs, and its loads of a row at a time."""
        columns = 1 if tokens <= 8 else 4
        return (columns, 2, 2) if self._bits == 16 else (columns, min(columns, 2), 1)
