"""Masks that are computed together equal those computed alone, and a slow grammar leaves."""

import asyncio
import time
from itertools import count
from types import SimpleNamespace

import pytest

from stepfuse import Request
from stepfuse.actors.grammar import compiler, mask_pool, matcher, pace
from stepfuse.actors.grammar.state import GrammarState
from support.serving import assert_same, opened

pytestmark = pytest.mark.anyio
GRAMMARS = [
    {"type": "array", "items": {"type": "string", "maxLength": 5}, "minItems": 30},
    {"type": "array", "items": {"type": "integer", "maximum": 99}, "minItems": 30},
    {"enum": ["a river", "a sea"]},
]
REQUESTS = [
    Request(prompt="a", grammar=GRAMMARS[seed % 3], seed=seed, max_tokens=40) for seed in range(12)
]


@pytest.fixture
def calls(monkeypatch):
    """Gives any machine a pool that takes grammars after two masks. Lists its calls' sizes."""
    sizes, fill = [], mask_pool.fill_next_token_bitmask_par

    def counting(executor, matchers, masks):
        sizes.append(len(matchers))
        fill(executor, matchers, masks)

    monkeypatch.setattr(mask_pool, "fill_next_token_bitmask_par", counting)
    monkeypatch.setattr(compiler, "THREADS", 2)
    monkeypatch.setattr(GrammarState, "masked_burst", lambda _: None)
    for name, value in {"QUICK_RUN": 0, "POOLED_RUN": 1.9, "QUICK_SECONDS": 9}.items():
        monkeypatch.setattr(pace, name, value)
    monkeypatch.setattr(pace, "VERY_SLOW_SECONDS", 9)
    return sizes


@pytest.mark.parametrize("size", [1024, 1031])
async def test_pooled_masks_give_the_same_tokens(tiny, calls, size):
    async with opened(tiny(vocab_size=size)) as runtime:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pace, "POOLED_RUN", 10**9)
            want = [await runtime.generate(request) for request in REQUESTS]
        assert not calls
        got = await asyncio.gather(*map(runtime.generate, REQUESTS))
    assert max(calls) >= 4
    for pair in zip(got, want, strict=True):
        assert_same(*pair)


async def test_forced_text_does_not_queue_for_the_pool(tiny, calls):
    text = "The river runs down to the harbour, and the boats wait"
    async with opened(tiny()) as runtime:
        got = await runtime.generate(Request(prompt="a", grammar={"const": text}, max_tokens=80))
    assert (got.parsed, calls) == (text, [])
    assert len(got.tokens) > 8


async def test_after_a_slow_call_a_grammar_must_earn_its_place_again(tiny, calls, monkeypatch):
    fill = mask_pool.fill_next_token_bitmask_par
    monkeypatch.setattr(
        mask_pool, "fill_next_token_bitmask_par", lambda *given: time.sleep(0.02) or fill(*given)
    )
    monkeypatch.setattr(pace, "VERY_SLOW_SECONDS", 0.01)
    monkeypatch.setattr(pace, "POOLED_RUN", 14.9)
    async with opened(tiny()) as runtime:
        assert len((await runtime.generate(REQUESTS[0])).tokens) == 40
    assert calls == [1, 1]


async def compiled_regex(folder):
    async with opened(folder) as runtime:
        grammars = compiler.Compiler(runtime.model_info.vocabulary, runtime.config.grammar)
        return await grammars.compile(compiler.Grammar("regex", "[ac]+b", "grammar"))


async def test_a_cancelled_row_leaves_the_others_their_masks(tiny, calls):
    compiled = await compiled_regex(tiny())
    for _ in range(2):
        compiled.pace.note_mask(0)
    gone, kept = (asyncio.create_task(matcher.Matcher(compiled).mask()) for _ in range(2))
    await asyncio.sleep(0)
    gone.cancel()
    assert (await kept).rstrip(b"\0") == compiled.first.rstrip(b"\0")
    assert calls == [1]


@pytest.mark.parametrize(
    ("wall", "thread", "quick"), [(1e-4, 0.01, True), (0.01, 1e-4, True), (0.01, 0.01, False)]
)
async def test_a_mask_is_slow_only_by_both_clocks(tiny, monkeypatch, wall, thread, quick):
    compiled = await compiled_regex(tiny())
    clocks = {"monotonic": count(0, wall).__next__, "thread_time": count(0, thread).__next__}
    monkeypatch.setattr(matcher, "time", SimpleNamespace(**clocks))
    for _ in range(pace.QUICK_RUN):
        await matcher.Matcher(compiled).mask()
    assert compiled.pace.is_quick == quick


@pytest.mark.parametrize(
    ("seconds", "may_pool"),
    [([1e-4] * 9 + [0.005], True), ([1e-4, 0.005], False), ([1e-4] * 499 + [0.05], False)],
)
def test_the_pool_takes_a_grammar_that_is_quick_on_average(seconds, may_pool):
    own = pace.MaskPace()
    for each in seconds * (1000 // len(seconds)) + [0] * 100:
        own.note_mask(each)
    assert own.may_pool == may_pool


async def test_a_grammar_gets_a_lexer_for_each_row_that_uses_it_at_once(tiny, calls, monkeypatch):
    monkeypatch.setattr(compiler, "_QUICK_BUILD_SECONDS", 60)
    async with opened(tiny()) as runtime:
        grammars = compiler.Compiler(runtime.model_info.vocabulary, runtime.config.grammar)
    grammar, counts, rows = compiler.Grammar("regex", "[ac]+b", "grammar"), [], []
    for stays in [False] * 3 + [True] * 6:
        counts.append(len((compiled := await grammars.compile(grammar)).parsers))
        rows += [matcher.Matcher(compiled)] * stays
    assert counts == [1, 1, 1, 1, 1, 2, 3, 4, 4]
    assert len({id(matcher.Matcher(compiled) and compiled.parsers[0]) for _ in range(4)}) == 4


async def test_a_request_does_not_fail_with_a_further_build(tiny, calls, monkeypatch):
    async with opened(tiny()) as runtime:
        grammars = compiler.Compiler(runtime.model_info.vocabulary, runtime.config.grammar)
    compiled = await grammars.compile(grammar := compiler.Grammar("regex", "[ac]+b", "grammar"))
    compiled.most_builds, rows = 4, [matcher.Matcher(compiled) for _ in range(2)]
    monkeypatch.setattr(compiler, "_source", lambda *_: 1 / 0)
    assert await grammars.compile(grammar) is compiled
    assert (compiled.builds, len(compiled.parsers)) == (len(rows), 1)
