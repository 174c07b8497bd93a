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
from stepfuse.runtime.cache.spec import AttentionSpec
from stepfuse.runtime.cache.tensors import storage_spec
from stepfuse.runtime.engine.input_batch import NO_SETTINGS, InputBatch, Span
from support.engines import needs_cuda, wide

BLOCK = 32
BACKEND = current_backend()


class Run(NamedTuple):
    table: object
    first: int
    start: int
    size: int


def dense(q, k, v, start, spec, sinks, reach):
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1).swapaxes(0, 1) for x in (k, v))
    scores = q.swapaxes(0, 1) @ k.swapaxes(1, 2) * q.shape[2] ** -0.5
    scores = np.tanh(scores / spec.softcap) * spec.softcap if spec.softcap else scores
    keys = np.arange(k.shape[1])
    age = start + np.arange(len(q))[:, None] - keys
    scores = np.where((keys <= reach[:, None]) & (age < (spec.window or np.inf)), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    total = weights.sum(axis=2, keepdims=True)
    if sinks is not None:
        total += np.exp(wide(sinks)[:, None, None] - scores.max(axis=2, keepdims=True))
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
    sides = zip((codec.keys, codec.values), (parts[:3], parts[3:] or parts), given, strict=True)
    for side, own, want in sides:
        stored.append(side.restore(side.decode(own))[..., : want.shape[-1]])
        error = mx.linalg.norm((stored[-1] - want).astype(mx.float32)) / want.size**0.5
        assert error.item() < 1.7 * 2**-side.bits + 0.006
        coded = side.restore(side.decode(side.encode(want)))
        assert mx.isclose(stored[-1], coded, atol=1e-4).mean() > 0.99, "every backend's codes agree"
    return stored


def check(backend, spec, paged, forwards, sinks=None, bidirectional=False):
    """`forwards` lists how many tokens each row brings to each forward.

    If `bidirectional`, the first half of those see each other.
    """
    slack = 96 + -(spec.window or 0) % BLOCK
    paged &= backend.in_place or not spec.window
    budget, kind = Budget(2**40), storage_spec(spec, 1, paged, backend.tensors)
    if paged:
        store = PageStore(kind, budget, BLOCK, spec.window, slack)
    else:
        store = SlabStore(kind, budget, 64, spec.window, slack)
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
        sizes_of_heads = (spec.key_dim, spec.key_dim, spec.value_dim)
        q, k, v = (
            mx.array(random.standard_normal((len(positions), heads, dim)) * size).astype(spec.dtype)
            for heads, dim, size in zip(
                (spec.heads, spec.kv_heads, spec.kv_heads), sizes_of_heads, (3, 1, 1), strict=True
            )
        )
        v = k[..., : spec.value_dim] if spec.latent else v
        inputs, reach = Inputs(), np.array(positions)
        for run in runs if bidirectional else ():
            reach[run.first : run.first + run.size // 2] = run.start + run.size // 2 - 1
        pools = batch.forward_batch(spans).groups[0]
        plan = backend.plan(pools, reach if bidirectional else None, inputs)
        for span in spans:
            span.sequence.length += span.size
        pools = [pool.arrays for pool in inputs.pools]
        attend = backend.attention(plan, inputs.array(), mx.array(positions), pools)
        out = attend(0, q, (k, v), spec.key_dim**-0.5, sinks)
        mx.eval(out)
        assert mx.array_equal(out, attend(0, q, None, spec.key_dim**-0.5, sinks)), "a shared layer"
        if spec.codec != PLAIN:
            k, v = as_stored(spec, runs, k, v)
        out, q, k, v = map(wide, (out, q, k, v))
        for run, (keys, values) in zip(runs, histories, strict=True):
            own = slice(run.first, run.first + run.size)
            keys.append(k[own])
            values.append(v[own])
            history = np.concatenate(keys), np.concatenate(values)
            want = dense(q[own], *history, run.start, spec, sinks, reach[own])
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
    check(backend, AttentionSpec(6, 2, 16, 16, mx.float32, window), paged, RAGGED)


@pytest.mark.parametrize(("device", "calls"), [("cpu", [1, 5, 1, 1]), ("metal", [5])])
def test_only_a_gpu_pads_long_rows(device, calls):
    class Noting(PortableAttentionBackend):
        def plan(self, *given):
            self.last = super().plan(*given)
            return self.last

    backend = Noting(DEVICES[device], BACKEND.softmax)
    forwards = [[600] * 6, [1, 1, 5, 1, 0, 1]]
    check(backend, AttentionSpec(4, 2, 32, 32, mx.float32, None), False, forwards)
    assert [read.size for read in backend.last.reads] == calls


@pytest.mark.parametrize("codec", [PLAIN, Codec(Affine(8, 32), Affine(8, 32), tiled=True)], ids=str)
def test_attention_sinks(codec):
    spec = AttentionSpec(6, 2, 32, 32, mx.float32, 20, codec)
    check(BACKEND.attention(), spec, False, RAGGED, mx.arange(6.0))


@pytest.mark.parametrize(("paged", "window"), [(False, None), (True, None), (False, 20)])
@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("sides", [(Affine(4, 64),) * 2, (Affine(5, 32), Turbo(3))], ids=str)
def test_portable_through_a_codec(monkeypatch, sides, tiled, paged, window):
    monkeypatch.setattr(attend, "TILE", 48)
    spec = AttentionSpec(4, 2, 64, 64, mx.float32, window, Codec(*sides, tiled))
    check(BACKEND.attention(), spec, paged, RAGGED)


@needs_cuda
@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec(32, 8, 128, 128, mx.bfloat16, None),
        AttentionSpec(9, 3, 64, 64, mx.bfloat16, None),
        AttentionSpec(4, 1, 256, 256, mx.bfloat16, 40),
        AttentionSpec(20, 1, 64, 64, mx.float16, 20),
        AttentionSpec(4, 4, 128, 128, mx.float32, None),
        AttentionSpec(32, 8, 128, 128, mx.bfloat16, None, Codec(Affine(8, 64), Affine(8, 64))),
        AttentionSpec(32, 8, 128, 128, mx.bfloat16, None, Codec(Affine(4, 64), Affine(4, 64))),
        AttentionSpec(4, 2, 64, 64, mx.float32, 20, Codec(Affine(4, 32), Affine(4, 32))),
    ],
    ids=str,
)
def test_direct(spec):
    check(DirectAttentionBackend(), spec, spec.window != 40, RAGGED)


