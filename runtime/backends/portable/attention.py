"""Attention from ordinary MLX operations. Slabs are read where they lie; pages are gathered."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.attention import (
    KV,
    HeadWeights,
    Inputs,
    Ints,
    PoolRows,
    Rotary,
    Selection,
    select,
)
from stepfuse.runtime.backends.devices import Device
from stepfuse.runtime.backends.portable.attend import Softmax, attend
from stepfuse.runtime.cache.codecs import PLAIN
from stepfuse.runtime.cache.slabs import length_class
from stepfuse.runtime.cache.spec import AttentionSpec
from stepfuse.runtime.cache.tensors import PoolTensors

# Rows with up to this many tokens share an attention call, padded to the most among them.
_SHARED_SIZE = 8
# A read spans this many idle slots rather than split in two.
_GAP = 3
# A block can't be cut into forwards, so its queries are read in pieces, to bound the scores.
_PIECE = 512


class Write(NamedTuple):
    pool: int
    spec: AttentionSpec
    tokens: Selection
    blocks: Ints
    offsets: Ints


class Read(NamedTuple):
    pool: int
    spec: AttentionSpec
    blocks: Selection
    """A range of slots, or a page table `[rows, kv_heads, pages]` into the pool's head planes."""
    queries: Selection
    size: int
    """Queries a row."""
    keys: int
    fused: bool
    """MLX has one kernel for it."""
    causal: bool
    """One row whose queries are its last keys, so that no mask needs building."""
    reach: Ints | None


class AttentionMetadata(NamedTuple):
    writes: tuple[Write, ...]
    reads: tuple[Read, ...]
    order: Selection
    """Where each token's output lies among those of all reads."""


class _Run(NamedTuple):
    """Consecutive tokens of one row."""

    first_block: int
    row: int
    first: int
    """The index of its first token in the forward."""
    size: int
    keys: int
    """How many it reads."""


