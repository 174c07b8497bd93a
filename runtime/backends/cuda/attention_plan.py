"""Shares a forward's attention out between the GPU's warps, evenly whatever the rows' lengths.

attention.cu reads the plan, and says what its tiles, items and parts are.
"""

from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.attention import PoolRows, spread
from stepfuse.runtime.cache.segments import SegmentedTensors
from stepfuse.runtime.cache.spec import AttentionSpec

# About as many as an H100 runs at once, and twice that for the blocks, which vary more in length.
_WARPS, _BLOCKS = 1024, 264
# A row with more queries for a KV head is long, unless the whole forward has no more tokens.
_LONG = 64
_HEADER, _ROW = 4, 10


class Division(NamedTuple):
    """How one kernel divides its rows."""

    tile: int
    """The queries in a tile."""
    piece: int
    """The elements of a value that a warp has registers for."""
    pieces: int
    items: int
    """Keys are split so as to give about this many items."""
    least_keys: int

    def most_parts(self, tokens: int, group: int) -> int:
        return tokens + -(-self.items * self.tile // group)


def divisions(spec: AttentionSpec, tokens: int, all_short: bool = False) -> tuple[Division, ...]:
    """Returns the one for short rows, and then that for long rows if a kernel can take them."""

    def division(tile: int, piece: int, workers: int, least_keys: int) -> Division:
        pieces = -(-spec.value_dim // piece)
        return Division(tile, piece, pieces, -(-workers // (spec.kv_heads * pieces)), least_keys)

    short = division(16, 64 if spec.value_dim <= 64 else 128, _WARPS, 32)
    fits = spec.key_dim <= 256 and not (spec.key_dim % 64 or spec.value_dim % 64 or spec.latent)
    if all_short or tokens <= _LONG or not fits or spec.dtype == mx.float32:
        return (short,)
    tile = 192 if spec.key_dim <= 128 else 128
    return short, division(tile, 64 if spec.value_dim % 128 else 128, _BLOCKS, 512)


def plan(
    spec: AttentionSpec, pools: list[PoolRows], tokens: int, kinds: tuple[Division, ...]
) -> np.ndarray:
    """`tokens` counts all in the forward, padding too."""
    head = np.full(_HEADER + tokens, -1, np.int32)
    head[:_HEADER] = 0
    if not (pools := [pool for pool in pools if len(pool.sizes)]):
        return head
    columns: list[Any] = [
        (p.firsts, p.starts, p.sizes, p.counts, [p.width] * len(p.sizes)) for p in pools
    ]
    firsts, starts, sizes, counts, widths = np.concatenate(columns, axis=1)
    pages = [cast(SegmentedTensors, p.tensors).addresses[p.used_blocks()] for p in pools]
    rows = np.zeros((len(sizes), _ROW), np.int32)
    places = len(head) + _ROW * np.arange(len(rows))
    end = len(head) + rows.size
    rows.T[:6] = firsts, starts, sizes, end + 2 * (counts.cumsum() - counts), counts, widths
    row, within = spread(sizes)
    head[_HEADER + firsts[row] + within] = places[row]
    parts = [head, rows.ravel(), *(own.view(np.int32) for own in pages)]
    end += 2 * sum(map(len, pages))

    queries = sizes * (spec.heads // spec.kv_heads)
    keys = sizes + (np.minimum(starts, spec.window) if spec.window else starts)
    shares: list[slice | np.ndarray] = [slice(None)]
    if len(kinds) > 1:
        rows[:, 9] = is_long = queries > _LONG
        shares = [~is_long, is_long]
    for at, (kind, own) in enumerate(zip(kinds, shares, strict=True)):
        tiles = -(-queries[own] // kind.tile)
        span = max(-(-int(tiles @ keys[own]) // kind.items), kind.least_keys)
        splits = -(-keys[own] // span)
        items, results = tiles * splits, sizes[own] * splits
        rows.T[6:9, own] = splits, items.cumsum() - items, results.cumsum() - results
        parts.append(places[own].repeat(items))
        head[at], head[2 + at], end = len(parts[-1]), end, end + len(parts[-1])
    return np.concatenate(parts, dtype=np.int32)


def start_places(plan: np.ndarray, tokens: int) -> np.ndarray:
    """Returns for each token where the plan has its row's first position.

    The kernels work the keys out from that, so a plan still holds if it is raised a little.
    """
    places: np.ndarray = plan[_HEADER : _HEADER + tokens] + 1
    return places