EIGHT_BITS = Codec(Affine(8, 32), Affine(8, 32))
KINDS = {
    "sinks": AttentionSpec(16, 2, 64, 64, mx.bfloat16, 20),
    "soft cap": AttentionSpec(4, 2, 80, 80, mx.float32, None, softcap=2.0),
    "96": AttentionSpec(2, 2, 96, 96, mx.float32, None, EIGHT_BITS),
    "narrow values": AttentionSpec(2, 1, 192, 128, mx.float32, None),
    "512": AttentionSpec(4, 1, 512, 512, mx.bfloat16, None),
    "latent": AttentionSpec(5, 1, 576, 512, mx.bfloat16, None, latent=True),
    "quantised latent": AttentionSpec(4, 1, 96, 64, mx.float32, None, EIGHT_BITS, latent=True),
    "bidirectional": AttentionSpec(4, 2, 64, 64, mx.float32, None),
    "bidirectional window": AttentionSpec(4, 2, 64, 64, mx.float32, 20),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("direct", [False, pytest.param(True, marks=needs_cuda)])
def test_other_kinds_of_attention(kind, direct):
    backend = DirectAttentionBackend() if direct else BACKEND.attention()
    spec = KINDS[kind] if direct else KINDS[kind]._replace(dtype=mx.float32)
    sinks = mx.arange(spec.heads).astype(spec.dtype) if kind == "sinks" else None
    check(backend, spec, True, RAGGED, sinks, "bidirectional" in kind)


@needs_cuda
def test_direct_on_long_contexts():
    spec = AttentionSpec(32, 8, 128, 128, mx.bfloat16, None)
    check(DirectAttentionBackend(), spec, True, [[1023, 600], [1024, 1], [1, 1], [1, 0], [5, 5]])