class PortableAttentionBackend:
    in_place = pads = False

    def __init__(
        self, device: Device, softmax: Softmax, tensors: type[PoolTensors] = PoolTensors
    ) -> None:
        self.device, self.softmax, self.tensors = device, softmax, tensors

    def plan(
        self, pools: list[PoolRows], reach: np.ndarray | None, inputs: Inputs
    ) -> AttentionMetadata:
        writes, reads = [], []
        order, filled = np.zeros(sum(int(rows.sizes.sum()) for rows in pools), int), 0
        for rows in pools:
            pool, (tokens, blocks, offsets) = inputs.pool(rows), rows.places()
            places = inputs.ints(blocks[:, None]), inputs.ints(offsets[:, None])
            writes.append(Write(pool, _spec_of(rows), inputs.selection(tokens), *places))
            for call in self._share_calls(_runs(rows, reach), rows.tensors.paged):
                _, members, firsts, sizes, keys = np.array(call).T
                # Padding repeats a real query. Its output is never selected.
                size = int(sizes.max())
                real = np.arange(size) < sizes[:, None]
                queries = firsts[:, None] + np.minimum(
                    np.arange(size), (sizes[:, None] - 1).clip(0)
                )
                order[queries[real]] = filled + np.flatnonzero(real)
                filled += queries.size
                seen = int(keys.max())
                reads.append(self._plan_read(pool, rows, members, queries, seen, reach, inputs))
        return AttentionMetadata(tuple(writes), tuple(reads), inputs.selection(order))

    def attention(
        self,
        plan: AttentionMetadata,
        ints: mx.array,
        positions: mx.array,
        pools: list[list[mx.array]],
    ) -> "PortableAttention":
        return PortableAttention(plan, ints, positions, pools, self)

    def _share_calls(self, runs: list[_Run], paged: bool) -> Iterator[list[_Run]]:
        """Yields the runs of each attention call. An empty run stands for an idle slot."""
        yield from ([run] for run in runs if run.size > _SHARED_SIZE)
        small = [run for run in runs if run.size <= _SHARED_SIZE]
        if paged:
            short = min(self.device.short, 512)
            classes: dict[int, list[_Run]] = {}
            for run in small:
                classes.setdefault(length_class(run.keys, short), []).append(run)
            yield from (classes[kind] for kind in sorted(classes))
            return
        call: list[_Run] = []
        for run in sorted(small):
            idle = run.first_block - call[-1].first_block - 1 if call else 0
            if call and not self._may_follow(run, call[-1].size, idle):
                yield call
                call = []
            elif idle:
                call += [call[0]._replace(size=0)] * idle
            call.append(run)
        if call:
            yield call

    def _may_follow(self, run: _Run, size: int, idle: int) -> bool:
        """Whether it joins the call of a row with `size` tokens, across `idle` slots."""
        if run.keys > self.device.longest_padded:
            return not idle and run.size == size
        return 0 <= idle <= _GAP

    def _plan_read(
        self,
        pool: int,
        rows: PoolRows,
        members: np.ndarray,
        queries: np.ndarray,
        keys: int,
        reach: np.ndarray | None,
        inputs: Inputs,
    ) -> Read:
        spec, size = _spec_of(rows), queries.shape[1]
        fused = size >= self.device.fused_queries and spec.codec == PLAIN
        fused &= not (spec.softcap or spec.latent)
        causal = fused and size > _SHARED_SIZE and keys <= (spec.window or keys)
        causal &= reach is None and not spec.band
        if not causal:
            grain = max(self.device.grain, 1 << max(keys.bit_length() - 4, 0))
            keys = -(-keys // grain) * grain
        blocks: Selection
        if rows.tensors.paged:
            # A shorter row repeats its last page.
            pages = np.minimum(np.arange(-(-keys // rows.width)), rows.counts[members, None] - 1)
            table = rows.tables[members[:, None], pages]
            blocks = inputs.ints(table[:, None] * spec.kv_heads + np.arange(spec.kv_heads)[:, None])
        else:
            slot = int(rows.tables[members[0], 0])
            blocks, keys = range(slot, slot + len(members)), min(keys, rows.width)
        own = inputs.selection(queries.ravel())
        last_seen = None if reach is None else inputs.ints(reach[queries.ravel()])
        return Read(pool, spec, blocks, own, size, keys, fused, causal, last_seen)


def _spec_of(rows: PoolRows) -> AttentionSpec:
    return cast(AttentionSpec, rows.tensors.spec)


def _runs(rows: PoolRows, reach: np.ndarray | None) -> list[_Run]:
    columns = rows.tables[:, 0], np.arange(len(rows.sizes)), rows.firsts, rows.sizes
    runs = list(map(_Run._make, np.array([*columns, rows.starts + rows.sizes]).T.tolist()))
    if reach is None:
        return runs
    pieces = []
    for run in runs:
        for first in range(run.first, run.first + run.size, _PIECE):
            size = min(_PIECE, run.first + run.size - first)
            keys = int(reach[first + size - 1]) + 1
            pieces.append(run._replace(first=first, size=size, keys=keys))
    return pieces


class PortableAttention:
    def __init__(
        self,
        plan: AttentionMetadata,
        ints: mx.array,
        positions: mx.array,
        pools: list[list[mx.array]],
        backend: PortableAttentionBackend,
    ) -> None:
        self._plan, self._ints, self._pools, self._backend = plan, ints, pools, backend
        heads = mx.arange(plan.writes[0].spec.kv_heads, dtype=mx.int32)
        self._places = [(w.blocks.of(ints), heads, w.offsets.of(ints)) for w in plan.writes]
        self._masks = [self._mask(read, positions) for read in plan.reads]

    def __call__(
        self, layer: int, q: mx.array, kv: KV | None, scale: float, sinks: mx.array | None = None
    ) -> mx.array:
        plan, ints = self._plan, self._ints
        if kv:
            self._write(layer, kv)
        parts = [
            self._read(read, mask, layer, select(q, read.queries, ints), scale, sinks)
            for read, mask in zip(plan.reads, self._masks, strict=True)
        ]
        return select(mx.concatenate(parts), plan.order, ints)

    def fused(
        self, layer: int, qkv: mx.array, rotary: Rotary, heads: HeadWeights, scale: float
    ) -> mx.array:
        q, kv = self._split(qkv, rotary, heads)
        out = self(layer, q, kv, scale, heads.sinks)
        return out * mx.sigmoid(qkv[:, 1 : 2 * q.shape[1] : 2]) if heads.gated else out

    def store(self, layer: int, qkv: mx.array, rotary: Rotary, heads: HeadWeights) -> mx.array:
        self._write(layer, self._split(qkv, rotary, heads)[1])
        return qkv

    def _split(self, qkv: mx.array, rotary: Rotary, heads: HeadWeights) -> tuple[mx.array, KV]:
        count, kv_heads, *_ = self._plan.writes[0].spec
        turning, values = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
        if heads.gated:
            turning = mx.concatenate([qkv[:, : 2 * count : 2], turning[:, 2 * count :]], axis=1)
        turned = rotary(turning, heads.norm)
        return turned[:, :count], (turned[:, count:], values)

    def _write(self, layer: int, kv: KV) -> None:
        for write, place in zip(self._plan.writes, self._places, strict=True):
            encoded = write.spec.encode(*(select(x, write.tokens, self._ints) for x in kv))
            for at, part in enumerate(encoded, layer * len(encoded)):
                self._pools[write.pool][at][place] = part

    def _read(
        self, read: Read, mask: Any, layer: int, q: mx.array, scale: float, sinks: Any
    ) -> mx.array:
        spec, size = read.spec, read.size
        count, heads, kv_heads = len(spec.layout), spec.heads, spec.kv_heads
        stored = self._pools[read.pool][layer * count : (layer + 1) * count]
        parts = [self._fetch(read, array) for array in stored]
        rows, group = len(parts[0]), heads // kv_heads
        if read.fused:
            q = q.reshape(rows, size, heads, -1).swapaxes(1, 2)
            out = mx.fast.scaled_dot_product_attention(
                q, parts[0], parts[1], scale=scale, mask=mask, sinks=sinks
            )
        else:
            q = q * scale
            if size > 1:
                q = q.reshape(rows, size, kv_heads, group, -1).swapaxes(1, 2)
            q = q.reshape(rows, kv_heads, size * group, -1)
            keys, values = parts[: spec.key_parts], parts[spec.key_parts :] or parts
            sinks = None if sinks is None else mx.tile(sinks.reshape(kv_heads, group), (1, size))
            direct, softmax = self._backend.device.quantised_attention, self._backend.softmax
            out = attend(q, keys, values, spec, mask, sinks, direct, softmax)
            out = out[..., : spec.value_dim]
            out = out.reshape(rows, kv_heads, size, -1) if size > 1 else out
        return (out.swapaxes(1, 2) if size > 1 else out).reshape(rows * size, heads, -1)

    def _fetch(self, read: Read, pool: mx.array) -> mx.array:
        """`[rows, kv_heads, keys, dim]`."""
        if isinstance(read.blocks, range):
            return pool[read.blocks.start : read.blocks.stop, :, : read.keys]
        planes = pool.reshape(-1, *pool.shape[2:])[:, : read.keys]
        pages = planes[read.blocks.of(self._ints)]
        return pages.reshape(*pages.shape[:2], -1, pool.shape[3])[:, :, : read.keys]

    def _mask(self, read: Read, positions: mx.array) -> mx.array | str:
        if read.causal:
            return "causal"
        spec = read.spec
        copies = spec.heads // spec.kv_heads if read.size > 1 and not read.fused else 1

        def column(values: mx.array) -> mx.array:
            values = values.reshape(-1, 1, read.size, 1)
            return mx.repeat(values, copies, axis=2) if copies > 1 else values

        at = column(select(positions, read.queries, self._ints))
        keys = mx.arange(read.keys, dtype=mx.int32)
        age = at - keys
        if spec.window:
            width = self._pools[read.pool][0].shape[2]
            last = column(read.reach.of(self._ints)) if read.reach else at
            visible = (last - keys + width) % width < mx.minimum(last + 1, last - at + spec.window)
        else:
            visible = keys <= column(read.reach.of(self._ints)) if read.reach else age >= 0
        if spec.band:
            visible &= mx.abs(age) <= spec.band
        return mx.where(visible, 0, -mx.inf).astype(spec.dtype)
