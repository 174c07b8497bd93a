"""Each backend's attention over whole texts, against dense float64 attention."""

import mlx.core as mx
import pytest

from stepfuse.runtime.backends.portable.encoder import EncoderOps
from stepfuse.runtime.backends.selection import current_backend
from support import encoder_attention
from support.engines import needs_cuda


@pytest.mark.parametrize("size", [12, 24, 32, 64, 128])
@pytest.mark.parametrize(
    ("portable", "dtype", "tolerance"),
    [
        pytest.param(True, mx.float32, 2e-5, id="portable"),
        pytest.param(False, mx.float32, 2e-5, id="own"),
        pytest.param(False, mx.bfloat16, 3e-2, id="bfloat16", marks=needs_cuda),
        pytest.param(False, mx.float16, 4e-3, id="float16", marks=needs_cuda),
    ],
)
def test_attention(portable, dtype, tolerance, size):
    ops = EncoderOps() if portable else current_backend().encoder_ops(dtype)
    encoder_attention.check(ops, dtype, size, tolerance)
