"""Each proposal source, alone and together, gives the plain run's tokens in fewer steps."""

import asyncio
from itertools import repeat

import numpy as np
import pytest
from msgspec.structs import replace

from stepfuse import ConfigError, GenerationError, Request
from stepfuse.actors.proposers.acceptance import best_offer
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.engine.messages import Costs
from support.engines import PAGED
from support.models import EOS, stock_logprobs, tokens_for
from support.serving import assert_same, opened

pytestmark = pytest.mark.anyio
SCHEMA = {
    "type": "object",
    "properties": {
        "the river": {"type": "string", "maxLength": 20},
        "the boats": {"type": "array", "items": {"enum": ["morning", "tide"]}, "maxItems": 6},
    },
    "required": ["the river", "the boats"],
    "additionalProperties": False,
}
FEW = dict.fromkeys(range(70, 73), 20.0)  # so few tokens that text repeats itself
REQUESTS = [
    Request(prompt=tokens_for(at, length), seed=at, logprobs=2, **{"max_tokens": 40} | fields)
    for at, (length, fields) in enumerate(
        [
            (5, {"temperature": 0}),
            (300, {"top_p": 0.9, "n": 2}),
            (9, {"logit_bias": FEW, "temperature": 0.2, "max_tokens": 90}),
            (9, {"logit_bias": FEW, "frequency_penalty": 1.0, "repetition_penalty": 1.1}),
            (20, {"grammar": SCHEMA, "max_tokens": 90}),
            (20, {"logit_bias": {EOS: 4.5}}),
            (20, {"stop": ["r", "ll"], "prompt_logprobs": True}),
            (3, {"max_tokens": 2}),
        ]
    )
]
CHEAP = Costs(fixed=1.0, per_token=0.001, draft_fixed=0.01, draft_per_token=0.0)


@pytest.fixture
def costs(monkeypatch):
    """Replaces the measured costs, which depend on the machine."""

    def fix(fixed):
        monkeypatch.setattr(Engine, "_costs", lambda _: fixed)

    fix(CHEAP)
    return fix


@pytest.fixture(scope="module", params=["llama", "gemma3"])
async def plain(request, tiny):
    async with opened(tiny(request.param), {"composition.max_rows": 1}) as runtime:
        return request.param, [await runtime.generate(each) for each in REQUESTS]


def knowing(request, result, wrong_every):
    """A source that knows the first choice's reply, and gets some of it wrong."""
    whole = [*request.prompt, *result.tokens, EOS]

    async def propose(tokens, limit):
        ahead = range(len(tokens), min(len(tokens) + limit, len(whole)))
        return [whole[at] + (at % wrong_every == 0) for at in ahead]

    return propose


@pytest.mark.parametrize("layout", [{}, PAGED], ids=["unpaged", "paged"])
@pytest.mark.parametrize("proposers", ["draft", "echo", "prediction", "custom", "all"])
@pytest.mark.usefixtures("costs")
async def test_speculation_changes_nothing(tiny, plain, proposers, layout):
    kind, want = plain
    on = {name: proposers in (name, "all") for name in ("draft", "echo", "prediction", "custom")}
    composition = {"echo": on["echo"], "mixed_prefill": True}
    if on["draft"]:
        composition["draft"] = {"model": tiny(kind, blur=0.1), "adaptive": proposers == "all"}
    if proposers == "all":
        composition |= {"grammar_jump": True, "grammar_proposals": True}
    requests = []
    for at, (request, result) in enumerate(zip(REQUESTS, want, strict=True)):
        if on["prediction"] and (proposers != "all" or at % 3 == 0):
            request = replace(request, prediction=result.text[:20] + "?" + result.text[23:])
        if on["custom"] and (proposers != "all" or at % 3 == 1):
            request = replace(request, propose=knowing(request, result, 4))
        requests.append(request)
    async with opened(tiny(kind), {"composition": composition} | layout) as runtime:
        got = await asyncio.gather(*map(runtime.generate, requests))
        load, capabilities = runtime.batch.stats, runtime.capabilities
        by_source = runtime.batch.metrics.proposed
    assert {name: by_source[name] > 0 for name in on} == on
    for pair in zip(got, want, strict=True):
        assert_same(*pair)
    proposed, accepted, steps, tokens = (
        sum(getattr(result.usage, name) for result in got)
        for name in ("proposed_tokens", "accepted_tokens", "steps", "completion_tokens")
    )
    assert 20 < accepted < proposed
    assert steps <= tokens - accepted + len(got)
    assert load.forward_rows > 2 * load.forwards, "speculating rows should share forwards"
    assert ("speculative" in capabilities["grouped_methods"]) == on["draft"]
    assert capabilities["shared_speculative_echo"] == on["echo"]


async def test_speculated_samples_follow_the_models_distribution(tiny):
    prompt, allowed = tokens_for(0, 6), [70, 71, 72]
    settings = {"composition": {"max_rows": 128, "draft": {"model": tiny(blur=0.6)}}}
    counts = np.zeros((3, 3, 3))
    async with opened(tiny(), settings) as runtime:
        for seed in range(12):
            bias = dict.fromkeys(allowed, 60)
            request = Request(
                prompt=prompt, n=128, seed=seed, max_tokens=4, logit_bias=bias, temperature=2
            )
            result = await runtime.generate(request)
            assert 0 < result.usage.accepted_tokens < result.usage.proposed_tokens
            for choice in result.choices:
                counts[tuple(allowed.index(token) for token in choice.tokens[:3])] += 1
    want = np.zeros_like(counts)
    for path in np.ndindex(3, 3, 3):
        tokens = [allowed[at] for at in path]
        odds = np.exp(stock_logprobs(tiny(), prompt + tokens[:2])[-3:, allowed] / 2)
        want[path] = counts.sum() * np.prod(odds[range(3), path] / odds.sum(axis=1))
    assert ((counts - want) ** 2 / want).sum() < 54.05  # chi-square with 26 degrees, at 0.001


