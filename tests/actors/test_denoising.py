import json
import math
from functools import cache

import anyio
import jsonschema
import mlx.core as mx
import numpy as np
import pytest
from msgspec.structs import replace

from stepfuse import ConfigError, Delta, Request, RequestError
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.models.stored import StoredModel
from support.engines import PAGED, needs_cuda
from support.families import tool
from support.models import MASK, tokens_for
from support.serving import assert_same, opened, until

pytestmark = pytest.mark.anyio

KINDS = ["llada", "modernbert"]
SMALL = {"denoising.block_length": 8, "denoising.threshold": 0.05}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}


def plain(length=21, **fields):
    defaults = {"max_tokens": 20, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    return Request(**{"prompt": tokens_for(length, length)} | defaults | fields)


def mixed():
    return [
        plain(),
        plain(3, temperature=1, seed=1, n=2, denoising={"block_length": 5}),
        plain(150, presence_penalty=1, repetition_penalty=1.3, denoising={"max_steps": 3}),
        plain(16, suffix=" and the boats wait", max_tokens=11),
        plain(9, grammar=SCHEMA, ignore_eos=None, max_tokens=48, temperature=1, seed=2),
        plain(40, denoising={"threshold": 1}, logprobs=None, max_tokens=6),
    ]


@cache
def reference(folder):
    from mlx_vlm.models import llada2_moe

    config = llada2_moe.ModelConfig.from_dict(json.loads((folder / "config.json").read_text()))
    model = llada2_moe.Model(config)
    model.load_weights(str(folder / "model.safetensors"))
    return model.language_model


def logprobs_of(logits):
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))


@pytest.mark.parametrize("threshold", [0.0, 0.04, 0.08, 0.95])
async def test_greedy_output_equals_mlx_vlm_s(tiny, threshold):
    folder, steps = tiny("llada"), 0
    async with opened(folder, SMALL | {"denoising.threshold": threshold}) as runtime:
        for length in (5, 16, 21):
            got = await runtime.generate(plain(length))
            want = reference(folder).generate(
                mx.array([tokens_for(length, length)]),
                block_length=8,
                gen_length=20,
                threshold=threshold,
                eos_id=-1,
            )
            assert list(got.tokens) == want[0].tolist()
            steps += got.usage.steps
    assert {0.0: steps == 11, 0.95: steps >= 60}.get(threshold, 11 < steps < 66)


async def test_logprobs_are_those_at_the_time_of_revealing(tiny):
    """With one step a block, each token's is from the block with all of its masks."""
    folder, request = (
        tiny("llada"),
        plain(21, max_tokens=11, denoising={"max_steps": 1}, logprobs=5),
    )
    async with opened(folder, SMALL) as runtime:
        got = await runtime.generate(request)
    assert got.usage.steps == 2
    text = [*request.prompt, *got.tokens]
    for start, end in ((21, 24), (24, 32)):
        blocks = mx.arange(end) // 8
        tokens = mx.array([text[:start] + [MASK] * (end - start)])
        visible = (blocks[:, None] >= blocks)[None, None]
        want = logprobs_of(reference(folder)(tokens, mask=visible).logits[0])
        for at, entry in enumerate(got.logprobs[start - 21 : end - 21], start):
            for each in (entry, *entry.top):
                assert each.logprob == pytest.approx(want[at, each.token], abs=1e-3)


