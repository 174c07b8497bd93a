"""The reader made of ordinary MLX operations. Slabs are read where they lie; pages are gathered."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from stepfuse.config.presets import DeviceKind
from stepfuse.runtime.backends.attention import Inputs, Ints, Rotary, Run, Selection, select
from stepfuse.runtime.backends.portable.attend import attend
from stepfuse.runtime.backends.startup import Device
from stepfuse.runtime.cache.codecs import PLAIN
from stepfuse.runtime.cache.slabs import length_class
from stepfuse.runtime.cache.tensors import CacheSpec

# Rows with up to this many tokens share an attention call, padded to the most among them.
_SHARED_SIZE = 8
# A read spans this many idle slots rather than split in two.
_GAP = 3
# Past this many keys, padding costs a CPU more than another call does.
_LONG = 512
# A block can't be cut into forwards, so its queries are read in pieces, to bound the scores.
_PIECE = 512


class Write(NamedTuple):
    pool: int
    spec: CacheSpec
    tokens: Selection
    blocks: Ints
    offsets: Ints


class Read(NamedTuple):
    pool: int
    spec: CacheSpec
    blocks: Selection
    """A range of slots, or a page table `[rows, kv_heads, pages]` into the pool's head planes."""
    queries: Selection
    size: int
    """Queries a row."""
    keys: int
    causal: bool
    """One row whose queries are its last keys, so that no mask needs building."""
    reach: Ints | None


class AttentionMetadata(NamedTuple):
    writes: tuple[Write, ...]
    reads: tuple[Read, ...]
    order: Selection
    """Where each token's output lies among those of all reads."""


