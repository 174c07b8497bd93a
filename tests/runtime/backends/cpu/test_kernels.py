"""The kernels for each instruction set that this processor has, against plain C and float64."""

import ctypes
import platform
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from stepfuse.runtime.backends.cpu import blas, calls, compiler, panels
from stepfuse.runtime.backends.cpu.attention import CpuAttentionBackend
from stepfuse.runtime.backends.cpu.backend import CpuBackend
from stepfuse.runtime.backends.cpu.encoder import CpuEncoderOps
from stepfuse.runtime.backends.cpu.experts import PanelExperts
from stepfuse.runtime.backends.cpu.panels import Panels, Rounding
from stepfuse.runtime.backends.devices import DEVICES
from stepfuse.runtime.backends.portable.encoder import AfterAttention, EncoderOps, Norm
from stepfuse.runtime.backends.portable.linear import Biased, quantisation
from stepfuse.runtime.cache.codecs import Affine, Codec, Turbo
from stepfuse.runtime.cache.spec import AttentionSpec
from support import attention, encoder_attention, experts
from support.engines import wide

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="for Linux CPUs")

_AVX2 = "-mavx2 -mfma -mf16c"
_AVX512 = f"{_AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
TARGETS = {
    "plain C": "",
    "AVX2": _AVX2,
    "AVX2 on the first Zen": f"{_AVX2} -D__znver1__",
    "AVX2 VNNI": f"{_AVX2} -mavxvnni",
    "AVX-512": _AVX512,
    "AVX-512 VNNI": f"{_AVX512} -mavx512vnni",
}
FORMATS = {
    **{name: (name, {}) for name in ("float32", "bfloat16", "float16")},
    **{f"{bits} bits": ("bfloat16", {"bits": bits, "group_size": 64}) for bits in (2, 3, 4, 6, 8)},
    "4 bits, float16 scales": ("float16", {"bits": 4, "group_size": 32}),
    "8 bits, float32 scales": ("float32", {"bits": 8, "group_size": 128}),
    "mxfp4": ("bfloat16", {"bits": 4, "group_size": 32, "mode": "mxfp4"}),
}
CODED = [name for name, (_, form) in FORMATS.items() if form]
INPUTS = 384


@cache
def build(name):
    flags = [word[2:] for word in TARGETS[name].split() if word.startswith("-m")]
    present = Path("/proc/cpuinfo").read_text().replace("_", "").split()
    if not {*flags} <= {*present} or (flags and platform.machine() != "x86_64"):
        return None
    library = compiler.load(TARGETS[name], ctypes.RTLD_LOCAL)
    library.stepfuse_instructions.restype = ctypes.c_char_p
    assert library.stepfuse_instructions().decode() == name.removesuffix(" on the first Zen")
    library.stepfuse_start(None, 3, blas.SIGNATURE)
    return library


@contextmanager
def using(name):
    """Jobs go to this build at once, and not through MLX, which is bound to another."""

    def multiply(x, operand, addend=None):
        a, (k, n) = np.ascontiguousarray(x), operand.shape
        c = np.empty((len(a), n), np.float32) if addend is None else np.array(addend)
        a_at, b_at, c_at = (ctypes.c_void_p(calls.address_of(each)) for each in (a, operand, c))
        one, beta = ctypes.c_float(1), ctypes.c_float(addend is not None)
        build(name).cblas_sgemm(101, 111, 112, len(a), n, k, one, a_at, k, b_at, k, beta, c_at, n)
        return mx.array(c)

    with (
        mx.stream(mx.cpu),
        mock.patch.object(blas, "library", build(name)),
        mock.patch.object(calls, "multiply", multiply),
        mock.patch.object(panels, "multiply", multiply),
    ):
        yield


@pytest.fixture(params=TARGETS, autouse=True)
def target(request):
    if not build(request.param):
        pytest.skip("this processor lacks those instructions")
    with using(request.param):
        yield request.param


