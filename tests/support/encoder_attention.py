"""Checks attention over whole texts against dense float64 attention."""

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.portable.encoder import Queries
from support.engines import wide

HEADS = 3
ENDS = np.cumsum([1, 16, 17, 2, 133, 40])
STARTS = np.append(0, ENDS[:-1])


def dense(qkv, band):
    parts = []
    for start, end in zip(STARTS, ENDS, strict=True):
        q, k, v = qkv[start:end].reshape(end - start, 3, HEADS, -1).transpose(1, 2, 0, 3)
        at = np.arange(end - start)
        weights = np.exp(q @ k.mT / q.shape[-1] ** 0.5) * (abs(at[:, None] - at) <= band)
        mixed = weights / weights.sum(-1, keepdims=True) @ v
        parts.append(mixed.swapaxes(0, 1).reshape(end - start, -1))
    return np.vstack(parts)


def attended(ops, qkv, band, first, last):
    rows = np.stack([STARTS, ENDS, np.maximum(STARTS, first), np.minimum(ENDS, last)], axis=1)
    return wide(ops.attention(Queries(rows[rows[:, 2] < rows[:, 3]], band), HEADS)(qkv))


def check(ops, dtype, size, tolerance):
    """The texts are ragged, are cut into pieces, and have a neighbour that is NaN."""
    values = np.random.default_rng(0).standard_normal((ENDS[-1], 3 * HEADS * size), np.float32)
    values[STARTS[3] : ENDS[3]] = np.nan
    qkv = mx.array(values).astype(dtype)
    for band in (5, 64, int(ENDS[-1])):
        want = dense(wide(qkv), band)
        for first, last in [(0, int(ENDS[-1])), (20, 101), (101, 102)]:
            got = attended(ops, qkv, band, first, last)
            np.testing.assert_allclose(got, want[first:last], atol=tolerance, rtol=0)
