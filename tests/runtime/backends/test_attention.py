"""Each attention backend against dense float64 attention, on ragged lengths around page borders."""

import mlx.core as mx
import pytest

from stepfuse.runtime.backends.cuda.attention import DirectAttentionBackend
from stepfuse.runtime.backends.devices import DEVICES
from stepfuse.runtime.backends.portable import attend
from stepfuse.runtime.backends.portable.attention import PortableAttentionBackend
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.cache.codecs import PLAIN, Affine, Codec, Turbo
from stepfuse.runtime.cache.spec import AttentionSpec
from support.attention import KINDS, RAGGED, check
from support.engines import needs_cuda

BACKEND = current_backend()


@pytest.mark.parametrize(("paged", "window"), [(False, None), (True, None), (False, 20)])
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


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("direct", [False, pytest.param(True, marks=needs_cuda)])
def test_other_kinds_of_attention(kind, direct):
    backend = DirectAttentionBackend() if direct else BACKEND.attention()
    spec = KINDS[kind] if direct else KINDS[kind]._replace(dtype=mx.float32)
    sinks = mx.arange(spec.heads).astype(spec.dtype) if kind == "sinks" else None
    check(backend, spec, True, RAGGED, sinks, "bidirectional" in kind)


@needs_cuda
@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec(32, 8, 128, 128, mx.bfloat16, None),
        AttentionSpec(2, 1, 256, 256, mx.float16, None, softcap=2.0),
        AttentionSpec(3, 1, 192, 64, mx.bfloat16, None),
    ],
    ids=str,
)
def test_direct_on_long_contexts(spec):
    forwards = [[1023, 600], [1024, 1], [1, 1], [1, 0], [5, 5], [70, 3]]
    check(DirectAttentionBackend(), spec, True, forwards)
