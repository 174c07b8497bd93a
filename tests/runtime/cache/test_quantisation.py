"""The codecs, and quantised KV in the engine."""

import json

import mlx.core as mx
import numpy as np
import pytest

from stepfuse import ConfigError
from stepfuse.runtime.cache.codecs import Turbo
from support.engines import DIRECT, LAYOUTS, ON_CUDA, PAGED, driving, needs_cuda
from support.models import stock_logprobs, tokens_for

PROMPT = tokens_for(0, 90)


def kv(**table):
    return {"composition.kv": table}


@pytest.mark.parametrize(
    ("bits", "want"), [(2, 0.117), (3, 0.0345), (4, 0.0095), (5, 0.0025), (8, 4.1e-5)]
)
@pytest.mark.parametrize("outliers", [False, True])
def test_turbo_quant_has_the_distortion_of_lloyd_max(bits, want, outliers):
    x = np.random.default_rng(0).normal(size=(2000, 128)).astype(np.float32)
    x[:, [5, 77, 90, 101]] *= 1 + 3 * outliers
    codec = Turbo(bits)
    parts = codec.encode(mx.array(x))
    error = np.array(codec.restore(codec.decode(parts))) - x
    # A scale for each 32 makes it a little better than the figure for one Gaussian.
    assert 0.7 * want < (error**2).sum() / (x**2).sum() < 1.02 * want
    assert sum(part.nbytes for part in parts) == x.size * (bits + 1) // 8


def scores(driver, tokens, cuts=()):
    """The logprobs of `tokens`, sent in steps that end at `cuts`."""
    row, found = driver.open(1, logprobs=0), []
    for start, end in zip((0, *cuts), (*cuts, len(tokens)), strict=True):
        outcome = driver.ask(row, tokens[start:end], score=end - start - 1, ahead=True)
        found += [np.nan, *(entry.logprob for entry in outcome.known_logprobs)]
    driver.close(row)
    return np.array(found)


def error_of(folder, found):
    return np.abs(found[1:] - stock_logprobs(folder, PROMPT)[np.arange(89), PROMPT[1:]])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_queries_before_the_start_are_exact_and_later_ones_read_all_through_the_codec(
    tiny, kind, layout
):
    with driving(tiny(kind), layout | kv(override=8, quantized_kv_start=37)) as driver:
        whole = scores(driver, PROMPT)
        for cuts in ((37,), (30, 36, 38), (35, 41)):
            cut = scores(driver, PROMPT, cuts)
            # A GPU's rounding depends on the forward's size, and may tip an early key's code.
            assert np.nanmax(np.abs(cut - whole)) < (0.04 if ON_CUDA else 0.02)
    error = error_of(tiny(kind), whole)
    assert error[:37].max() < 2e-4
    assert error[37] > 2e-4
    assert 0.005 < error[37:].mean() < 0.15


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_on_both_sides_of_the_start_share_a_forward(tiny, layout):
    prompts = [PROMPT[:10], tokens_for(1, 33), tokens_for(2, 60)]
    with driving(tiny(), layout | kv(override=8, quantized_kv_start=37)) as driver:
        want = [driver.generate(prompt, 12) for prompt in prompts]
        got = {driver.start(prompt, ahead=True, scope="again"): [] for prompt in prompts}
        for _ in range(12):
            for row, outcome in driver.settle().items():
                got[row] += outcome.tokens
                driver.send(row, outcome.tokens, ahead=True)
        assert list(got.values()) == want
        refusal = driver.ask(driver.open(36), PROMPT[:36], proposed=(1, 2))
        assert "proposals past composition.kv.quantized_kv_start" in refusal.reason


def test_more_bits_come_nearer_to_plain_kv(tiny):
    errors = []
    for table in (
        {"override": 8},
        {"turbo_quant": "k8v5"},
        {"turbo_quant": "k8v3"},
        {"turbo_quant": "k2v2"},
    ):
        with driving(tiny(), kv(**table) | {"composition.compiled_decode": False}) as driver:
            errors.append(error_of(tiny(), scores(driver, PROMPT)).mean())
    assert 0 < errors[0] < 0.05
    assert errors == sorted(set(errors))


