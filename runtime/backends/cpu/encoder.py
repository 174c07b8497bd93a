"""A bidirectional encoder's operations, through kernels/encoder.c."""

import mlx.core as mx

from stepfuse.runtime.backends.cpu import rows
from stepfuse.runtime.backends.cpu.calls import Job, Tables, addresses, call, words
from stepfuse.runtime.backends.cpu.panels import Panels
from stepfuse.runtime.backends.portable.encoder import EncoderOps, Norm, Queries
from stepfuse.runtime.backends.portable.linear import Biased, Projection

# As kernels/rows.c numbers them.
_ACTIVATIONS = {"silu": 1, "gelu_new": 2, "gelu_pytorch_tanh": 2, "gelu": 4}


class CpuEncoderOps(EncoderOps):
    """It takes float32 alone."""

    def linear(self, projection: Projection, x: mx.array) -> mx.array:
        fused = _fused(projection, x, 0)
        return projection(x) if fused is None else fused

    def activated(self, up: Projection, x: mx.array, activation: str, gated: bool) -> mx.array:
        kind = _ACTIVATIONS.get(activation)
        if kind and gated and rows.fits(both := self.linear(up, x), 32):
            return call(Job.ACTIVATE, words(kind), both, both.shape[1] // 2)
        fused = _fused(up, x, kind) if kind and not gated else None
        return super().activated(up, x, activation, gated) if fused is None else fused

    def add_norm(self, x: mx.array, delta: mx.array, norm: Norm) -> tuple[mx.array, mx.array]:
        tables = Tables(norm.weight, norm.bias)
        return rows.call_on_pair(Job.ADD_LAYER_NORM, words(float(norm.eps)), x, delta, tables)

    def attention(self, queries: Queries, heads: int) -> Projection:
        start, end = int(queries.rows[0, 0]), int(queries.rows[-1, 1])
        own = queries.rows - start
        table, wanted = mx.array(own, mx.int32), slice(int(own[0, 2]), int(own[-1, 3]))
        arguments = words(len(own), heads, queries.band)

        def attend(qkv: mx.array) -> mx.array:
            width = qkv.shape[1] // 3
            return call(Job.ATTEND_WHOLE, arguments, qkv[start:end], width, Tables(table))[wanted]

        return attend


def _fused(projection: Projection, x: mx.array, activation: int) -> mx.array | None:
    """Returns the product with its bias and activation from one job, if it is of panels."""
    product, bias = projection, None
    if isinstance(projection, Biased):
        product, bias = projection.product, projection.bias
    if not isinstance(product, Panels):
        return None
    tables = Tables()
    arguments = addresses(product.address) + words(tables.add(bias), activation)
    return call(Job.LINEAR, arguments, x, product.outputs, tables)
