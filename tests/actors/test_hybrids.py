"""Models with recurrent state or their own caches, behind the same actors."""

import asyncio

import pytest
from msgspec.structs import replace

from stepfuse import Request
from support.engines import ON_CPU
from support.serving import assert_same, evictions_of, opened

pytestmark = pytest.mark.anyio
SCHEMA = {"type": "array", "items": {"enum": ["the morning tide", "the river"]}, "minItems": 4}
SYSTEM = {"role": "system", "content": "The boats wait there for the morning tide. " * 6}
# On a Linux CPU, the rows outgrow these budgets. Other devices take the largest.
TIGHT = {"mamba": "1500kB", "latent": "250kB", "own caches": "150kB"}


@pytest.mark.parametrize("kind", ["mamba", "latent", "own caches"])
@pytest.mark.parametrize("tight", [False, True], ids=["ample", "tight"])
async def test_grammars_speculation_and_checkpoints_change_nothing(tiny, kind, tight):
    budget = TIGHT[kind if ON_CPU else "mamba"] if tight else None
    common = {"prompt": "The river runs down to the harbour", "max_tokens": 40, "logprobs": 1}
    kinds = [{"n": 2}, {"grammar": SCHEMA}, {"logit_bias": {70: 20, 71: 20}}, {"temperature": 0}]
    requests = [Request(seed=seed, **common, **fields) for seed, fields in enumerate(kinds)]
    async with opened(
        tiny(kind), {"composition.max_rows": 1, "memory.prefix_cache": False}
    ) as runtime:
        want = [await runtime.generate(request) for request in requests]
    composition = {"preset": "auto", "draft": {"model": tiny(kind, blur=0.1)}}
    async with opened(
        tiny(kind), {"composition": composition, "memory.kv_budget": budget}
    ) as runtime:
        evictions = evictions_of(runtime)
        got = await asyncio.gather(*map(runtime.generate, requests))
        async with runtime.stream(requests[1]) as events:
            await anext(events), await anext(events)
        async with runtime.resume(events.checkpoint()) as events:
            assert_same(await events.result(), want[1])
        assert runtime.capabilities["packed"] == (kind != "own caches")
        if tight and ON_CPU:
            assert evictions or runtime.batch.stats.preemptions, "the budget is not tight"
    for pair in zip(got, want, strict=True):
        assert_same(*pair)
    assert 0 < sum(r.usage.accepted_tokens for r in got) < sum(r.usage.proposed_tokens for r in got)


async def test_state_is_reused_at_message_borders(tiny):
    def chat(*texts):
        turns = [
            {"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)
        ]
        return Request(messages=[SYSTEM, *turns], max_tokens=6, seed=0, logprobs=0, ignore_eos=True)

    requests = [
        chat("Bread?"),
        chat("Rain?"),
        chat("Bread?", "An edited reply.", "And?"),
        chat("Bread?"),
        chat("Bread?", "An edited reply.", "Or else?"),
    ]
    async with opened(tiny("hybrid"), {"memory.prefix_cache": False}) as runtime:
        want = [await runtime.generate(request) for request in requests]
        form, vocabulary = runtime.model_info.chat, runtime.model_info.vocabulary
        first = vocabulary.encode(form.render(requests[0].messages).prompt)
        third = vocabulary.encode(form.render(requests[2].messages).prompt)
    reply_end = [at for at, token in enumerate(third, 1) if token in vocabulary.eos][2]
    system_end = first.index(min(vocabulary.eos)) + 1
    async with opened(tiny("hybrid")) as runtime:
        got = [await runtime.generate(request) for request in requests]
        tokens = runtime.batch.stats.forward_tokens
        await runtime.generate(replace(chat("A new question, with three choices?"), n=3))
        assert runtime.batch.stats.forward_tokens - tokens < 70
    for pair in zip(got, want, strict=True):
        assert_same(*pair)
    repeat = len(first) - 1
    assert [r.usage.cached_tokens for r in got] == [0, system_end, repeat, repeat, reply_end]