async def test_weights_load_in_their_publisher_s_layout_too(tiny, tmp_path):
    folder, weights = tiny("llada"), {}
    for file in folder.glob("*.json"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    for name, weight in mx.load(str(folder / "model.safetensors")).items():
        name = name.removeprefix("language_model.")
        if "switch_mlp" in name:
            weights |= {name.replace("switch_mlp", f"experts.{e}"): w for e, w in enumerate(weight)}
        else:  # a shift changes no choice of experts, even if it makes their scores negative
            weights[name] = weight - 5 * name.endswith("expert_bias")
    mx.save_safetensors(str(tmp_path / "model.safetensors"), weights)
    async with opened(folder, SMALL) as one, opened(tmp_path, SMALL) as other:
        assert_same(await other.generate(plain()), await one.generate(plain()))


@pytest.mark.parametrize("length", [20, 700])
async def test_a_bidirectional_model_sees_the_whole_gap_and_the_suffix(tiny, length):
    folder = tiny("modernbert")
    request = plain(length, suffix=" the tide", max_tokens=12, denoising={"max_steps": 1})
    async with opened(folder, SMALL) as runtime:
        got = await runtime.generate(request)
        suffix = runtime.model_info.vocabulary.encode(request.suffix)
        await until(lambda: not runtime.batch.stats.rows)
        assert runtime.batch.stats.kv_bytes == 0
    model = StoredModel(folder, "float32", current_backend()).module
    for start, end in ((0, 8), (8, 12)):
        text = [*request.prompt, *got.tokens[:start], *[MASK] * (12 - start), *suffix]
        want = logprobs_of(model(mx.array([text]))[0])[length + start : length + end]
        assert list(got.tokens[start:end]) == want.argmax(axis=1).tolist()
        assert [e.logprob for e in got.logprobs[start:end]] == pytest.approx(want.max(1), abs=1e-3)


@pytest.fixture(scope="module")
async def solo(tiny):
    """For each kind, the replies to `mixed` one at a time and with no prefix cache."""
    settings, replies = SMALL | {"memory.prefix_cache": False, "composition.max_rows": 1}, {}
    for kind in KINDS:
        async with opened(tiny(kind), settings) as runtime:
            replies[kind] = [await runtime.generate(request) for request in mixed()]
    return replies


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llada", {"composition.mixed_prefill": True, "composition.mixed_token_budget": 12}),
        ("llada", PAGED | {"composition.max_rows": 3}),
        ("llada", PAGED | {"memory.kv_budget": 450_000}),
        ("modernbert", {}),
        ("modernbert", PAGED),
    ],
)
async def test_batched_and_cached_equal_solo_and_uncached(tiny, solo, kind, settings):
    requests, want, got = mixed(), solo[kind], {}

    async def run(at):
        got[at] = await runtime.generate(requests[at])

    async with opened(tiny(kind), SMALL | settings) as runtime:
        assert runtime.capabilities["grouped_methods"] == ["denoising"]
        for _ in range(2):
            async with anyio.create_task_group() as tasks:
                for at in range(len(requests)):
                    tasks.start_soon(run, at)
            for at, result in got.items():
                assert_same(result, want[at])
        load = runtime.batch.stats
    assert load.forward_rows > 1.5 * load.forwards
    if "memory.kv_budget" not in settings:
        assert got[2].usage.cached_tokens == (144 if kind == "llada" else 0)


@pytest.mark.usefixtures("short_hits")
async def test_a_prefix_hit_ends_at_a_block_s_border_and_covers_generated_blocks(tiny):
    async with opened(tiny("llada"), SMALL | {"memory.prefix_cache": False}) as runtime:
        first = await runtime.generate(plain(21))
        text = [*plain(21).prompt, *first.tokens]
        later = [
            plain(prompt=text),
            plain(prompt=[*text[:13], *tokens_for(0, 9)]),
            plain(prompt=text, denoising={"block_length": 4}),
        ]
        want = [await runtime.generate(request) for request in later]
    async with opened(tiny("llada"), SMALL) as runtime:
        await runtime.generate(plain(21))
        for request, expected, cached in zip(later, want, (40, 8, 0), strict=True):
            assert_same(got := await runtime.generate(request), expected)
            assert got.usage.cached_tokens == cached


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [1, 3, 8])
async def test_no_block_takes_more_than_max_steps(tiny, kind, steps):
    async with opened(tiny(kind), SMALL | {"denoising.threshold": 1}) as runtime:
        got = await runtime.generate(plain(16, max_tokens=16, denoising={"max_steps": steps}))
    assert (len(got.tokens), got.usage.steps) == (16, 2 * steps)


