"""The packed forward gives the stock model's numbers."""

import numpy as np
import pytest

from stepfuse.runtime.models.fused import FusedNetwork
from support.engines import LAYOUTS, ON_CUDA, PORTABLE, driving
from support.models import stock_greedy, stock_logprobs, tokens_for

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def assert_matches_stock(driver, folder, prompt, steps=6, tolerance=2e-4):
    assert driver.info.packed
    row = driver.open(len(prompt), logprobs=20)
    outcome = driver.ask(row, prompt, score=len(prompt) - 1, ahead=True)
    got, tokens = [*outcome.known_logprobs, *outcome.logprobs], [*prompt, *outcome.tokens]
    for _ in range(steps):
        outcome = driver.ask(row, outcome.tokens, ahead=True)
        got += outcome.logprobs
        tokens += outcome.tokens
    want = stock_logprobs(folder, tokens[:-1])
    assert [entry.token for entry in got] == tokens[1:]
    ids, values = np.array([[(entry.token, entry.logprob), *entry.top] for entry in got]).T
    own = np.take_along_axis(want, ids.T.astype(int), axis=1)
    np.testing.assert_allclose(values.T, own, atol=tolerance)
    np.testing.assert_allclose(values[1:].T, np.sort(want)[:, :-21:-1], atol=tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "kind", ["llama", "qwen3", "gemma3", "hybrid", "mamba2", "sinks", "latent"]
)
def test_logprobs_equal_the_stock_models_across_chunks_and_windows(tiny, kind, layout):
    with driving(tiny(kind), layout) as driver:
        assert_matches_stock(driver, tiny(kind), tokens_for(0, 3), steps=20)
        assert_matches_stock(driver, tiny(kind), tokens_for(1, 765), tolerance=1e-3)


@pytest.mark.parametrize("layout", [PORTABLE, LAYOUTS[-1]], ids=["portable", "direct"])
@pytest.mark.parametrize("kind", ["smollm3", "granite", "granite experts"])
def test_the_fused_decoders_other_families(tiny, kind, layout):
    with driving(tiny(kind), layout) as driver:
        assert isinstance(driver.engine.target.runner.forward._network, FusedNetwork)
        assert_matches_stock(driver, tiny(kind), tokens_for(2, 70))


@pytest.mark.skipif(ON_CUDA, reason="each variant costs a GPU many seconds of compiling")
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen2", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "stored": "bfloat16"}),
        ("llama", {"rope_scaling": LLAMA3_ROPE, "stored": "float16"}),
        ("llama", {"rope_traditional": True, "tie_word_embeddings": True}),
        ("llama", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}),
        ("qwen3", {"rope_scaling": YARN}),
        *(("qwen3", {"bits": bits}) for bits in (2, 3, 4, 6, 8)),
        ("llama", {"bits": 4, "stored": "bfloat16"}),
        ("gemma3", {"bits": 4}),
        ("gemma3", {"stored": "bfloat16"}),
    ],
    ids=str,
)
def test_variants_and_quantised_weights(tiny, kind, changes):
    folder = tiny(kind, **changes)
    with driving(folder) as driver:
        assert_matches_stock(driver, folder, tokens_for(2, 70))


def test_large_positions(tiny):
    with driving(tiny("qwen3")) as driver:
        assert_matches_stock(driver, tiny("qwen3"), tokens_for(3, 4200), tolerance=5e-3)


@pytest.mark.parametrize("compiled", [False, True])
def test_compiled_decode_is_used_when_asked_and_changes_nothing(tiny, compiled):
    prompt = tokens_for(4, 9)
    with driving(tiny(), {"composition.compiled_decode": compiled}) as driver:
        assert driver.generate(prompt, 40) == stock_greedy(tiny(), prompt, 40)
        assert (
            driver.stats.compiled_forwards > 30 if compiled else not driver.stats.compiled_forwards
        )
