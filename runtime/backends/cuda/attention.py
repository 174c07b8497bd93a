"""The attention backend whose kernels write and read pages in place, whatever the rows' lengths."""

from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.attention import Inputs, Ints, PoolRows, Rotary, spread
from stepfuse.runtime.backends.cuda.kernels import kernel
from stepfuse.runtime.backends.cuda.segments import SegmentedTensors
from stepfuse.runtime.cache.codecs import Affine
from stepfuse.runtime.cache.spec import CacheSpec
from stepfuse.runtime.cache.tensors import PoolTensors

TILE = 16
"""Queries and keys that a warp takes at a time. Blocks must hold a multiple of it."""

# Enough warps to fill an H100 a few times over. Fewer tiles than this are split along their keys.
_WARPS = 4096
_MOST_SPLITS = 32


def obstacle(layers: list[CacheSpec], has_sinks: bool) -> str | None:
    """Why the kernels can't serve a model, if they can't."""
    if int(mx.device_info().get("compute_capability_major", 0)) < 8:
        return "it needs a GPU of compute capability 8.0 or later"
    if has_sinks:
        return "the model has attention sinks"
    for spec in layers:
        if spec.key_dim != spec.value_dim or spec.key_dim not in (64, 128, 256):
            return f"the model's head size is {spec.key_dim}, and not 64, 128 or 256"
        if isinstance(side := spec.codec.values, Affine) and side.bits not in (4, 8):
            return f"it reads 4 and 8 bits, and kv_config.json asks for {side.bits}"
    return None


class AttentionMetadata(NamedTuple):
    """For the rows in one pool. The forward's other tokens have no place and no tile in it."""

    spec: CacheSpec
    pool: int
    splits: int
    setup: Ints
    places: Ints
    """Each token's offset in its block, and the two halves of that block's address."""
    tiles: Ints
    """Each tile's first query and its count, and the start and length of its page table."""
    page_tables: Ints
    """The two halves of each page's address."""


