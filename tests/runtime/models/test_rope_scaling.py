"""`model.rope_scaling` gives what an edited config means, or is refused by name."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.rope_utils import initialize_rope
from mlx_lm.utils import load_model

from stepfuse import Config, ConfigError
from support import architectures
from support.engines import driving, wide
from support.models import tokens_for

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
PROMPT = tokens_for(0, 70)


def logprobs_with(folder, scaling):
    """The stock model's, with RoPE replaced by hand in its layers of full attention."""
    model = load_model(folder)[0]
    for layer in model.layers:
        if (own := layer.get("self_attn")) and not getattr(own, "is_sliding", False):
            own.rope = initialize_rope(own.rope.dims, own.rope.base, False, scaling)
    logits = model(mx.array([PROMPT]))[0, :-1]
    return wide(logits - mx.logsumexp(logits, 1, keepdims=True))[np.arange(69), PROMPT[1:]]


def scored(folder, settings):
    with driving(folder, settings) as driver:
        outcome = driver.ask(driver.open(len(PROMPT), logprobs=0), PROMPT, score=len(PROMPT) - 1)
        return [entry.logprob for entry in outcome.known_logprobs], driver.info


@pytest.mark.parametrize(
    ("kind", "scaling"),
    [
        *((kind, YARN) for kind in ("qwen3", "experts", "hybrid", "gemma3")),
        ("llama", {"type": "linear", "factor": 2}),
    ],
    ids=str,
)
def test_the_setting_scales_rope(tiny, kind, scaling):
    got, _ = scored(tiny(kind), {"model.rope_scaling": scaling})
    assert got == pytest.approx(logprobs_with(tiny(kind), scaling), abs=2e-3)
    assert got != pytest.approx(logprobs_with(tiny(kind), None), abs=0.02)


def test_a_configs_own_yarn_holds_where_mlx_lm_ignores_it_and_can_be_turned_off(tiny):
    folder, plain = tiny("experts", rope_scaling=YARN), tiny("experts")
    assert scored(folder, {})[0] == pytest.approx(logprobs_with(plain, YARN), abs=2e-3)
    got, _ = scored(folder, {"model.rope_scaling.rope_type": "default"})
    assert got == pytest.approx(logprobs_with(plain, None), abs=2e-3)


def test_it_lengthens_the_context_and_keys_stored_prefixes_and_checkpoints(tiny, tmp_path):
    longer, seen = {"model.rope_scaling": {"rope_type": "yarn", "factor": 2}}, []
    for settings in ({}, longer, longer):
        with driving(tiny(), settings | {"memory.prefix_cache_dir": tmp_path}) as driver:
            driver.generate(PROMPT, 1)
            seen.append((driver.info.max_context, driver.last.cached, driver.info.fingerprint))
    assert [each[:2] for each in seen] == [(32768, 0), (65536, 0), (65536, 69)]
    assert seen[0][2] != seen[1][2] == seen[2][2]


@pytest.mark.parametrize("name", ["mamba2", "gpt2"])
def test_a_model_without_rope_refuses_it(tmp_path, name):
    with (
        pytest.raises(ConfigError, match=r"model\.rope_scaling can't be used: mlx-lm's"),
        driving(architectures.write(tmp_path, name), {"model.rope_scaling": YARN}),
    ):
        pass


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"factor": 4}, "needs one rope_type"),
        ({"rope_type": "yarn"}, "needs a factor"),
        ({"rope_type": "linear", "factor": 2, "beta_fast": 3}, "beta_fast means nothing"),
        ({"rope_type": "yarn", "factor": 0.5}, "factor"),
    ],
)
def test_a_wrong_table_is_named(table, message):
    with pytest.raises(ConfigError, match=f"model.rope_scaling.*{message}"):
        Config.from_dict({"model": {"rope_scaling": table}})