class PortableAttentionBackend:
    in_place = False

    def __init__(self, device: Device) -> None:
        self._device = device

    def plan(self, runs: list[Run], inputs: Inputs) -> AttentionMetadata:
        writes, reads = [], []
        order, filled = [0] * sum(run.size for run in runs), 0
        for pool, members in inputs.by_pool(runs).items():
            spec = inputs.pools[pool].spec
            writes.append(_plan_write(pool, spec, members, inputs))
            for rows in self._share_calls(members, inputs.pools[pool].paged):
                read = self._plan_read(spec, pool, rows, inputs)
                reads.append(read)
                for row in rows:
                    if row:
                        order[row.first : row.first + row.size] = range(filled, filled + row.size)
                    filled += read.size
        return AttentionMetadata(tuple(writes), tuple(reads), inputs.selection(order))

    def attention(
        self,
        plan: AttentionMetadata,
        ints: mx.array,
        positions: mx.array,
        pools: list[list[mx.array]],
    ) -> "PortableAttention":
        return PortableAttention(plan, ints, positions, pools, self._device.kind)

    def _share_calls(self, runs: list[Run], paged: bool) -> Iterator[Sequence[Run | None]]:
        """The rows of each attention call. None stands for an idle slot between two rows."""
        yield from ([piece] for run in runs if run.size > _SHARED_SIZE for piece in _pieces(run))
        small = [run for run in runs if run.size <= _SHARED_SIZE]
        if paged:

            def kind(run: Run) -> int:
                return length_class(run.end, min(self._device.short, 512))

            yield from (list(rows) for _, rows in groupby(sorted(small, key=kind), kind))
            return
        rows: list[Run | None] = []
        last, size = 0, 0
        for slot, run in sorted((run.table.blocks[0].index, run) for run in small):
            idle = slot - last - 1
            if rows and not self._may_follow(run, size, idle):
                yield rows
                rows = []
            rows += [*[None] * (idle if rows else 0), run]
            last, size = slot, run.size
        if rows:
            yield rows

    def _may_follow(self, run: Run, size: int, idle: int) -> bool:
        """Whether it joins the call of a row with `size` tokens, across `idle` slots."""
        if self._device.kind == "cpu" and run.end > _LONG:
            return not idle and run.size == size
        return idle <= _GAP

    def _plan_read(
        self, spec: CacheSpec, pool: int, rows: Sequence[Run | None], inputs: Inputs
    ) -> Read:
        runs = [run for run in rows if run]
        table, width = runs[0].table, runs[0].table.pool.width
        size, keys = max(run.size for run in runs), max(run.end for run in runs)
        causal = size > _SHARED_SIZE and keys <= (spec.window or keys)
        causal &= self._device.kind != "cpu" and spec.codec == PLAIN
        in_blocks = any(run.reach for run in runs)
        causal &= not (in_blocks or spec.band)
        if not causal:
            grain = max(self._device.grain, 1 << max(keys.bit_length() - 4, 0))
            keys = -(-keys // grain) * grain
        blocks: Selection
        if inputs.pools[pool].paged:
            page_table = np.zeros((len(runs), -(-keys // width)), np.int32)
            for row, run in zip(page_table, runs, strict=True):
                pages = [block.index for block in run.table.blocks[: len(row)]]
                row[:] = pages + pages[-1:] * (len(row) - len(pages))
            heads = np.arange(spec.kv_heads)[:, None]
            blocks = inputs.ints(page_table[:, None] * spec.kv_heads + heads)
        else:
            blocks = range(table.blocks[0].index, table.blocks[0].index + len(rows))
            keys = min(keys, width)
        # Padding repeats a real query. Its output is never selected.
        padded = [run or runs[0] for run in rows]
        own = [(run, min(at, run.size - 1)) for run in padded for at in range(size)]
        queries = inputs.selection([run.first + at for run, at in own])
        reach = inputs.ints([run.last_seen(at) for run, at in own]) if in_blocks else None
        return Read(pool, spec, blocks, queries, size, keys, causal, reach)


def _pieces(run: Run) -> list[Run]:
    if not run.reach:
        return [run]
    cuts = {at: run.reach[at : at + _PIECE] for at in range(0, run.size, _PIECE)}
    return [Run(run.table, run.first + at, run.start + at, len(r), r) for at, r in cuts.items()]


def _plan_write(pool: int, spec: CacheSpec, runs: list[Run], inputs: Inputs) -> Write:
    width = runs[0].table.pool.width
    tokens: list[int] = []
    blocks, offsets = [], []
    for run in runs:
        tokens += range(run.first, run.first + run.size)
        held = run.table.blocks
        for position in range(run.start, run.end):
            blocks.append([held[position // width % len(held)].index])
            offsets.append([position % width])
    return Write(pool, spec, inputs.selection(tokens), inputs.ints(blocks), inputs.ints(offsets))


class PortableAttention:
    def __init__(
        self,
        plan: AttentionMetadata,
        ints: mx.array,
        positions: mx.array,
        pools: list[list[mx.array]],
        device: DeviceKind,
    ) -> None:
        self._plan, self._ints, self._pools, self._device = plan, ints, pools, device
        heads = mx.arange(plan.writes[0].spec.kv_heads, dtype=mx.int32)
        self._places = [(w.blocks.of(ints), heads, w.offsets.of(ints)) for w in plan.writes]
        self._masks = [self._mask(read, positions) for read in plan.reads]

    def __call__(
        self, layer: int, q: mx.array, k: mx.array, v: mx.array, scale: float, sinks: Any = None
    ) -> mx.array:
        plan, ints = self._plan, self._ints
        for write, place in zip(plan.writes, self._places, strict=True):
            encoded = write.spec.encode(*(select(x, write.tokens, ints) for x in (k, v)))
            for at, part in enumerate(encoded, layer * len(encoded)):
                self._pools[write.pool][at][place] = part
        parts = [
            self._read(read, mask, layer, select(q, read.queries, ints), scale, sinks)
            for read, mask in zip(plan.reads, self._masks, strict=True)
        ]
        return select(mx.concatenate(parts), plan.order, ints)

    def fused(
        self, layer: int, qkv: mx.array, rotary: Rotary, norm: mx.array | None, scale: float
    ) -> mx.array:
        heads, kv_heads, *_ = self._plan.writes[0].spec
        turned = rotary(qkv[:, : heads + kv_heads], norm)
        return self(layer, turned[:, :heads], turned[:, heads:], qkv[:, heads + kv_heads :], scale)

    def _read(
        self, read: Read, mask: Any, layer: int, q: mx.array, scale: float, sinks: Any
    ) -> mx.array:
        spec, size = read.spec, read.size
        count, heads, kv_heads = len(spec.layout), spec.heads, spec.kv_heads
        stored = self._pools[read.pool][layer * count : (layer + 1) * count]
        parts = [self._fetch(read, array) for array in stored]
        rows, group = len(parts[0]), heads // kv_heads
        if self._is_fused(read):
            q = q.reshape(rows, size, heads, -1).swapaxes(1, 2)
            out = mx.fast.scaled_dot_product_attention(
                q, parts[0], parts[1], scale=scale, mask=mask, sinks=sinks
            )
        else:
            q = q * scale
            if size > 1:
                q = q.reshape(rows, size, kv_heads, group, -1).swapaxes(1, 2)
            q = q.reshape(rows, kv_heads, size * group, -1)
            keys, values = parts[: spec.key_parts], parts[spec.key_parts :]
            sinks = None if sinks is None else mx.tile(sinks.reshape(kv_heads, group), (1, size))
            # CUDA takes a minute to build each quantised product.
            out = attend(q, keys, values, spec.codec, mask, sinks, self._device != "cuda")
            out = out.reshape(rows, kv_heads, size, -1) if size > 1 else out
        return (out.swapaxes(1, 2) if size > 1 else out).reshape(rows * size, heads, -1)

    def _is_fused(self, read: Read) -> bool:
        """MLX has a kernel for plain KV on Metal, and on CUDA for more than one query."""
        device = self._device
        return read.spec.codec == PLAIN and (
            device == "metal" or (device == "cuda" and read.size > 1)
        )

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
        copies = spec.heads // spec.kv_heads if read.size > 1 and not self._is_fused(read) else 1

        def column(values: mx.array) -> mx.array:
            values = values.reshape(-1, 1, read.size, 1)
            return mx.repeat(values, copies, axis=2) if copies > 1 else values

        at = column(select(positions, read.queries, self._ints))
        keys = mx.arange(read.keys, dtype=mx.int32)
        age = at - keys
        if spec.window:
            width = self._pools[read.pool][0].shape[2]
            visible = (age + width) % width < mx.minimum(at + 1, spec.window)
        else:
            visible = keys <= column(read.reach.of(self._ints)) if read.reach else age >= 0
        if spec.band:
            visible &= mx.abs(age) <= spec.band
        return mx.where(visible, 0, -mx.inf).astype(spec.dtype)
