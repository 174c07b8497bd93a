"""`model.quantize` and `model.activations`."""

import asyncio
import logging

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import convert

from stepfuse import ConfigError, Request
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.models import footprint
from stepfuse.runtime.models.stored import StoredModel
from support.adapters import write_adapter
from support.engines import DIRECT, ON_CPU, active_memory, driving, needs_cpu
from support.models import stock_greedy, tokens_for
from support.serving import opened

INT8 = {"model.activations": "int8"}
PROMPT = tokens_for(0, 400)


def read(folder, bits=None):
    model = StoredModel(folder, "float32", current_backend(), bits=bits)
    model.read()
    return model


@pytest.mark.parametrize(
    ("kind", "bits", "changes"),
    [
        ("llama", 4, {"stored": "bfloat16"}),
        ("qwen3", 8, {"torch_dtype": "float16"}),
        ("granite experts", 4, {"stored": "bfloat16"}),  # some layers ask for 8 bits
        ("hybrid", 4, {"stored": "bfloat16", "intermediate_size": 96}),  # one is too narrow
    ],
    ids=str,
)
def test_the_weights_are_those_of_mlx_lms_conversion(tiny, tmp_path, capsys, kind, bits, changes):
    got = read(folder := tiny(kind, **changes), bits).weights()
    assert not capsys.readouterr().out
    convert(str(folder), str(tmp_path / "out"), quantize=True, q_bits=bits)
    want = read(tmp_path / "out").weights()
    assert {name: w.dtype for name, w in got.items()} == {name: w.dtype for name, w in want.items()}
    assert all(mx.array_equal(got[name], want[name]) for name in want)


def test_with_float_activations_it_answers_as_the_conversion_does(tiny, tmp_path):
    folder = tiny(hidden_size=256)  # on an H100, MLX's own product is wrong for 64 inputs
    convert(str(folder), str(tmp_path / "out"), quantize=True, q_bits=4)
    with driving(folder, {"model.quantize": 4, "model.activations": "float"}) as driver:
        assert driver.info.packed
        assert driver.generate(PROMPT[:9], 3) == stock_greedy(tmp_path / "out", PROMPT[:9], 3)


def test_only_one_weight_exists_in_full_at_a_time(tiny):
    folder = tiny(hidden_size=512, intermediate_size=1024, num_hidden_layers=4)
    model = StoredModel(folder, "float32", current_backend(), bits=4)
    estimate, before = footprint.footprint("it", model, current_backend()), active_memory()
    mx.reset_peak_memory()
    model.read()
    assert mx.get_peak_memory() - before < 1.1 * (estimate.stored + estimate.passing)
    assert estimate.stored + estimate.passing < (folder / "model.safetensors").stat().st_size / 4


def logprobs_of(driver, prompt):
    row = driver.open(len(prompt), logprobs=0)
    outcome = driver.ask(row, prompt, score=len(prompt) - 1)
    return np.array([each.logprob for each in outcome.known_logprobs])


@needs_cpu
def test_quantize_implies_int8_which_moves_the_output_less_than_the_weights_do(tiny):
    def scored(**settings):
        with driving(tiny(), {"model": settings}) as driver:
            return logprobs_of(driver, PROMPT[:50])

    plain, floats, implied = scored(), scored(quantize=4, activations="float"), scored(quantize=4)
    assert (implied == scored(quantize=4, activations="int8")).all()
    assert 0 < abs(implied - floats).mean() < abs(floats - plain).mean() / 4


@needs_cpu
@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["qwen3", "gemma3", "granite experts", "sinks", "gemma2"])
async def test_int8_gives_a_row_the_same_bits_in_any_batch(tiny, tmp_path, kind):
    """The batch has other chunks and another layout. An adapter makes its layers run in parts."""
    folder = tiny(kind, bits=4)
    requests = [
        Request(prompt=tokens_for(at, size), max_tokens=9, ignore_eos=True, seed=at, logprobs=1)
        for at, size in enumerate((3, 70, 150))
    ]
    solo = {"composition.compiled_decode": False, "composition.max_rows": 1}
    async with opened(folder, INT8 | solo) as runtime:
        want = [(await runtime.generate(request)).logprobs for request in requests]
    mixed = {"composition.mixed_prefill": True, "composition.mixed_token_budget": 23}
    async with opened(folder, INT8 | DIRECT | mixed) as runtime:
        await runtime.mount_adapter("tuned", write_adapter(tmp_path, folder, 0)[0])
        others = [Request(prompt=[5], max_tokens=8, ignore_eos=True, adapter="tuned")]
        results = await asyncio.gather(*map(runtime.generate, requests + others))
    assert [result.logprobs for result in results[:3]] == want


@pytest.mark.parametrize(
    ("changes", "settings", "complaint"),
    [
        ({"bits": 8}, {"quantize": 4}, "quantize can't be 4: .* already has weights of 8 bits"),
        (
            {"hidden_size": 48, "intermediate_size": 48, "head_dim": 12},
            {"quantize": 8},
            "quantize can't be 8: no layer's input is a multiple of 64",
        ),
        ({}, {"activations": "int8"}, "such as model.quantize makes" if ON_CPU else "for a CPU"),
        (
            {"bits": 4},
            {"activations": "int8", "dtype": "bfloat16"},
            "needs model.dtype" if ON_CPU else "for a CPU",
        ),
        ({}, {"quantize": 3}, "model.quantize"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, changes, settings, complaint):
    with pytest.raises(ConfigError, match=complaint), driving(tiny(**changes), {"model": settings}):
        pass


@needs_cpu
@pytest.mark.parametrize(
    ("bits", "settings", "hints"),
    [(4, {}, 1), (4, {"model.activations": "float"}, 0), (None, {}, 0)],
)
def test_a_quantised_checkpoint_gets_a_hint(tiny, caplog, bits, settings, hints):
    with (
        caplog.at_level(logging.INFO, "stepfuse"),
        driving(tiny(bits=bits) if bits else tiny(), settings),
    ):
        assert caplog.text.count('model.activations = "int8"') == hints


@needs_cpu
def test_each_setting_has_its_own_prefixes_on_disk_and_its_own_checkpoints(tiny, tmp_path):
    def run(**settings):
        with driving(tiny(), {"model": settings, "memory.prefix_cache_dir": tmp_path}) as driver:
            driver.generate(PROMPT, 1)
            return driver.info.fingerprint, driver.last.cached

    kinds = [{}, {"quantize": 4}, {"quantize": 8}, {"quantize": 4, "activations": "float"}]
    fingerprints, cached = zip(*(run(**settings) for settings in kinds), strict=True)
    assert (len({*fingerprints}), cached) == (4, (0, 0, 0, 0))
    assert run(activations="float") == (fingerprints[0], 399)
    assert run(quantize=4, activations="int8") == (fingerprints[1], 399)