class DirectAttentionBackend:
    in_place = True
    tensors: type[PoolTensors] = SegmentedTensors

    def plan(
        self, pools: list[PoolRows], reach: np.ndarray | None, inputs: Inputs
    ) -> tuple[AttentionMetadata, ...]:
        assert reach is None, "the kernels are causal"
        size = inputs.padded_size or sum(int(rows.sizes.sum()) for rows in pools)
        return tuple(self._plan(rows, size, inputs) for rows in pools)

    def attention(
        self,
        plans: tuple[AttentionMetadata, ...],
        ints: mx.array,
        positions: mx.array,
        pools: list[list[mx.array]],
    ) -> "DirectAttention":
        return DirectAttention([_Pages(plan, ints, positions, pools[plan.pool]) for plan in plans])

    def _plan(self, rows: PoolRows, size: int, inputs: Inputs) -> AttentionMetadata:
        spec, width, counts = rows.tensors.spec, rows.width, rows.counts
        group = spec.heads // spec.kv_heads
        tokens, blocks, offsets = rows.places()
        addresses = cast(SegmentedTensors, rows.tensors).addresses.view(np.int32).reshape(-1, 2)
        places = np.full((size, 3), -1, np.int32)
        places[tokens, 0], places[tokens, 1:] = offsets, addresses[blocks]
        row, nth = spread(-(-rows.sizes * group // TILE))
        tiles = np.zeros((size * -(-group // TILE) if inputs.padded_size else len(row), 4), int)
        tiles[: len(row)].T[:] = (
            rows.firsts[row] * group + nth * TILE,
            np.minimum(rows.sizes[row] * group - nth * TILE, TILE),
            (counts.cumsum() - counts)[row],
            counts[row],
        )
        tables = rows.tables[np.arange(rows.tables.shape[1]) < counts[:, None]]
        padded = np.zeros((max(8192, 1 << len(tables).bit_length()), 2), np.int32)
        padded[: len(tables)] = addresses[tables]
        fewest = 4 if inputs.padded_size else 1  # most of its tiles may be empty
        splits = min(max(_WARPS // (len(tiles) * spec.kv_heads), fewest), _MOST_SPLITS)
        parts = (inputs.ints(values) for values in ([width, splits], places, tiles, padded))
        return AttentionMetadata(spec, inputs.pool(rows), splits, *parts)


class DirectAttention:
    def __init__(self, pools: list["_Pages"]) -> None:
        self._pools = pools

    def __call__(
        self, layer: int, q: mx.array, k: mx.array, v: mx.array, scale: float, sinks: Any = None
    ) -> mx.array:
        return self.fused(layer, mx.concatenate([q, k, v], axis=1), None, None, scale)

    def fused(
        self, layer: int, qkv: mx.array, rotary: Rotary | None, norm: mx.array | None, scale: float
    ) -> mx.array:
        out = self._pools[0].attend(layer, qkv, rotary, norm, scale)
        for pool in self._pools[1:]:
            out = mx.where(
                pool.places[:, :1, None] < 0, out, pool.attend(layer, qkv, rotary, norm, scale)
            )
        return out


class _Pages:
    def __init__(
        self, plan: AttentionMetadata, ints: mx.array, positions: mx.array, layers: list[mx.array]
    ) -> None:
        self._layers, self._splits = layers, plan.splits
        self._spec = spec = plan.spec
        self._setup, self.places = plan.setup.of(ints), plan.places.of(ints)
        self._layout = [plan.tiles.of(ints), plan.page_tables.of(ints), positions, self._setup]
        self._sizes: list[tuple[str, Any]] = [
            ("T", spec.dtype),
            ("H", spec.heads),
            ("KV", spec.kv_heads),
            ("D", spec.key_dim),
        ]
        side = spec.codec.keys
        bits, group = (side.bits, side.group) if isinstance(side, Affine) else (0, 32)
        self._codec = [("BITS", bits), ("GROUP", group)]

    def attend(
        self, layer: int, qkv: mx.array, rotary: Rotary | None, norm: mx.array | None, scale: float
    ) -> mx.array:
        spec, splits = self._spec, self._splits
        shape = (len(qkv), spec.heads, spec.key_dim)
        tables = rotary.tables if rotary else qkv
        (q,) = kernel("store", EPS=rotary.eps if rotary else 0.0)(
            inputs=[
                qkv,
                tables,
                qkv if norm is None else norm,
                self._layers[layer],
                self.places,
                self._setup,
            ],
            template=[
                *self._sizes,
                *self._codec,
                ("ROTATE", rotary is not None),
                ("NORM", norm is not None),
            ],
            grid=(-(-qkv.shape[1] // 4) * 128, len(qkv), 1),
            threadgroup=(128, 1, 1),
            output_shapes=[shape],
            output_dtypes=[spec.dtype],
        )
        part_type = spec.dtype if splits == 1 else mx.float32
        out, weight = kernel("attend", SCALE=scale)(
            inputs=[q, self._layers[layer], *self._layout],
            template=[
                *self._sizes,
                *self._codec,
                ("Out", part_type),
                ("WINDOW", spec.window or 0),
            ],
            grid=(-(-len(self._layout[0]) * splits // 4) * 128, spec.kv_heads, 1),
            threadgroup=(128, 1, 1),
            output_shapes=[(*shape[:2], splits * shape[2]), (*shape[:2], splits)],
            output_dtypes=[part_type, mx.float32],
        )
        if splits > 1:
            (out,) = kernel("merge")(
                inputs=[out, weight, self._setup],
                template=self._sizes,
                grid=(q.size, 1, 1),
                threadgroup=(shape[2], 1, 1),
                output_shapes=[shape],
                output_dtypes=[spec.dtype],
            )
        return cast(mx.array, out)
