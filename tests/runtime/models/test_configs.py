"""A config.json means what it means to transformers."""

import json
import logging
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model
from transformers import AutoConfig

from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.models.configs import context_length
from stepfuse.runtime.models.stored import StoredModel
from support import architectures
from support.engines import driving
from support.models import stock_logprobs, tokens_for

PROMPT = tokens_for(0, 40)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def rewritten(folder, to, change):
    copy = shutil.copytree(folder, to / "model")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(change(config)))
    return copy


def without(key):
    return lambda config: {name: value for name, value in config.items() if name != key}


def assert_runs_as(folder, reference):
    with driving(folder) as driver:
        outcome = driver.ask(driver.open(len(PROMPT), logprobs=0), PROMPT, score=len(PROMPT) - 1)
    want = stock_logprobs(reference, PROMPT[:-1])[np.arange(len(PROMPT) - 1), PROMPT[1:]]
    np.testing.assert_allclose([each.logprob for each in outcome.known_logprobs], want, atol=1e-3)


@pytest.mark.parametrize(
    ("config", "tokens", "source"),
    [
        (
            {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}},
            131072,
            "transformers",
        ),
        ({"model_type": "gemma3", "text_config": {"sliding_window": 1024}}, 131072, "transformers"),
        ({"model_type": "gemma3_text", "max_position_embeddings": 32768}, 32768, "max_position"),
        ({"model_type": "llava", "text_config": {"model_type": "mistral"}}, 131072, "transformers"),
        (
            {"model_type": "x", "text_config": {"a": 1}, "max_position_embeddings": 99},
            99,
            "max_pos",
        ),
        ({"model_type": "internlm2"}, 32768, "mlx-lm"),
        ({"model_type": "openelm", "max_context_length": 2048}, 2048, "max_context_length"),
        ({"model_type": "baichuan_m1", "model_max_length": 32768}, 32768, "model_max_length"),
        (
            {"model_type": "qwen3", "max_position_embeddings": 40960, "rope_scaling": YARN},
            131072,
            "YaRN",
        ),
        (
            {"model_type": "qwen3", "max_position_embeddings": 2**18, "rope_parameters": YARN},
            2**18,
            "max_pos",
        ),
    ],
)
def test_the_context_is_the_architectures_own(tmp_path, config, tokens, source):
    found = context_length(tmp_path, config)
    assert found.tokens == tokens
    assert source in found.source


@pytest.mark.parametrize(("stated", "tokens"), [(16384, 16384), (int(1e30), 4096)])
def test_a_model_without_positions_has_its_tokenizers_context(tmp_path, stated, tokens):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"model_max_length": stated}))
    found = context_length(tmp_path, {"model_type": "mamba2"})
    assert (found.tokens, found.source is None) == (tokens, tokens != stated)


@pytest.mark.parametrize(
    ("kind", "chosen", "tokens", "said"),
    [
        ("gemma3", None, 131072, "default of transformers for gemma3_text"),
        ("gemma3", 200000, 200000, "was made for 131072 tokens"),
        ("mamba", None, 4096, "set model.max_context"),
    ],
)
def test_the_log_says_where_the_context_came_from(
    tiny, tmp_path, caplog, kind, chosen, tokens, said
):
    folder = rewritten(tiny(kind), tmp_path, without("max_position_embeddings"))
    settings = {"model.max_context": chosen} if chosen else {}
    with caplog.at_level(logging.INFO, "stepfuse"), driving(folder, settings) as driver:
        assert driver.info.max_context == tokens
    assert said in caplog.text


@pytest.mark.parametrize(
    ("kind", "rope"),
    [
        ("llama", {"rope_theta": 500000.0, "rope_scaling": LLAMA3}),
        ("qwen2", {"rope_theta": 500.0}),
        (
            "gemma3",
            {
                "rope_theta": 500.0,
                "rope_local_base_freq": 30.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
    ],
)
def test_a_config_that_transformers_5_saved_gives_the_same_model(tiny, tmp_path, kind, rope):
    def saved(config):
        again = json.loads(AutoConfig.for_model(**config).to_json_string())
        assert "rope_theta" not in again
        return again

    original = tiny(kind, **rope)
    assert_runs_as(rewritten(original, tmp_path, saved), original)


@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe", "qwen3_next"])
def test_keys_that_transformers_5_renames_or_drops_are_found(tmp_path, name):
    file = architectures.write(tmp_path, name) / "config.json"
    stated = json.loads(file.read_text()) | {"rope_theta": 500.0, "norm_topk_prob": True}
    file.write_text(json.dumps(stated))
    want = load_model(tmp_path)[0](tokens := mx.array([PROMPT[:8]]))
    mx.eval(want)
    file.write_text(AutoConfig.for_model(**stated).to_json_string())
    with pytest.raises((TypeError, ValueError)):
        load_model(tmp_path)
    assert mx.allclose(StoredModel(tmp_path, "float32", current_backend()).module(tokens), want)


def test_prefixes_that_were_stored_under_another_reading_are_not_used(tiny, tmp_path, monkeypatch):
    newer = {"rope_parameters": {"rope_theta": 500.0}}
    folder = rewritten(tiny(), tmp_path, lambda config: without("rope_theta")(config | newer))

    def cached_tokens():
        with driving(folder, {"memory.prefix_cache_dir": tmp_path / "prefixes"}) as driver:
            driver.generate(PROMPT, 1)
            return driver.last.cached

    with monkeypatch.context() as patch:
        patch.setattr("stepfuse.runtime.models.stored.corrections", lambda *_: {})
        assert [cached_tokens(), cached_tokens()] == [0, len(PROMPT) - 1]
    assert cached_tokens() == 0


def test_yarn_stretches_the_stated_length_unless_it_names_another(tiny, tmp_path):
    original = tiny("qwen3", rope_scaling=YARN)
    brief = {"rope_scaling": without("original_max_position_embeddings")(YARN)}
    assert_runs_as(rewritten(original, tmp_path, lambda config: config | brief), original)


@pytest.mark.parametrize("tied", [False, True])
def test_the_weights_say_whether_the_head_is_tied_if_the_config_does_not(tiny, tmp_path, tied):
    original = tiny(tie_word_embeddings=tied)
    assert ("lm_head.weight" in mx.load(str(original / "model.safetensors"))) != tied
    assert_runs_as(rewritten(original, tmp_path, without("tie_word_embeddings")), original)
