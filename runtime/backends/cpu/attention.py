"""The attention backend whose C kernels write and read pages or slabs in place."""

from functools import cache
from typing import NamedTuple, cast

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.attention import KV, HeadWeights, Inputs, Ints, PoolRows, Rotary
from stepfuse.runtime.backends.cpu.calls import Job, Tables, address_of, addresses, call, words
from stepfuse.runtime.backends.cpu.tensors import HostSegments
from stepfuse.runtime.cache.codecs import Affine, Plain, Turbo, turbo_levels, turbo_signs
from stepfuse.runtime.cache.spec import AttentionSpec
from stepfuse.runtime.cache.tensors import PoolTensors

_LARGEST_HEAD = 1024  # the kernels keep a chunk of keys on their stack
_NO_LIMIT = 2**30
_ONLY_WRITES = 2  # as in kernels/attention.c
# The words of a Plan and of a KvRow in kernels/attention.c.
_PLAN_WORDS, _ROW_WORDS = 8, 20


def obstacle(spec: AttentionSpec) -> str | None:
    """Why the kernels can't serve a layer, if they can't."""
    if (size := max(spec.key_dim, spec.value_dim)) > _LARGEST_HEAD:
        return f"the model's head size is {size}, which is over {_LARGEST_HEAD:,}"
    return None


class AttentionMetadata(NamedTuple):
    spec: AttentionSpec
    table: Ints


class CpuAttentionBackend:
    in_place = True
    pads = False
    tensors: type[PoolTensors] = HostSegments

    def plan(
        self, pools: list[PoolRows], reach: np.ndarray | None, inputs: Inputs
    ) -> AttentionMetadata:
        count = sum(len(rows.sizes) for rows in pools)
        entries, blocks, end = [], [], _PLAN_WORDS + count * _ROW_WORDS
        for rows in pools:
            spec, counts = cast(AttentionSpec, rows.tensors.spec), rows.counts
            entry = np.empty((len(counts), _ROW_WORDS), np.int32)
            entry[:, :-6], entry[:, -3] = _codecs(spec), rows.width
            entry.T[-6:-3] = rows.firsts, rows.starts, rows.sizes
            entry.T[-2:] = counts, end + 2 * (counts.cumsum() - counts)
            used = rows.used_blocks()
            blocks.append(cast(HostSegments, rows.tensors).addresses[used].view(np.int32))
            entries.append(entry.ravel())
            end += 2 * len(used)
        band = _NO_LIMIT if spec.band is None else spec.band
        sizes = spec.heads, spec.kv_heads, spec.window or _NO_LIMIT, band, spec.latent
        plan = words(*sizes, float(spec.softcap or 0), count, 0 if reach is None else end)
        parts = [np.frombuffer(plan, np.int32), *entries, *blocks]
        parts += [] if reach is None else [reach]
        # Few sizes of table mean few compiled shapes.
        table = np.zeros(max(2048, 1 << (size := sum(map(len, parts))).bit_length()), np.int32)
        table[:size] = np.concatenate(parts)
        return AttentionMetadata(spec, inputs.ints(table))

    def attention(
        self,
        plan: AttentionMetadata,
        ints: mx.array,
        positions: mx.array,
        pools: list[list[mx.array]],
    ) -> "CpuAttention":
        return CpuAttention(plan.spec, plan.table.of(ints))


@cache
def _codecs(spec: AttentionSpec) -> np.ndarray:
    sides = (spec.codec.keys, spec.key_dim), (spec.codec.values, spec.value_dim)
    return np.frombuffer(b"".join(_codec(*side) for side in sides), np.int32)


def _codec(side: Plain, dim: int) -> bytes:
    if isinstance(side, Turbo):
        tables = map(address_of, (turbo_levels(side.bits), turbo_signs(dim)))
        return words(dim, side.bits, side.group) + addresses(*tables)
    bits, group = (side.bits, side.group) if isinstance(side, Affine) else (32, dim)
    return words(dim, bits, group) + addresses(0, 0)


class CpuAttention:
    def __init__(self, spec: AttentionSpec, plan: mx.array) -> None:
        self._spec, self.plan = spec, plan

    def __call__(
        self, layer: int, q: mx.array, kv: KV | None, scale: float, sinks: mx.array | None = None
    ) -> mx.array:
        x = mx.concatenate([each.flatten(1) for each in (q, *(kv or ()))], axis=1)
        return self._attend(layer, x, kv is not None, None, HeadWeights(None, sinks, False), scale)

    def fused(
        self, layer: int, qkv: mx.array, rotary: Rotary, heads: HeadWeights, scale: float
    ) -> mx.array:
        return self._attend(layer, qkv.flatten(1), True, rotary, heads, scale)

    def store(self, layer: int, qkv: mx.array, rotary: Rotary, heads: HeadWeights) -> mx.array:
        return self._attend(layer, qkv.flatten(1), _ONLY_WRITES, rotary, heads, 1)

    def _attend(
        self,
        layer: int,
        x: mx.array,
        writes: int,
        rotary: Rotary | None,
        heads: HeadWeights,
        scale: float,
    ) -> mx.array:
        spec, tables = self._spec, Tables(self.plan)
        rope, turned, eps = (
            (rotary.tables, rotary.tables.shape[1], rotary.eps) if rotary else (None, 0, 0)
        )
        sinks = None if heads.sinks is None else heads.sinks.astype(mx.float32)
        offsets = map(tables.add, (rope, heads.norm, sinks))
        arguments = words(layer, writes, heads.gated, turned, float(scale), float(eps), *offsets)
        out = call(Job.ATTEND, arguments, x, spec.heads * spec.value_dim, tables)
        return out.reshape(len(x), spec.heads, -1)
