"""A dozen of the sweep's architectures, and what models with their own caches can do."""

import pytest

from stepfuse import ConfigError
from stepfuse.runtime.cache import own
from stepfuse.runtime.loading import probe
from stepfuse.runtime.models import loading, rotary
from support import architectures
from support.engines import PORTABLE, driving
from support.models import VOCABULARY, stock_greedy, tokens_for

PROMPT = tokens_for(0, 40)


@pytest.mark.parametrize(
    ("name", "served"),
    [
        *((name, "packed") for name in ("qwen3_moe", "mixtral", "gpt_oss", "phi3", "cohere2")),
        *((name, "packed") for name in ("qwen3_5_moe", "falcon_h1", "kimi_linear", "jamba")),
        *((name, "packed") for name in ("gemma2", "gemma4", "recurrent_gemma")),
        ("deepseek_v32", "grouped"),
        ("llama4", "alone"),
    ],
)
def test_batched_logprobs_equal_the_stock_models(tmp_path, name, served):
    assert architectures.check(architectures.write(tmp_path, name)) == served


def test_a_model_that_fails_the_probe_keeps_its_own_caches(tiny, monkeypatch, caplog):
    monkeypatch.setattr(rotary.Rotation, "__call__", lambda self, heads, norm: heads)
    with driving(tiny(), PORTABLE) as driver:
        assert not driver.info.packed
        (warning,) = (each.getMessage() for each in caplog.records if each.levelname == "WARNING")
        assert "own caches, since packed, its logits differ" in warning
        assert driver.generate(PROMPT, 8) == stock_greedy(tiny(), PROMPT, 8)


@pytest.mark.parametrize(
    ("rounding", "apart", "packed"),
    [(0, 0.09, True), (0, 0.11, False), (0.1, 0.19, True), (0.1, 0.21, False), (1, 0.41, False)],
)
def test_in_16_bits_the_probe_allows_for_the_models_own_rounding(
    tiny, monkeypatch, rounding, apart, packed
):
    monkeypatch.setattr(loading, "distance", lambda *_: rounding)
    distances = [apart]  # of the packed forward, after which the model's own caches agree
    monkeypatch.setattr(probe, "distance", lambda *_: distances.pop() if distances else 0)
    with driving(tiny(), {"model.dtype": "bfloat16"}) as driver:
        assert driver.info.packed == packed


def test_rejection_at_each_position_with_a_drafter_of_the_same_kind(tiny):
    kind = "own caches"
    want = stock_greedy(tiny(kind), PROMPT, 50)
    with driving(tiny(kind), {"composition.draft.model": tiny(kind)}) as driver:
        row = driver.start(PROMPT)
        got = list(driver.settle()[row].tokens)
        before = driver.stats.forward_tokens
        for accepted in (0, 1, 2, 3, 0, 0, 0, 1, 2, 2, 2, 2, 3, 1):
            driver.draft(row, got[-1:], 3)
            proposed = list(driver.settle()[row].tokens)
            assert proposed == want[len(got) : len(got) + 3]
            proposed[accepted:] = [(token + 1) % VOCABULARY for token in proposed[accepted:]]
            outcome = driver.ask(row, got[-1:], proposed=tuple(proposed))
            got += outcome.tokens
            assert (outcome.rejected_at, outcome.target_length) == (accepted, 39 + len(got))
        assert got == want[: len(got)]
        assert driver.stats.forward_tokens - before < 14 * (4 + 8), "a rollback should be short"


def test_decode_rows_share_one_call_and_are_merged_once(tiny, monkeypatch):
    merges, merge = [], own.Batch.__init__
    with driving(tiny("own caches")) as driver:
        monkeypatch.setattr(own.Batch, "__init__", lambda *a: merges.append(len(a[1])) or merge(*a))
        got = {driver.start(tokens_for(size, size)): [] for size in (5, 9, 30)}
        for _ in range(10):
            for row, outcome in driver.settle().items():
                got[row] += outcome.tokens
                driver.send(row, outcome.tokens)
        assert merges == [3]
        assert list(got.values()) == [
            stock_greedy(tiny("own caches"), tokens_for(n, n), 10) for n in (5, 9, 30)
        ]
        driver.close(*got)
        driver.tick()
        driver.engine.reset()
        assert driver.stats.kv_bytes == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"composition.paged_kv": True},
        {"composition.kv.override": 8},
        {"composition.compiled_decode": True},
    ],
    ids=str,
)
def test_what_needs_our_own_kv_is_refused_by_name(tiny, settings):
    name = next(iter(settings)).removesuffix(".override")
    with (
        pytest.raises(ConfigError, match=f"{name} can't be used: this"),
        driving(tiny("own caches"), settings),
    ):
        pass
