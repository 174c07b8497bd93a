"""Attention as products and a softmax, over keys and values in any codec."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from stepfuse.runtime.cache.codecs import Affine, Parts, Plain
from stepfuse.runtime.cache.spec import AttentionSpec

Softmax = Callable[[mx.array], mx.array]

TILE = 512
# For more queries than this, decoding once and multiplying is quicker than reading codes for each.
_FEW_QUERIES = 8


def attend(
    q: mx.array,
    keys: Parts,
    values: Parts,
    spec: AttentionSpec,
    mask: mx.array,
    sinks: Any,
    direct: bool,
    softmax: Softmax,
) -> mx.array:
    """`q` is scaled, and like the result is `[rows, kv_heads, queries, dim]`: the heads that share
    a KV head are the rows of one matrix. `mask` is added to the scores, and `sinks` is
    `[kv_heads, queries]`. With `direct`, MLX's quantised products may read the codes."""
    codec, cap = spec.codec, spec.softcap

    def times(x: mx.array, side: Plain, parts: Parts, start: int, end: int) -> mx.array:
        of_keys = parts is keys
        parts = [part[:, :, start:end] for part in parts]
        if direct and isinstance(side, Affine) and x.shape[2] <= _FEW_QUERIES:
            return side.times(x, parts, transpose=of_keys)
        return x @ (side.decode(parts).swapaxes(2, 3) if of_keys else side.decode(parts))

    def scores(start: int, end: int) -> mx.array:
        raw = times(q, codec.keys, keys, start, end)
        return (mx.tanh(raw / cap) * cap if cap else raw) + mask[..., start:end]

    count = mask.shape[3]
    if sinks is None and not codec.tiled:
        mixed = times(softmax(scores(0, count)), codec.values, values, 0, count)
        return codec.values.restore(mixed)

    # Each tile has a softmax of its own, and counts by its share of the total. There are always
    # two tiles or more, so that warming up builds every kernel that a longer row will need.
    step = min(TILE, -(-count // 2)) if codec.tiled else count
    outs, totals = [], []
    for start in range(0, count, step):
        # A tile may be wholly masked for some queries. A finite floor gives it no share, not NaN.
        own = mx.maximum(scores(start, start + step).astype(mx.float32), -1e30)
        weights = softmax(own)
        totals.append(own.max(-1) - mx.log(weights.max(-1)))
        outs.append(times(weights.astype(q.dtype), codec.values, values, start, start + step))
    if not codec.tiled:  # the one tile shares with the sinks alone
        share = mx.sigmoid(totals[0] - sinks)[..., None]
        return codec.values.restore((outs[0] * share).astype(q.dtype))
    if sinks is not None:
        totals.append(mx.broadcast_to(sinks, totals[0].shape))
    shares = mx.softmax(mx.stack(totals, axis=-1), axis=-1)[..., None, : len(outs)]
    mixed = shares @ mx.stack(outs, axis=-2).astype(mx.float32)
    return codec.values.restore(mixed.squeeze(-2).astype(q.dtype))