async def test_a_prediction_finds_its_place_after_each_edit(tiny):
    async with opened(tiny()) as runtime:
        vocabulary = runtime.model_info.vocabulary
        # Tokens that neither merge with their neighbours nor change when they are encoded again.
        words = [
            t for t, data in enumerate(vocabulary.bytes) if data[:1] == b" " and data[1:].isalpha()
        ]
        words = [t for t in words if vocabulary.encode(vocabulary.decode([t])) == [t]]
        request = Request(prompt="a", seed=0, max_tokens=400, logit_bias=dict.fromkeys(words, 50))
        want = await runtime.generate(request)
        tokens = want.tokens
        edited = [
            *tokens[:60],
            *tokens[63:150],
            *words[:30],
            *tokens[150:260],
            *words[:2],
            *tokens[262:],
        ]
        got = await runtime.generate(replace(request, prediction=vocabulary.decode(edited)))
        wrong = await runtime.generate(replace(request, prediction=vocabulary.decode(tokens[::-1])))
    assert_same(got, want)
    assert got.usage.steps <= 400 // 64 + 3 * 5
    assert got.usage.accepted_prediction_tokens == got.usage.accepted_tokens >= 375
    assert got.usage.rejected_prediction_tokens > 0
    assert_same(wrong, want)
    assert wrong.usage.rejected_prediction_tokens < 150, "a useless prediction should be dropped"


async def test_adaptive_drafting_backs_off_probes_and_follows_the_load(tiny, costs):
    request = Request(prompt="a", seed=0, max_tokens=400, ignore_eos=True, temperature=0.3)

    async def usage(drafter):
        draft = {"model": drafter, "num_draft_tokens": 6, "adaptive": True}
        async with opened(tiny(), {"composition.draft": draft}) as runtime:
            await runtime.generate(replace(request, max_tokens=2))
            return (await runtime.generate(request)).usage

    costs(Costs(fixed=1.0, per_token=0.1, draft_fixed=0.1, draft_per_token=0.01))
    assert (await usage(tiny())).steps < 400 / 6
    assert 12 < (await usage(tiny(seed=1))).proposed_tokens < 40
    costs(Costs(rows=64, fixed=1.0, per_token=0.1, draft_fixed=0.1, draft_per_token=0.01))
    assert (await usage(tiny())).proposed_tokens == 0


async def test_echo_backs_off_where_repeats_dont_last(tiny, costs):
    costs(Costs(fixed=1.0, per_token=0.4))
    request = Request(prompt="a", seed=0, max_tokens=400, temperature=5)
    async with opened(tiny(), {"composition.echo": True}) as runtime:
        result = await runtime.generate(
            replace(request, logit_bias=dict.fromkeys(range(70, 76), 100))
        )
        assert result.usage.proposed_tokens < 80  # of some 300 that repeat three tokens
        result = await runtime.generate(replace(request, logit_bias={70: 100}))
        assert result.usage.steps < 40


def test_the_best_count_falls_with_the_odds_and_the_load():
    def count(chance, rows):
        return best_offer(repeat(chance, 64), Costs(rows=rows, fixed=1.0, per_token=0.1)).tokens

    assert count(0.99, 1) > count(0.8, 1) > count(0.8, 8) > count(0.8, 64) == count(0.1, 1) == 0


def test_a_row_proposes_less_where_that_makes_a_whole_batch_wait():
    def count(chance, rows, stall=0.1, source="sporadic"):
        costs = Costs(rows=rows, fixed=1.0, per_token=0.001, stall=stall)
        return best_offer(repeat(chance, 64), costs, source).tokens

    assert count(0.4, 1)
    assert not count(0.4, 32)
    assert count(0.4, 32, stall=0)
    assert count(0.4, 32, source="steady"), "rows that all propose share the wait"
    assert count(0.97, 32), "a long repeat makes up for it"


@pytest.mark.parametrize("width", [480, 576])
async def test_a_drafter_may_be_padded_differently(tiny, width):
    request = Request(prompt="a", seed=0, max_tokens=30, logit_bias={499: 4}, presence_penalty=0.1)
    async with opened(tiny()) as runtime:
        want = await runtime.generate(request)
    async with opened(tiny(), {"composition.draft.model": tiny(vocab_size=width)}) as runtime:
        assert_same(await runtime.generate(request), want)
        assert (await runtime.generate(replace(request, grammar=SCHEMA))).usage.proposed_tokens


async def test_a_drafter_with_another_vocabulary_is_refused(tiny):
    with pytest.raises(ConfigError, match="another vocabulary: token 3 is"):
        async with opened(tiny(), {"composition.draft.model": tiny(spm=True)}):
            pass


async def test_a_faulty_source_fails_only_its_request(tiny):
    request = Request(prompt="a", seed=0, max_tokens=5)
    async with opened(tiny()) as runtime:
        for source, complaint in ((lambda *_: [500], "not a token id"), (lambda *_: 1 / 0, "Zero")):
            with pytest.raises(GenerationError, match=complaint):
                await runtime.generate(replace(request, propose=source))
        assert len((await runtime.generate(request)).tokens) == 5
