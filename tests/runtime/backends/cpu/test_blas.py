"""The C shim's routes, and what happens where it can't be used."""

import os
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import psutil
import pytest

from stepfuse.runtime.backends.cpu import blas
from stepfuse.runtime.backends.cpu.panels import Panels, Rounding
from stepfuse.runtime.backends.cpu.tensors import LazyPoolTensors
from stepfuse.runtime.backends.selection import current_backend
from support.engines import ON_CUDA

pytestmark = pytest.mark.skipif(sys.platform != "linux" or ON_CUDA, reason="for Linux CPUs")
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return mx.array(RANDOM.standard_normal(shape, np.float32))


def wide(array):
    return np.array(array.astype(mx.float32), np.float64)


def test_it_is_installed():
    assert blas.library is not None


@pytest.mark.parametrize("rows", [1, 4, 5, 70])
@pytest.mark.parametrize("inner", [64, 100])
def test_ordinary_products(rows, inner):
    a, b, c = normal(rows, inner), normal(inner, 3001), normal(rows, 3001)
    want = wide(a) @ wide(b)
    for left in (a, mx.contiguous(a.T).T):
        for right in (b, mx.contiguous(b.T).T):
            np.testing.assert_allclose(wide(left @ right), want, atol=1e-4)
            np.testing.assert_allclose(
                wide(mx.addmm(c, left, right, 2, 3)), 2 * want + 3 * wide(c), atol=1e-3
            )


@pytest.mark.parametrize("queries", [1, 5, 6, 9, 70])
@pytest.mark.parametrize(("keys", "dim"), [(32, 3), (96, 64), (2080, 96), (1001, 256)])
def test_attentions_products(queries, keys, dim):
    stored = normal(2, keys + 7, dim)[:, :keys]
    for a, b in [
        (normal(2, queries, dim), stored.swapaxes(1, 2)),
        (normal(2, queries, keys), stored),
    ]:
        np.testing.assert_allclose(wide(a @ b), wide(a) @ wide(b), atol=2e-4)


SCRIPT = """
import asyncio, sys, stepfuse
async def main():
    for _ in range(2):
        async with stepfuse.Runtime.open(sys.argv[1]) as runtime:
            request = stepfuse.Request(prompt="a", max_tokens=5, ignore_eos=True)
            print(len((await runtime.generate(request)).tokens))
asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("preamble", "compilers", "remedy"),
    [("import mlx.core", True, "open the runtime first"), ("", False, "install gcc")],
)
def test_without_it_there_is_one_warning_with_the_remedy(
    tiny, tmp_path, preamble, compilers, remedy
):
    env = (
        os.environ
        | {"XDG_CACHE_HOME": str(tmp_path), "CC": ""}
        | ({} if compilers else {"PATH": str(tmp_path)})
    )
    command = [sys.executable, "-c", preamble + SCRIPT, str(tiny())]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["5", "5"]
    assert done.stderr.count("times slower") == 1
    assert remedy in done.stderr


def test_panels_take_a_vector():
    layer, x = nn.Linear(64, 48, bias=False), normal(64)
    np.testing.assert_allclose(
        wide(Panels([layer], Rounding())(x)), wide(layer.weight) @ wide(x), atol=1e-5
    )


@pytest.mark.parametrize("shape", [(1, 16), (3, 5, 48), (700, 256), (2, 30)])
def test_softmax(shape):
    scores = normal(*shape) * 20 + mx.where(normal(*shape) > 1, -mx.inf, 0)
    want = np.exp(wide(scores) - wide(scores).max(axis=-1, keepdims=True))
    np.testing.assert_allclose(
        wide(current_backend().softmax(scores)), want / want.sum(-1, keepdims=True), 2e-5, 1e-25
    )
    scores[..., 3] = mx.nan
    assert np.isnan(wide(current_backend().softmax(scores))).all()


@pytest.mark.parametrize("shape", [(1, 32), (300, 512), (2, 10)])
def test_the_gated_activation(shape):
    both = normal(*shape) * 30
    gate, up = np.split(wide(both), 2, axis=1)
    np.testing.assert_allclose(
        wide(current_backend().activated(both, "silu")),
        gate / (1 + np.exp(-gate)) * up,
        1e-5,
        1e-25,
    )


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.uint32], ids=str)
@pytest.mark.parametrize("blocks", [1, 3])
def test_a_pools_zeros_are_zero_in_memory_that_was_used_before(dtype, blocks):
    shape = (blocks, 3, 1001, 66)
    for _ in range(3):
        mx.eval(mx.ones(shape, dtype))
        zeros = LazyPoolTensors.zeros(shape, dtype)
        assert (zeros.shape, zeros.dtype) == (shape, dtype)
        assert not zeros.any()


def test_a_pool_takes_memory_only_where_it_is_written():
    process = psutil.Process()
    before, pool = process.memory_info().rss, LazyPoolTensors.zeros((64, 4, 2**14, 64), mx.float32)
    mx.eval(pool)
    pool[5, :, :10] = 1
    assert pool[5, 0].sum() == 640
    assert process.memory_info().rss - before < pool.nbytes / 10
