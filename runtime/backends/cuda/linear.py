"""Linear layers for decode steps, whose products are too small to hide cuBLAS's host time.

MLX spends about three times as long launching a cuBLAS product as launching a custom kernel, and
takes a minute to build each of its quantised kernels for more than one token.
"""

from typing import Any, NamedTuple

import mlx.core as mx

from stepfuse.runtime.backends.cuda import kernels
from stepfuse.runtime.backends.portable.activations import Activation
from stepfuse.runtime.backends.portable.linear import quantisation, stacked_weights

# With more tokens, arithmetic matters, and cuBLAS wins even after widening quantised weights.
_FEW = 64


def can_stream(layer: Any, dtype: mx.Dtype) -> bool:
    if dtype == mx.float32 or layer.weight.shape[-2] % 8:
        return False
    if "scales" in layer:
        return bool(layer.mode == "mxfp4" or (layer.mode == "affine" and layer.bits in (4, 8)))
    return bool(layer.weight.shape[-1] % 8 == 0)


class Tiling(NamedTuple):
    columns: int
    """A block's tiles of 8 tokens."""
    rows: int
    """A warp's tiles of 16 outputs."""
    steps: int
    """Its loads of a row at a time."""
    sharers: int
    """The warps that share a row out."""


class Routes(NamedTuple):
    """Pairs of a token and an expert, as the route kernel lists them."""

    tiles: mx.array
    order: mx.array


class Streamed:
    """`x @ weight.T` for layers that are stacked along their outputs, without their biases.

    With an `activation`, they are a gate and an up projection.
    """

    def __init__(self, layers: list[Any], dtype: mx.Dtype, activation: Activation | None) -> None:
        self._tensors, self._form = stacked_weights(layers, dtype), quantisation(layers[0])
        self._dtype, self._activation = dtype, activation
        self.bits: int = self._form.get("bits", 16)

    def __call__(self, x: mx.array) -> mx.array:
        return self._product(x, self._activation)

    def both(self, x: mx.array) -> mx.array:
        """The gate's and the up projection's outputs side by side."""
        return self._product(x, None)

    def biased(self, x: mx.array, bias: mx.array) -> mx.array:
        return self._product(x, None, bias)

    def grouped(
        self, x: mx.array, routes: Routes, tiling: Tiling, bias: mx.array | None
    ) -> mx.array:
        """For experts' layers. Each pair gets a row, and x has one for each pair or each token."""
        return self._launch(x, self._activation, tiling, routes, bias)

    def _product(
        self, x: mx.array, activation: Activation | None, bias: mx.array | None = None
    ) -> mx.array:
        if len(x) <= _FEW and x.dtype == self._dtype:
            return self._launch(x, activation, self._tiling(len(x)), bias=bias)
        weight, *rest = self._tensors
        if rest:
            weight = mx.dequantize(
                weight, rest[0], (*rest, None)[1], dtype=self._dtype, **self._form
            )
        y = x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)
        return kernels.gate(y, activation) if activation else y

    def _launch(
        self,
        x: mx.array,
        activation: Activation | None,
        tiling: Tiling,
        routes: Routes | None = None,
        bias: mx.array | None = None,
    ) -> mx.array:
        weight, *rest = self._tensors
        count, outputs = len(routes.order) if routes else len(x), weight.shape[-2]
        tiles = len(routes.tiles) if routes else -(-count // (8 * tiling.columns))
        return kernels.launch(
            "product",
            [x, weight, *(*rest, x, x)[:2], x if bias is None else bias, *(routes or (x, x))],
            [((count, outputs // 2 if activation else outputs), x.dtype)],
            blocks=(tiles, -(-outputs * tiling.sharers // (128 * tiling.rows))),
            threads=256,
            T=x.dtype,
            Scale=(*rest, x)[0].dtype,
            BITS=self.bits,
            GROUP=self._form.get("group_size", 1),
            MXFP4=self._form.get("mode") == "mxfp4",
            ACTIVATION=kernels.ACTIVATIONS[activation],
            BIASED=bias is not None,
            FAN=count // len(x) if routes else 0,
            **{name.upper(): value for name, value in tiling._asdict().items()},
        )[0]

    def _tiling(self, tokens: int) -> Tiling:
        return Tiling(1, 1, 2, 8) if tokens <= 8 else Tiling(4, 2, 2 if self.bits == 16 else 1, 8)
