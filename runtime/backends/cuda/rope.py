"""Keeps MLX's RoPE within CUDA's limits, for many tokens that each have a position of their own.

Its kernel spreads a block of 1,024 threads over frequencies, sequence positions and sequences. With
under 16 frequencies and one position, that leaves over 64 threads for the last axis, and the launch
fails with `cudaGraphAddKernelNode: invalid argument`.
"""

from functools import cache
from typing import Any

import mlx.core as mx


@cache
def install() -> None:
    stock = mx.fast.rope

    def rope(x: mx.array, dims: int, **options: Any) -> mx.array:
        if dims >= 32 or x.shape[-2] > 1:
            return stock(x, dims, **options)
        copies = 16 >> (dims // 2).bit_length() - 1
        return stock(mx.repeat(x, copies, axis=-2), dims, **options)[..., :1, :]

    vars(mx.fast)["rope"] = rope
