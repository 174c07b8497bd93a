"""The attention backend whose kernels write and read pages in place, whatever the rows' lengths."""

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
    spread,
)
from stepfuse.runtime.backends.cuda.kernels import launch
from stepfuse.runtime.backends.cuda.segments import DeviceSegments
from stepfuse.runtime.cache.codecs import Affine
from stepfuse.runtime.cache.spec import AttentionSpec
from stepfuse.runtime.cache.tensors import PoolTensors

TILE = 16
"""Queries and keys that a warp takes at a time. Blocks must hold a multiple of it."""

# Enough warps to fill an H100 a few times over. Fewer tiles than this are split along their keys.
_WARPS = 4096
_MOST_SPLITS = 32
# A warp has registers for this many of a head's values.
_VALUES = 128


def obstacle(spec: AttentionSpec) -> str | None:
    """Why the kernels can't serve a layer, if they can't."""
    for size in (spec.key_dim, spec.value_dim):
        if size % 8 or not 64 <= size <= 1024:
            return f"the model's head size is {size}, and not a multiple of 8 from 64 to 1,024"
    if isinstance(side := spec.codec.values, Affine) and side.bits not in (4, 8):
        return f"it reads 4 and 8 bits, and kv_config.json asks for {side.bits}"
    return None


class AttentionMetadata(NamedTuple):
    """For the rows in one pool. The forward's other tokens have no place and no tile in it."""

    spec: AttentionSpec
    pool: int
    splits: int
    setup: Ints
    places: Ints
    """Each token's offset in its block, and the two halves of that block's address."""
    tiles: Ints
    """Each tile's first query and its count, and the start and length of its page table."""
    page_tables: Ints
    """The two halves of each page's address."""
    reach: Ints | None


