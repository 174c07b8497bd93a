"""A bidirectional encoder's attention in one kernel, which pads nothing and is built once."""

from functools import cache

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.attention import spread
from stepfuse.runtime.backends.cuda.kernels import launch
from stepfuse.runtime.backends.portable.encoder import EncoderOps, Queries
from stepfuse.runtime.backends.portable.linear import Projection

_THREADS = 128
# A thread keeps a query and its result in registers.
_LARGEST_HEAD = 96


class CudaEncoderOps(EncoderOps):
    def attention(self, queries: Queries, heads: int) -> Projection:
        texts, within = spread(queries.rows[:, 3] - queries.rows[:, 2])
        start, end, first, _ = queries.rows[texts].T
        at = first + within
        seen = np.maximum(start, at - queries.band), np.minimum(end, at + queries.band + 1)
        spans = mx.array(np.stack([at, *seen], axis=1), mx.int32)
        portable = cache(lambda: EncoderOps().attention(queries, heads))

        def attend(qkv: mx.array) -> mx.array:
            size = qkv.shape[1] // 3 // heads
            if size % 8 or size > _LARGEST_HEAD:
                return portable()(qkv)
            return launch(
                "attend_whole",
                [qkv, spans],
                [((len(spans), heads * size), qkv.dtype)],
                blocks=(-(-len(spans) // _THREADS), heads),
                threads=_THREADS,
                T=qkv.dtype,
                H=heads,
                D=size,
                SCALE=size**-0.5,
            )[0]

        return attend
