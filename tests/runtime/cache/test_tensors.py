"""A pool's arrays hold no more memory than the budget counts."""

import mlx.core as mx
import pytest

from stepfuse.runtime.backends.cpu import tensors
from stepfuse.runtime.cache.block_pool import Block
from stepfuse.runtime.cache.spec import AttentionSpec
from stepfuse.runtime.cache.tensors import PoolTensors
from support.engines import active_memory

SPEC = AttentionSpec(2, 2, 64, 64, mx.float32, None)


@pytest.mark.parametrize(
    ("keep", "blocks", "width"),
    [([0, 1], 2, 512), ([0, 1, 2, 3], 4, 256), ([1, 3], 2, 512), ([0, 2], 3, 256)],
)
def test_a_pool_that_shrinks_frees_its_old_arrays(keep, blocks, width):
    pool = PoolTensors(SPEC, layers=1, paged=False)
    pool.resize([], 4, 512)
    for index in range(4):
        pool.write([Block(index, 0)], [mx.full((1, 2, 512, 64), index + 1.0)] * 2, 512)
    before, size = active_memory(), sum(array.nbytes for array in pool.arrays)
    pool.resize(keep, blocks, width)
    assert before - active_memory() > 0.9 * (size - sum(array.nbytes for array in pool.arrays))
    want = [index + 1 for index in keep] + [0] * (blocks - len(keep))
    for array in pool.arrays:
        assert array.shape == (blocks, 2, width, 64)
        assert (array == mx.array(want)[:, None, None, None]).all()


def test_a_cpu_trims_the_heap_as_it_copies_prefixes(monkeypatch):
    pool, trims = tensors.LazyPoolTensors(SPEC, layers=1, paged=False), []
    pool.resize([], 1, 64)
    monkeypatch.setattr(tensors, "trim_heap", lambda: trims.append(copies))
    monkeypatch.setattr(tensors, "_BYTES_BETWEEN_TRIMS", 2.5 * sum(a.nbytes for a in pool.arrays))
    copies = 0
    while copies < 8:
        pool.read([Block(0, 0)], 64)
        copies += 1
    assert trims == [3, 6]