@pytest.mark.parametrize("layout", [{}, PAGED])
@pytest.mark.parametrize(
    ("table", "bits"),
    [
        ({}, 32),
        ({"override": 8}, 9),
        ({"override": 4, "quantized_kv_start": 64}, 5),
        ({"turbo_quant": "k8v3"}, 7),
    ],
    ids=str,
)
def test_the_memory_shrinks_and_the_budget_admits_more(tiny, table, bits, layout):
    token_bytes = 2 * 2 * 2 * 64 * bits // 8
    settings = (
        layout
        | kv(**table)
        | {"memory.kv_budget": 4096 * token_bytes + 2**19, "memory.prefix_cache": False}
    )
    with driving(tiny(), settings) as driver:
        assert driver.info.max_context >= 4096
        before = mx.get_active_memory()
        driver.start(tokens_for(0, 3000))
        driver.settle()
        assert 3000 * token_bytes <= driver.stats.kv_bytes <= 4096 * token_bytes + 2**19
        mx.synchronize()
        assert mx.get_active_memory() - before < 1.1 * driver.stats.kv_bytes


@pytest.fixture
def configured(tiny, tmp_path):
    def folder(text):
        for file in tiny().iterdir():
            if not (tmp_path / file.name).exists():
                (tmp_path / file.name).symlink_to(file)
        if text is not None:
            (tmp_path / "kv_config.json").write_text(text, "utf-8-sig")
        return tmp_path

    return folder


def test_kv_config_gives_each_layer_its_codec(configured):
    folder = configured(json.dumps([{"layer_idx": 1, "bits": 4, "group_size": 32}]))
    with driving(folder, PAGED | kv(override="config")) as driver:
        assert driver.info.composition.kv.fused_sdpa
        groups = driver.engine.target.runner.forward.groups
        assert [spec.codec.name for spec in groups] == ["- -", "4/32 4/32"]
        assert 1e-3 < error_of(folder, scores(driver, PROMPT)).mean() < 0.3
    with driving(configured('[{"layer_idx": 1, "bits": 8}]'), kv(override="config")) as other:
        assert other.info.kv_scheme != driver.info.kv_scheme


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "needs kv_config.json"),
        ("[{", "needs kv_config.json: Expecting"),
        ("{}", "kv_config.json: expected array"),
        ('[{"layer_idx": 0, "bits": 7}]', r"kv_config.json\[0\].bits"),
        ('[{"layer_idx": 2, "bits": 4}]', "layer_idx 2 is past"),
        ('[{"layer_idx": 0, "bits": 4}, {"layer_idx": 0, "bits": 8}]', "twice"),
        ('[{"layer_idx": 1, "bits": 4, "group_size": 128}]', "layer 1: its head size, 64"),
    ],
)
def test_a_wrong_kv_config_is_named(configured, text, complaint):
    with (
        pytest.raises(ConfigError, match=complaint),
        driving(configured(text), kv(override="config")),
    ):
        pass


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (kv(override=4), "head size, 96, is not a multiple of 64"),
        (kv(turbo_quant="k8v3"), "not a power of two"),
        (kv(turbo_quant="k3v3"), "it is written as k8v3"),
        (kv(turbo_quant="k8v3", override=8), "can't be combined"),
        pytest.param(kv(turbo_quant="k8v3") | DIRECT, "direct can't be true", marks=needs_cuda),
        (kv(quantized_kv_start=5), "quantized_kv_start needs"),
    ],
    ids=str,
)
def test_schemes_that_cannot_be_served_are_named(tiny, settings, complaint):
    with pytest.raises(ConfigError, match=complaint), driving(tiny(head_dim=96), settings):
        pass