class DirectAttentionBackend:
    in_place = pads = True
    tensors: type[PoolTensors] = DeviceSegments

    def plan(
        self, pools: list[PoolRows], reach: np.ndarray | None, inputs: Inputs
    ) -> tuple[AttentionMetadata, ...]:
        size = inputs.padded_size or sum(int(rows.sizes.sum()) for rows in pools)
        last_seen = None if reach is None else inputs.ints(reach)
        return tuple(self._plan(rows, size, last_seen, inputs) for rows in pools)

    def attention(
        self,
        plans: tuple[AttentionMetadata, ...],
        ints: mx.array,
        positions: mx.array,
        pools: list[list[mx.array]],
    ) -> "DirectAttention":
        return DirectAttention([_Pages(plan, ints, positions, pools[plan.pool]) for plan in plans])

    def _plan(
        self, rows: PoolRows, size: int, reach: Ints | None, inputs: Inputs
    ) -> AttentionMetadata:
        spec, width, counts = cast(AttentionSpec, rows.tensors.spec), rows.width, rows.counts
        group = spec.heads // spec.kv_heads
        tokens, blocks, offsets = rows.places()
        addresses = cast(DeviceSegments, rows.tensors).addresses.view(np.int32).reshape(-1, 2)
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
        tables = rows.used_blocks()
        padded = np.zeros((max(8192, 1 << len(tables).bit_length()), 2), np.int32)
        padded[: len(tables)] = addresses[tables]
        fewest = 4 if inputs.padded_size else 1  # most of its tiles may be empty
        splits = min(
            max(_WARPS // (len(tiles) * spec.kv_heads * _pieces(spec)), fewest), _MOST_SPLITS
        )
        setup, places_at, tiles_at, tables_at = (
            inputs.ints(values) for values in ([width, splits], places, tiles, padded)
        )
        pool = inputs.pool(rows)
        return AttentionMetadata(spec, pool, splits, setup, places_at, tiles_at, tables_at, reach)


def _pieces(spec: AttentionSpec) -> int:
    return -(-spec.value_dim // _VALUES)


class DirectAttention:
    def __init__(self, pools: list["_Pages"]) -> None:
        self._pools = pools

    def __call__(
        self, layer: int, q: mx.array, kv: KV | None, scale: float, sinks: mx.array | None = None
    ) -> mx.array:
        def attend(pool: _Pages) -> mx.array:
            stored = pool.store(layer, [q, *kv], None, None) if kv else q
            return pool.attend(layer, stored, scale, sinks, None)

        return self._joined(map(attend, self._pools))

    def fused(
        self, layer: int, qkv: mx.array, rotary: Rotary, heads: HeadWeights, scale: float
    ) -> mx.array:
        def attend(pool: _Pages) -> mx.array:
            q = pool.store(layer, [qkv] * 3, rotary, heads)
            return pool.attend(layer, q, scale, heads.sinks, qkv if heads.gated else None)

        return self._joined(map(attend, self._pools))

    def _joined(self, outs: Iterator[mx.array]) -> mx.array:
        out = next(outs)
        for pool, own in zip(self._pools[1:], outs, strict=True):
            out = mx.where(pool.places[:, :1, None] < 0, out, own)
        return out


class _Pages:
    def __init__(
        self, plan: AttentionMetadata, ints: mx.array, positions: mx.array, layers: list[mx.array]
    ) -> None:
        self._layers, self._splits = layers, plan.splits
        self._spec = spec = plan.spec
        self._setup, self.places = plan.setup.of(ints), plan.places.of(ints)
        reach = plan.reach.of(ints) if plan.reach else positions
        self._layout = [plan.tiles.of(ints), plan.page_tables.of(ints), positions, reach]
        side = spec.codec.keys
        bits, group = (side.bits, side.group) if isinstance(side, Affine) else (0, 32)
        self._sizes: dict[str, Any] = {"T": spec.dtype, "H": spec.heads, "KV": spec.kv_heads}
        self._sizes |= {"DK": spec.key_dim, "DV": spec.value_dim}
        self._format: dict[str, Any] = {"LATENT": spec.latent, "BITS": bits, "GROUP": group}

    def store(
        self, layer: int, qkv: list[mx.array], rotary: Rotary | None, heads: HeadWeights | None
    ) -> mx.array:
        """Writes the keys and values, and returns the queries. With `heads`, `qkv` is one array."""
        spec, first, norm = self._spec, qkv[0], heads.norm if heads else None
        weights = [rotary.tables if rotary else first, first if norm is None else norm]
        return launch(
            "store",
            [
                *(x.astype(spec.dtype) for x in qkv),
                *weights,
                self._layers[layer],
                self.places,
                self._setup,
            ],
            [((len(first), spec.heads, spec.key_dim), spec.dtype)],
            blocks=(len(first), -(-(spec.heads + 2 * spec.kv_heads) // 4)),
            threads=128,
            **self._sizes,
            **self._format,
            JOINED=heads is not None,
            GATED=bool(heads and heads.gated),
            TURNED=rotary.tables.shape[1] if rotary else 0,
            NORM=norm is not None,
            EPS=float(rotary.eps if rotary else 0),
        )[0]

    def attend(
        self, layer: int, q: mx.array, scale: float, sinks: mx.array | None, gates: mx.array | None
    ) -> mx.array:
        spec, splits = self._spec, self._splits
        shape, merged = (len(q), spec.heads, spec.value_dim), splits > 1 or gates is not None
        part_type = mx.float32 if splits > 1 else spec.dtype
        out, weight = launch(
            "attend",
            [q, q if sinks is None else sinks, self._layers[layer], *self._layout, self._setup],
            [((*shape[:2], splits * shape[2]), part_type), ((*shape[:2], splits), mx.float32)],
            blocks=(-(-len(self._layout[0]) * splits * _pieces(spec) // 4), spec.kv_heads),
            threads=128,
            **self._sizes,
            **self._format,
            Out=part_type,
            PIECE=min(-(-spec.value_dim // 64) * 64, _VALUES),
            WINDOW=spec.window or 0,
            SINKS=sinks is not None,
            SCALE=float(scale),
            SOFTCAP=float(spec.softcap or 0),
        )
        if not merged:
            return out
        return launch(
            "merge",
            [out, weight, q if gates is None else gates, self._setup],
            [(shape, spec.dtype)],
            blocks=(len(q) * spec.heads, 1),
            threads=-(-spec.value_dim // 32) * 32,
            **self._sizes,
            Out=part_type,
            GATED=gates is not None,
        )[0]
