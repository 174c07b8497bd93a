"""A softmax that takes the vector kernel in sgemm.c where it can."""

from functools import cache

import mlx.core as mx
import numpy as np

from stepfuse.runtime.cpu import blas


def softmax(scores: mx.array) -> mx.array:
    size = scores.shape[-1]
    if blas.library is None or scores.dtype != mx.float32 or size % 16:
        return mx.softmax(scores, -1, precise=True)
    # As with packed weights, MLX only hands this view's address to cblas_sgemm.
    operand = mx.as_strided(mx.array(_header()), (size, size), (1, size))
    return (mx.contiguous(scores).reshape(-1, size) @ operand).reshape(scores.shape)


@cache
def _header() -> np.ndarray:
    assert blas.library is not None
    header = np.zeros(16, np.float32)
    blas.library.stepfuse_pack(0, 0, 0, 0, 0, None, header.ctypes.data)
    return header