@pytest.mark.parametrize("kind", KINDS)
async def test_text_streams_as_it_becomes_final_and_ends_on_a_stop_or_a_close(tiny, kind):
    request = plain(16, max_tokens=24, temperature=1, seed=3, logit_bias={MASK: 100})
    async with opened(tiny(kind), SMALL) as runtime:
        async with runtime.stream(request) as events:
            sizes = [len(e.tokens) async for e in events if isinstance(e, Delta)]
            whole = await events.result()
        assert sum(sizes) == 24
        assert len(sizes) > 3
        assert MASK not in whole.tokens
        assert (await runtime.generate(replace(request, seed=4))).tokens != whole.tokens

        stop = next(c for c in whole.text[12:] if c.isalpha() and c not in whole.text[:12])
        stopped = await runtime.generate(replace(request, stop=stop))
        assert (stopped.text, stopped.finish_reason) == (whole.text.partition(stop)[0], "stop")

        async with runtime.stream(replace(request, max_tokens=400)) as events:
            await anext(events)
        await until(lambda: not runtime.batch.stats.rows)
        assert events.usage.completion_tokens < 100


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("jump", [False, True])
async def test_grammars_hold_and_forced_spans_are_jumped(tiny, kind, jump):
    async with opened(tiny(kind), SMALL | {"composition.grammar_jump": jump}) as runtime:
        for seed in range(6):
            request = plain(9, grammar=SCHEMA, ignore_eos=None, max_tokens=64, temperature=1)
            request = replace(request, seed=seed, denoising={"threshold": seed % 2})
            scored = await runtime.generate(request)
            got = await runtime.generate(replace(request, logprobs=None))
            jsonschema.validate(got.parsed, SCHEMA)
            assert scored.tokens == got.tokens == tuple(e.token for e in scored.logprobs)
            assert all(-math.inf < e.logprob < 0 for e in scored.logprobs)
            assert (got.usage.forced_tokens > 4) == jump
            if seed % 2:
                assert got.usage.steps == len(got.tokens) - got.usage.forced_tokens
        call = Request(
            messages=[{"role": "user", "content": "Go"}],
            tools=[tool("go", far={"type": "boolean"})],
            tool_choice={"type": "function", "function": {"name": "go"}},
            max_tokens=96,
        )
        (made,) = (await runtime.generate(call)).tool_calls
        assert json.loads(made.arguments)["far"] in (True, False)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_checkpoint_after_any_token_resumes_to_the_same_reply(tiny, kind):
    async with opened(tiny(kind), SMALL | {"composition.grammar_jump": True}) as runtime:
        for request in (mixed()[at] for at in (0, 3, 4)):
            async with runtime.stream_together([request], one_token_deltas=True) as events:
                checkpoints = [json.dumps(events.checkpoint()) async for _ in events]
                want = await events.result()
            assert len(checkpoints) > len(want.tokens)
            for checkpoint in checkpoints:
                async with runtime.resume(checkpoint) as events:
                    assert_same(await events.result(), want)


@pytest.mark.parametrize(
    ("kind", "field", "value", "param"),
    [
        ("llada", "prediction", "text", "prediction"),
        ("llada", "propose", lambda *_: [], "propose"),
        ("modernbert", "prompt_logprobs", True, "prompt_logprobs"),
        ("llada", "denoising", {"threshold": 2}, "denoising.threshold"),
        ("llada", "denoising", {"block_length": 129}, "denoising.block_length"),
        ("llada", "denoising", {"steps": 2}, "denoising"),
        ("modernbert", "suffix", "a b " * 40, "suffix"),
        ("llama", "suffix", ".", "suffix"),
        ("llama", "denoising", {"threshold": 0.5}, "denoising"),
    ],
)
async def test_what_the_method_has_no_use_for_is_refused(tiny, kind, field, value, param):
    async with opened(tiny(kind), {"model.max_context": 64}) as runtime:
        with pytest.raises(RequestError) as refused:
            await runtime.generate(plain(**{field: value}))
    assert refused.value.param.startswith(param)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("llada", "composition.draft.model", "llama"),
        ("llama", "composition.draft.model", "llada"),
        ("llada", "composition.echo", True),
        ("llada", "composition.grammar_proposals", True),
        ("llada", "composition.compiled_decode", True),
        pytest.param("llada", "composition.paged_kv.direct", True, marks=needs_cuda),
        ("modernbert", "composition.kv.override", 8),
        ("llama", "denoising.threshold", 0.5),
    ],
)
async def test_a_setting_with_no_meaning_is_refused_at_load(tiny, kind, name, value):
    table = name.rpartition(".")[0] if name.count(".") > 1 or "denoising" in name else name
    with pytest.raises(ConfigError, match=table):
        async with opened(tiny(kind), {name: tiny(value) if "draft" in name else value}):
            pass


async def test_a_reply_may_fill_the_context(tiny):
    async with opened(tiny("llada"), SMALL | {"model.max_context": 30}) as runtime:
        assert len((await runtime.generate(plain(max_tokens=None))).tokens) == 9
