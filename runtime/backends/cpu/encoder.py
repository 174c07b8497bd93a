"""A bidirectional encoder's operations, through kernels/encoder.c."""

import struct

import mlx.core as mx

from stepfuse.runtime.backends.cpu.calls import Job, Tables, addresses, call, words
from stepfuse.runtime.backends.cpu.panels import Panels, panels_of
from stepfuse.runtime.backends.portable.encoder import AfterAttention, EncoderOps, Norm, Queries
from stepfuse.runtime.backends.portable.linear import Projection

# As kernels/rows.c numbers them.
_ACTIVATIONS = {"silu": 1, "gelu_new": 2, "gelu_pytorch_tanh": 2, "gelu": 4}


class CpuEncoderOps(EncoderOps):
    """It takes float32 alone."""

    def linear(self, projection: Projection, x: mx.array) -> mx.array:
        (panels, bias), tables = panels_of(projection), Tables()
        if not panels:
            return projection(x)
        return call(Job.LINEAR, _linear(panels, bias, tables), x, panels.outputs, tables)

    def after_attention(self, parts: AfterAttention, h: mx.array, mixed: mx.array) -> mx.array:
        tables, arguments = Tables(parts.norm.weight, parts.norm.bias), b""
        kind = _ACTIVATIONS.get(parts.activation)
        for panels, bias in map(panels_of, (parts.output, parts.up, parts.down)):
            if not (panels and kind) or panels.outputs % 32:
                return super().after_attention(parts, h, mixed)
            arguments += _linear(panels, bias, tables)
        arguments += struct.pack("=fhh", parts.norm.eps, kind, parts.norms_residual)
        return call(Job.AFTER_ATTENTION, arguments, mixed, h.shape[1], tables, addend=h)

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        tables = Tables(norm.weight, norm.bias)
        return call(Job.LAYER_NORM, words(float(norm.eps)), x, x.shape[1], tables)

    def attention(self, queries: Queries, heads: int) -> Projection:
        start, end = int(queries.rows[0, 0]), int(queries.rows[-1, 1])
        own = queries.rows - start
        table, wanted = mx.array(own, mx.int32), slice(int(own[0, 2]), int(own[-1, 3]))
        arguments = words(len(own), heads, queries.band)

        def attend(qkv: mx.array) -> mx.array:
            width = qkv.shape[1] // 3
            return call(Job.ATTEND_WHOLE, arguments, qkv[start:end], width, Tables(table))[wanted]

        return attend


def _linear(panels: Panels, bias: mx.array | None, tables: Tables) -> bytes:
    return addresses(panels.address) + words(tables.add(bias))
