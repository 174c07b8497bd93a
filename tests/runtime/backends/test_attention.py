"""Each attention backend against dense float64 attention, on ragged lengths around page borders."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest

from stepfuse.runtime.backends.attention import Inputs
from stepfuse.runtime.backends.cuda.attention import DirectAttentionBackend
from stepfuse.runtime.backends.devices import DEVICES
from stepfuse.runtime.backends.portable import attend
from stepfuse.runtime.backends.portable.attention import PortableAttentionBackend
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.codecs import PLAIN, Affine, Codec, Turbo
from stepfuse.runtime.cache.manager import KVCacheManager, Sequence
from stepfuse.runtime.cache.pages import PageStore
from stepfuse.runtime.cache.slabs import SlabStore
from stepfuse.runtime.cache.spec import CacheSpec
from stepfuse.runtime.cache.tensors import storage_spec
from stepfuse.runtime.engine.input_batch import NO_SETTINGS, InputBatch, Span
from support.engines import needs_cuda

BLOCK = 32
BACKEND = current_backend()


class Run(NamedTuple):
    table: object
    first: int
    start: int
    size: int


def dense(q, k, v, start, window, sinks):
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1).swapaxes(0, 1) for x in (k, v))
    scores = q.swapaxes(0, 1) @ k.swapaxes(1, 2) * q.shape[2] ** -0.5
    age = start + np.arange(len(q))[:, None] - np.arange(k.shape[1])
    scores = np.where((age >= 0) & (age < (window or np.inf)), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    total = weights.sum(axis=2, keepdims=True)
    if sinks is not None:
        total += np.exp(np.array(sinks)[:, None, None] - scores.max(axis=2, keepdims=True))
    return (weights / total @ v).swapaxes(0, 1)


def as_stored(spec, runs, *given):
    """The keys and values that the pool now holds, which must be near those given."""
    codec, rows = spec.codec, []
    for run in runs:
        pool, blocks, width = run.table.pool.storage, run.table.blocks, run.table.pool.width
        held = pool.read(blocks, width * len(blocks))
        for position in range(run.start, run.start + run.size):
            rows.append([part[0, :, position % (width * len(blocks))] for part in held])
    parts = [mx.stack(column) for column in zip(*rows, strict=True)]
    stored = []
    for side, own, want in zip(
        (codec.keys, codec.values), (parts[:3], parts[3:]), given, strict=True
    ):
        stored.append(side.restore(side.decode(own)))
        error = mx.linalg.norm((stored[-1] - want).astype(mx.float32)) / want.size**0.5
        assert error.item() < 1.7 * 2**-side.bits + 0.006
    return stored


def check(backend, spec, paged, forwards, sinks=None):
    """`forwards` lists how many tokens each row brings to each forward."""
    paged &= not spec.window
    budget, kind = Budget(2**40), storage_spec(spec, 1, paged, backend.tensors)
    if paged:
        store = PageStore(kind, budget, BLOCK)
    else:
        store = SlabStore(kind, budget, 64, spec.window, 96 + -(spec.window or 0) % 16)
    random = np.random.default_rng(0)
    memory, batch = KVCacheManager(budget, [store], False, 1), InputBatch(1, budget)
    rows = [(Sequence([store], ""), [], []) for _ in forwards[0]]
    for sequence, *_ in rows:
        batch.add(sequence, NO_SETTINGS)
    for sizes in forwards:
        runs, spans, positions, histories = [], [], [], []
        for (sequence, *history), size in zip(rows, sizes, strict=True):
            if size:
                start = sequence.length
                assert memory.reserve(sequence, start + size)
                runs.append(Run(sequence.entries[0], len(positions), start, size))
                spans.append(Span(sequence, size, size))
                histories.append(history)
                positions += range(start, start + size)
        q, k, v = (
            mx.array(random.standard_normal((len(positions), heads, spec.key_dim)) * size).astype(
                spec.dtype
            )
            for heads, size in ((spec.heads, 3), (spec.kv_heads, 1), (spec.kv_heads, 1))
        )
        inputs = Inputs()
        plan = backend.plan(batch.forward_batch(spans).groups[0], None, inputs)
        for span in spans:
            span.sequence.length += span.size
        pools = [pool.arrays for pool in inputs.pools]
        attend = backend.attention(plan, inputs.array(), mx.array(positions), pools)
        out = attend(0, q, k, v, spec.key_dim**-0.5, sinks)
        if spec.codec != PLAIN:
            mx.eval(out)
            k, v = as_stored(spec, runs, k, v)
        out, q, k, v = (np.array(x.astype(mx.float32), np.float64) for x in (out, q, k, v))
        for run, (keys, values) in zip(runs, histories, strict=True):
            own = slice(run.first, run.first + run.size)
            keys.append(k[own])
            values.append(v[own])
            want = dense(
                q[own],
                np.concatenate(keys),
                np.concatenate(values),
                run.start,
                spec.window,
                sinks,
            )
            error = np.linalg.norm(out[own] - want, axis=2) / np.linalg.norm(want, axis=2)
            assert error.max() < (1e-4 if spec.dtype == mx.float32 else 2e-2), (sizes, run)


RAGGED = [
    [1, 15, 30, 31, 32, 33, 63, 64, 90],
    *[[1] * 9] * 3,
    [5, 1, 0, 3, 1, 8, 0, 2, 90],
    [1, 0, 0, 0, 0, 0, 1, 0, 90],
    [1, 9, 40, 1, 1, 17, 1, 1, 90],
    [0, 0, 0, 0, 0, 0, 0, 0, 1],
    [1] * 9,
]


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("device", ["cpu", "metal"])
def test_portable(device, window, paged):
    backend = PortableAttentionBackend(DEVICES[device], BACKEND.softmax)
    check(backend, CacheSpec(6, 2, 16, 16, mx.float32, window), paged, RAGGED)


@pytest.mark.parametrize(("device", "calls"), [("cpu", [1, 5, 1, 1]), ("metal", [5])])
def test_only_a_gpu_pads_long_rows(device, calls):
    class Noting(PortableAttentionBackend):
        def plan(self, *given):
            self.last = super().plan(*given)
            return self.last

    backend = Noting(DEVICES[device], BACKEND.softmax)
    forwards = [[600] * 6, [1, 1, 5, 1, 0, 1]]
    check(backend, CacheSpec(4, 2, 32, 32, mx.float32, None), False, forwards)
    assert [read.size for read in backend.last.reads] == calls


@pytest.mark.parametrize("codec", [PLAIN, Codec(Affine(8, 32), Affine(8, 32), tiled=True)], ids=str)
def test_attention_sinks(codec):
    spec = CacheSpec(6, 2, 32, 32, mx.float32, 20, codec)
    check(BACKEND.attention(), spec, False, RAGGED, mx.arange(6.0))


@pytest.mark.parametrize(("paged", "window"), [(False, None), (True, None), (False, 20)])
@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("sides", [(Affine(4, 64),) * 2, (Affine(5, 32), Turbo(3))], ids=str)
def test_portable_through_a_codec(monkeypatch, sides, tiled, paged, window):
    monkeypatch.setattr(attend, "TILE", 48)
    spec = CacheSpec(4, 2, 64, 64, mx.float32, window, Codec(*sides, tiled))
    check(BACKEND.attention(), spec, paged, RAGGED)


@needs_cuda
@pytest.mark.parametrize(
    "spec",
    [
        CacheSpec(32, 8, 128, 128, mx.bfloat16, None),
        CacheSpec(9, 3, 64, 64, mx.bfloat16, None),
        CacheSpec(4, 1, 256, 256, mx.bfloat16, 40),
        CacheSpec(20, 1, 64, 64, mx.float16, 20),
        CacheSpec(4, 4, 128, 128, mx.float32, None),
        CacheSpec(32, 8, 128, 128, mx.bfloat16, None, Codec(Affine(8, 64), Affine(8, 64))),
        CacheSpec(32, 8, 128, 128, mx.bfloat16, None, Codec(Affine(4, 64), Affine(4, 64))),
        CacheSpec(4, 2, 64, 64, mx.float32, 20, Codec(Affine(4, 32), Affine(4, 32))),
    ],
    ids=str,
)
def test_direct(spec):
    check(DirectAttentionBackend(), spec, True, RAGGED)


@needs_cuda
def test_direct_on_long_contexts():
    spec = CacheSpec(32, 8, 128, 128, mx.bfloat16, None)
    check(DirectAttentionBackend(), spec, True, [[1023, 600], [1024, 1], [1, 1], [1, 0], [5, 5]])