def linear(name, outputs, seed, weight=None):
    """A layer, and its weights in float64."""
    (dtype, form), layer = FORMATS[name], nn.Linear(1, 1, bias=False)
    if weight is None:
        # The smallest of these have subnormal scales in float16.
        sizes = np.geomspace(1e-4, 1, outputs)[:, None]
        weight = np.random.default_rng(seed).standard_normal((outputs, INPUTS)) * sizes
    layer.weight = weight = mx.array(weight).astype(getattr(mx, dtype))
    if form:
        layer = layer.to_quantized(**form)
        scales = [layer.scales, None]
        if "mode" not in form:
            scales = [each.astype(mx.float32) for each in (layer.scales, layer.biases)]
        weight = mx.dequantize(layer.weight, *scales, **quantisation(layer), dtype=mx.float32)
    return layer, wide(weight)


def packed(layers, rounds, activation=None):
    rounding = Rounding()
    rounding.flag[0] = rounds
    return Panels(layers, rounding, activation)


def inputs(rows):
    sizes = np.geomspace(0.01, 10, rows)[:, None]
    return mx.array(np.random.default_rng(9).standard_normal((rows, INPUTS)) * sizes)


def rounded(x, bits):
    """Each 32 inputs share a scale. With wide codes, neighbours' sums must fit in 8 bits too."""
    blocks = np.array(x).reshape(len(x), -1, 32)
    top = abs(blocks).max(axis=2, keepdims=True)
    if bits > 4:
        top = np.maximum(top, abs(blocks[..., ::2] + blocks[..., 1::2]).max(axis=2, keepdims=True))
    return (np.rint(blocks * (np.float32(127) / top).astype(float)) * top / 127).reshape(len(x), -1)


def usual_size(x, weight):
    """Of each of their products' sums. Any one of those may happen to be near zero."""
    return np.sqrt(wide(x) ** 2 @ weight.T**2)


def assert_near(got, want, size, tolerance=2e-5):
    assert (abs(got - want) / size).max() < tolerance


@pytest.mark.parametrize(
    ("name", "rounds"), [*((name, False) for name in FORMATS), *((name, True) for name in CODED)]
)
def test_products(name, rounds):
    for outputs in (4, 203):
        layers, weights = zip(*(linear(name, outputs, seed) for seed in (0, 1)), strict=True)
        x = inputs(19)
        seen = rounded(x, layers[0].bits) if rounds else wide(x)
        gate, up = (seen @ weight.T for weight in weights)
        sizes = [usual_size(x, weight) for weight in weights]
        both = np.concatenate([gate, up], axis=1), np.concatenate(sizes, axis=1)
        gated_size = sizes[0] * abs(up) + sizes[1] * abs(gate)
        gelu = gate * (1 + np.tanh(0.7978846 * (gate + 0.044715 * gate**3))) / 2
        for activation, want, size in [
            (None, *both),
            ("silu", gate * (1 + np.tanh(gate / 2)) / 2 * up, gated_size),
            ("gelu", gelu * up, gated_size),
        ]:
            product = packed(layers, rounds, activation)
            assert_near(got := wide(product(x)), want, size)
            assert_near(wide(product.both(x)), *both)
            for rows in range(1, 10):
                assert (wide(product(x[-rows:])) == got[-rows:]).all(), "batching changed a bit"
            with using("plain C"):
                assert_near(got, wide(packed(layers, rounds, activation)(x)), size)


@pytest.mark.parametrize("rounds", [False, True])
def test_more_rows_than_the_cache_holds(rounds):
    layer, weight = linear("4 bits", 700, 0)
    x = inputs(301)
    want = (rounded(x, 4) if rounds else wide(x)) @ weight.T
    assert_near(wide(packed([layer], rounds)(x)), want, usual_size(x, weight))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_many_rows_change_no_bit(name, activation):
    x = inputs(203)
    for outputs in (4, 83):
        product = packed([linear(name, outputs, seed)[0] for seed in (0, 1)], False, activation)
        for run in (product, product.both):
            few = np.vstack([wide(run(x[at : at + 29])) for at in range(0, 203, 29)])
            assert (wide(run(x)) == few).all()


