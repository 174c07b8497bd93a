"""Softmax and the gated activation through the vector kernels in sgemm.c. MLX's are scalar."""

import mlx.core as mx

from stepfuse.runtime.backends.cpu import blas


def softmax(scores: mx.array) -> mx.array:
    return _through_sgemm(scores, gated=False)


def activated(both: mx.array) -> mx.array:
    """Returns `silu(gate) * up`, from the two side by side."""
    return _through_sgemm(both, gated=True)


def fits(x: mx.array, multiple: int) -> bool:
    """Whether a kernel that takes `multiple` elements at a time can read these rows."""
    return blas.library is not None and x.dtype == mx.float32 and x.shape[-1] % multiple == 0


def _through_sgemm(x: mx.array, gated: bool) -> mx.array:
    # As with packed weights, MLX only hands this view's address to cblas_sgemm.
    size = x.shape[-1]
    operand = mx.as_strided(mx.array(blas.header(0, gated)), (size, size // (1 + gated)), (1, size))
    return (mx.contiguous(x).reshape(-1, size) @ operand).reshape(*x.shape[:-1], -1)
