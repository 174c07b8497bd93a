"""Softmax and the gated activations through the vector kernels in sgemm.c. MLX's are scalar."""

import mlx.core as mx

from stepfuse.runtime.backends.cpu import blas
from stepfuse.runtime.backends.cpu.calls import Job, call
from stepfuse.runtime.backends.portable.activations import Activation

GATES: dict[Activation | None, int] = {None: 0, "silu": 1, "gelu": 2}
"""The activations that the kernels have, as they number them."""


def softmax(scores: mx.array) -> mx.array:
    return _of_rows(scores, None, scores.shape[-1])


def activated(both: mx.array, activation: Activation) -> mx.array:
    """Takes the gate and the up projection side by side."""
    return _of_rows(both, activation, both.shape[-1] // 2)


def fits(x: mx.array, multiple: int) -> bool:
    """Whether a kernel that takes `multiple` elements at a time can read these rows."""
    return blas.library is not None and x.dtype == mx.float32 and x.shape[-1] % multiple == 0


def _of_rows(x: mx.array, activation: Activation | None, width: int) -> mx.array:
    out = call(Job.ROWS, [GATES[activation]], x.reshape(-1, x.shape[-1]), [], width)
    return out.reshape(*x.shape[:-1], -1)