@pytest.mark.parametrize("name", ["float32", "8 bits"])
@pytest.mark.parametrize("gated", [False, True], ids=["as BERT", "as ModernBERT"])
def test_what_follows_an_encoders_attention(name, gated):
    """Its three threads take blocks of 601 rows apart, and share the steps of fewer."""
    draws = np.random.default_rng(0)

    def normal(*shape):
        return mx.array(draws.standard_normal(shape, np.float32))

    def projection(outputs):
        layer, _ = linear(name, outputs, 0, normal(outputs, INPUTS) / 20)
        return Biased(packed([layer], False), normal(outputs))

    norm, h, mixed = Norm(normal(INPUTS), normal(INPUTS), 1e-5), *normal(2, 601, INPUTS)
    output, up, down = map(projection, (INPUTS, INPUTS * (1 + gated), INPUTS))
    parts = AfterAttention(output, norm, up, down, "gelu", gated, not gated)
    with mock.patch.object(EncoderOps, "after_attention", side_effect=AssertionError):
        got = wide(CpuEncoderOps().after_attention(parts, h, mixed))
        for rows in (1, 40):
            few = CpuEncoderOps().after_attention(parts, h[-rows:], mixed[-rows:])
            assert (wide(few) == got[-rows:]).all(), "batching changed a bit"
    np.testing.assert_allclose(got, wide(EncoderOps().after_attention(parts, h, mixed)), atol=5e-5)


@pytest.mark.parametrize("size", [12, 64])
def test_an_encoders_attention(size):
    encoder_attention.check(CpuEncoderOps(), mx.float32, size, 2e-5)


@pytest.mark.parametrize("name", CODED)
def test_the_largest_codes_times_the_largest_inputs_overflow_nothing(name):
    highest = np.tile(np.r_[[1.5] * 31, -3], (4, INPUTS // 32))
    layer, weight = linear(name, 4, 0, highest)
    x = mx.array([[1.0] * INPUTS, [-1.0] * INPUTS, [1.0, 0.01] * (INPUTS // 2)])
    want = wide(x) @ weight.T
    assert_near(wide(packed([layer], True)(x)), want, abs(want), 0.02)


@pytest.mark.parametrize("rounds", [False, True])
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other(rounds):
    x, product = inputs(4), packed([linear("4 bits", 40, 0)[0]], rounds)
    x[0, 70], x[1, 5], x[2] = mx.nan, mx.inf, 0
    out = wide(product(x))
    assert not np.isfinite(out[:2]).any()
    assert not out[2].any()
    assert (out[3] == wide(product(x[3:]))).all()


@pytest.mark.parametrize("name", FORMATS)
def test_looking_up(name):
    layer, weight = linear(name, 75, 0)
    indices = np.array([[74, 0, 33], [16, 15, 74]])
    found = wide(packed([layer], False).look_up(mx.array(indices)))
    np.testing.assert_allclose(found, weight[indices], 1e-6, 1e-6 * bool(FORMATS[name][1]))


@pytest.mark.parametrize("case", experts.CASES.values(), ids=experts.CASES)
def test_experts(case):
    experts.check(CpuBackend(DEVICES["cpu"]), mx.float32, PanelExperts, *case)


SPECS = {
    **{name: spec._replace(dtype=mx.float32) for name, spec in attention.KINDS.items()},
    "odd heads": AttentionSpec(6, 2, 10, 10, mx.float32, None),
    **{
        str(codec.name): AttentionSpec(4, 2, 64, 64, mx.float32, None, codec)
        for codec in (
            Codec(Affine(4, 64), Affine(6, 32)),
            Codec(Affine(5, 32), Turbo(3)),
            Codec(Affine(8, 32), Turbo(4)),
            Codec(Affine(2, 32), Turbo(8)),
        )
    },
}
FORWARDS = [[1, 31, 32, 65], [1, 1, 1, 1], [5, 0, 40, 70], [1, 1, 0, 1]]


def attended(kind, paged):
    sinks = mx.arange(16.0) if kind == "sinks" else None
    arguments = SPECS[kind], paged, FORWARDS, sinks, "bidirectional" in kind
    return attention.check(CpuAttentionBackend(), *arguments)


@cache
def attended_in_plain_c(kind):
    with using("plain C"):
        return attended(kind, paged=True)


@pytest.mark.parametrize("kind", SPECS)
def test_attention(kind):
    got = attended(kind, paged=True)
    assert (got == attended(kind, paged=False)).all(), "the layout changed a bit"
    assert np.isclose(got, attended_in_plain_c(kind), atol=1e-4).mean() > 0.999
