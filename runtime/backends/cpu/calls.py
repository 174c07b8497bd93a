"""Runs a job in C as a step of MLX's graph, by making it look like a matrix product."""

from enum import IntEnum

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.cpu import blas


class Job(IntEnum):
    """As sgemm.c numbers them."""

    ROWS = 0
    ZEROS = -1
    GROUPED = -2
    CONVOLVE = -3
    RECUR = -4


def call(job: Job, sizes: list[int], x: mx.array, tables: list[mx.array], width: int) -> mx.array:
    """Returns `[len(x), width]` in float32. The job finds the int32 `tables` after its header."""
    header = blas.header(job).view(np.int32).copy()
    header[8 : 8 + len(sizes)] = sizes
    words = mx.concatenate([mx.array(header), *(table.flatten() for table in tables)])
    # MLX only hands this view's address to cblas_sgemm. Its elements mean nothing.
    operand = mx.as_strided(words.view(mx.float32), (x.shape[1], width), (1, x.shape[1]))
    return mx.contiguous(x.astype(mx.float32)) @ operand
