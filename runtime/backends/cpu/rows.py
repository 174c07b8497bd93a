"""Softmax, gated activations and norms through kernels/rows.c. MLX's own are scalar."""

import mlx.core as mx

from stepfuse.runtime.backends.cpu import blas
from stepfuse.runtime.backends.cpu.calls import Job, Tables, call, words
from stepfuse.runtime.backends.portable.activations import Activation

GATES: dict[Activation | None, int] = {None: 0, "silu": 1, "gelu": 2, "clamped": 3}
"""As the kernels number them."""


def softmax(scores: mx.array) -> mx.array:
    return _of_rows(Job.SOFTMAX, b"", scores, scores.shape[-1])


def activated(both: mx.array, activation: Activation) -> mx.array:
    """Takes the gate and the up projection side by side."""
    return _of_rows(Job.ACTIVATE, words(GATES[activation]), both, both.shape[-1] // 2)


def add_norm(
    x: mx.array, delta: mx.array, weight: mx.array, eps: float, delta_weight: mx.array | None
) -> tuple[mx.array, mx.array]:
    tables = Tables()
    arguments = words(tables.add(weight), tables.add(delta_weight), float(eps))
    return call_on_pair(Job.ADD_NORM, arguments, x, delta, tables)


def call_on_pair(
    job: Job, arguments: bytes, first: mx.array, second: mx.array, tables: Tables
) -> tuple[mx.array, mx.array]:
    """For a job that takes two matrices of one shape, one after the other, and gives two more."""
    both = mx.concatenate([first, second]).reshape(len(first), -1)
    out = call(job, arguments, both, both.shape[1], tables).reshape(-1, first.shape[1])
    return out[: len(first)], out[len(first) :]


def fits(x: mx.array, multiple: int) -> bool:
    """Whether a kernel that takes `multiple` elements at a time can read these rows."""
    return has_kernels(x.dtype) and x.shape[-1] % multiple == 0


def has_kernels(dtype: mx.Dtype) -> bool:
    return blas.library is not None and dtype == mx.float32


def _of_rows(job: Job, arguments: bytes, x: mx.array, width: int) -> mx.array:
    return call(job, arguments, x.reshape(-1, x.shape[-1]), width).reshape(*x.shape[:-1], -1)
