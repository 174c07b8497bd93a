"""A segmented pool holds what a plain one does, and grows without moving a block."""

import random

import mlx.core as mx
import pytest

from stepfuse.runtime.backends.cpu.tensors import HostSegments
from stepfuse.runtime.backends.cuda.segments import DeviceSegments
from stepfuse.runtime.cache import segments
from stepfuse.runtime.cache.block_pool import BlockPool, Budget
from stepfuse.runtime.cache.codecs import PLAIN, Affine, Codec
from stepfuse.runtime.cache.spec import AttentionSpec
from stepfuse.runtime.cache.tensors import storage_spec
from support.engines import ON_CUDA

LAYERS, TENSORS = 3, DeviceSegments if ON_CUDA else HostSegments


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 100_000)


@pytest.mark.parametrize("codec", [PLAIN, Codec(Affine(4, 32), Affine(4, 32))], ids=str)
@pytest.mark.parametrize("paged", [True, False], ids=["pages", "slots"])
def test_blocks_keep_their_content_as_the_pool_changes(codec, paged):
    spec, draw = AttentionSpec(2, 2, 64, 64, mx.bfloat16, None, codec), random.Random(0)
    budget = Budget(2**30)
    pool = BlockPool(storage_spec(spec, LAYERS, paged, TENSORS), budget)
    storage, rows = pool.storage, []
    for _ in range(40):
        length, width = draw.randrange(1, 60), pool.width
        before = {block: storage.addresses[block.index] for own, *_ in rows for block in own}
        blocks = pool.take(-(-length // 16), 16) if paged else pool.take(1, length + -length % 16)
        if pool.width == width:
            assert all(storage.addresses[block.index] == at for block, at in before.items())
        plain = [mx.random.normal((1, 2, length, 64), mx.bfloat16) for _ in range(2 * LAYERS)]
        rows.append((blocks, storage.encoded(plain), length))
        storage.write(*rows[-1])
        if draw.random() < 0.5:
            pool.drop(rows.pop(draw.randrange(len(rows)))[0])
            draw.choice([pool.trim, pool.zero_free_blocks])()
        assert sum(each.memory.nbytes for each in storage._segments) == budget.used
        for own, want, size in rows:
            pairs = zip(storage.read(own, size), want, strict=True)
            assert all(mx.array_equal(*pair) for pair in pairs)
    pool.drop(rows[0][0])
    pool.zero_free_blocks()
    assert not any(part.any() for part in storage.read(rows[0][0], rows[0][2]))
