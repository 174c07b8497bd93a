"""The CUDA product kernel, and the padded 16-bit forward that uses it, against float64."""

import mlx.core as mx
import numpy as np
import pytest

from stepfuse.runtime.backends.cuda.linear import Streamed
from support.engines import DIRECT, driving, needs_cuda
from support.models import stock_logprobs, tokens_for

pytestmark = needs_cuda


def wide(array):
    return np.array(array.astype(mx.float32), np.float64)


@pytest.mark.parametrize(
    ("dtype", "bits", "group", "gated"),
    [
        (mx.bfloat16, 16, 1, False),
        (mx.float16, 16, 1, True),
        (mx.bfloat16, 4, 64, True),
        (mx.float16, 4, 32, False),
        (mx.bfloat16, 8, 64, False),
    ],
    ids=str,
)
def test_products(dtype, bits, group, gated):
    random = np.random.default_rng(0)
    for outputs, inputs in ((48, 64), (208, 576), (1040, 4160)):
        weight = mx.array(random.normal(0, inputs**-0.5, (outputs, inputs))).astype(dtype)
        tensors = [weight]
        if bits < 16:
            tensors = list(mx.quantize(weight, group, bits))
            weight = mx.dequantize(*tensors, group, bits)
        for tokens in (1, 7, 8, 9, 32, 33, 64, 65):
            x = mx.array(random.normal(0, 1, (tokens, inputs))).astype(dtype)
            want = wide(x) @ wide(weight).T
            if gated:
                gate, up = np.split(want, 2, axis=1)
                want = gate / (1 + np.exp(-gate)) * up
            error = wide(Streamed(tensors, bits, group, gated)(x)) - want
            assert (np.linalg.norm(error, axis=1) < 0.02 * np.linalg.norm(want, axis=1)).all()


def test_a_bfloat16_forward_stays_near_the_stock_model(tiny):
    folder, tokens = tiny("qwen3"), tokens_for(0, 120)
    want = stock_logprobs(folder, tokens)[np.arange(119), tokens[1:]]
    with driving(folder, DIRECT | {"model.dtype": "bfloat16"}) as driver:
        row = driver.open(5, logprobs=0)
        for start, end in ((0, 5), (5, 25), (25, 32), (32, 120)):
            outcome = driver.ask(row, tokens[start:end], score=end - start - 1)
            got = [entry.logprob for entry in outcome.known_logprobs]
            assert np.abs(got - want[start : end - 1]).mean() < 0.05
