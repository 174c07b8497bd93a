"""Inside a grammar, a burst gives the very tokens of single steps, and takes few messages."""

import asyncio
from collections import Counter

import pytest

from stepfuse import GenerationError, Request
from stepfuse.actors.batch import RowChannel
from stepfuse.actors.grammar import mask_pool, matcher, pace
from stepfuse.actors.grammar.state import GrammarState
from stepfuse.runtime.engine.messages import Grant, Step
from support.dictation import ASK
from support.families import family, tool
from support.serving import assert_same, opened
from support.staging import allow_masked_bursts, cheap_proposals

pytestmark = pytest.mark.anyio
RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "harbour": {"type": "boolean"}},
    "required": ["name", "harbour"],
    "additionalProperties": False,
}
RECORDS = {"type": "array", "items": RECORD, "minItems": 3, "maxItems": 3}
LONG_JUMP = {"type": "array", "items": {"enum": ["x" * 40, "y" * 40]}, "minItems": 2}
FIELDS = [
    {"grammar": RECORDS},
    {"grammar": RECORDS, "n": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
    {"grammar": RECORDS, "stop": ["true}"], "min_tokens": 9},
    {"grammar": RECORDS, "stop_token_ids": [14]},
    {"grammar": RECORDS, "logprobs": 1},
    {"grammar": RECORDS, "fill": [{"after": '"name": "', "text": "Ada"}]},
    {"grammar": LONG_JUMP},
    {"tools": [tool("go", far=RECORD)], "tool_choice": "required"},
    *({"grammar": RECORDS, "max_tokens": most} for most in range(19, 27)),
]


@pytest.fixture
def sent(monkeypatch):
    """Any grammar may take bursts at once. Counts the messages that actors send."""
    counts, send = Counter(), RowChannel.send

    def counting(row, message):
        if isinstance(message, Step):
            counts["bursts" if message.next_masks else "steps"] += 1
        counts["revoked"] += isinstance(message, Grant) and not message.steps
        send(row, message)

    monkeypatch.setattr(RowChannel, "send", counting)
    cheap_proposals(monkeypatch)
    allow_masked_bursts(monkeypatch, after_steps=0)
    return counts


def requests_with(fields):
    return [Request(messages=ASK, seed=at, **{"max_tokens": 90} | f) for at, f in enumerate(fields)]


async def check(runtime, requests, sent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GrammarState, "masked_burst", lambda _: None)
        want = await asyncio.gather(*map(runtime.generate, requests))
    assert not sent["bursts"]
    sent["without"] = sent.pop("steps")
    got = await asyncio.gather(*map(runtime.generate, requests))
    for pair in zip(got, want, strict=True):
        assert_same(*pair)
    return got, want


@pytest.mark.parametrize("jumps", [False, True])
@pytest.mark.parametrize("kind", ["llama", "hybrid"])
async def test_the_tokens_are_those_of_single_steps(tiny, sent, kind, jumps):
    settings = {"composition": {"grammar_jump": jumps, "fill": True, "max_rows": 16}}
    async with opened(tiny(kind, **family("json_tools")), settings) as runtime:
        got, want = await check(runtime, requests_with(FIELDS), sent)
    assert {result.finish_reason for result in got} >= {"stop", "length"}
    assert sent["bursts"] + sent["steps"] < sent["without"] / 3
    forced = [sum(result.usage.forced_tokens for result in own) for own in (got, want)]
    assert forced[0] > 0.9 * forced[1] > 200 * jumps


@pytest.mark.parametrize("proposer", ["echo", "draft", "grammar_proposals"])
async def test_a_row_that_has_proposals_leaves_its_burst(tiny, sent, proposer):
    composition = {proposer: {"model": tiny()} if proposer == "draft" else True}
    async with opened(tiny(), {"composition": composition}) as runtime:
        got, want = await check(runtime, requests_with(FIELDS[:1] * 2), sent)
    accepted = [sum(result.usage.accepted_tokens for result in own) for own in (got, want)]
    assert accepted[0] > accepted[1] / 4 > 0
    assert bool(sent["revoked"]) == (proposer == "echo")


async def test_a_long_forced_text_is_left_to_the_actor(tiny, sent, monkeypatch):
    advance, jumps = matcher.BurstMasks.advance, []
    monkeypatch.setattr(
        matcher.BurstMasks, "advance", lambda *given: jumps.append(advance(*given)) or jumps[-1]
    )
    grammar = {"type": "string", "pattern": "^[0-9]{9}" + "x" * 300 + "$"}
    async with opened(tiny(), {"composition.grammar_jump": True}) as runtime:
        (got,), _ = await check(
            runtime, requests_with([{"grammar": grammar, "max_tokens": 400}]), sent
        )
    assert got.parsed.endswith("x" * 300)
    assert sum(map(len, filter(None, jumps))) < 50, "the actor jumps 256 at a time"
    assert len(jumps) > 2


@pytest.mark.parametrize("raises", [False, True])
async def test_a_grammar_that_fails_in_a_burst_fails_only_its_request(
    tiny, sent, monkeypatch, raises
):
    advance, calls, spoilt = matcher.BurstMasks.advance, Counter(), []
    masks = mask_pool.MaskPool.masks

    def raising(pool, parsers):
        if raises and any(parser in spoilt for parser in parsers):
            raise RuntimeError("broken")
        return masks(pool, parsers)

    def spoiling(source, *given):
        forced = advance(source, *given)
        calls[source] += 1
        if source is next(iter(calls)) and calls[source] == 5:
            source._parser.consume_token(10**6)
            spoilt.append(source._parser)
        return forced

    requests = requests_with(FIELDS[:1] * 3)
    async with opened(tiny()) as runtime:
        want, _ = await check(runtime, requests, sent)
        monkeypatch.setattr(matcher.BurstMasks, "advance", spoiling)
        monkeypatch.setattr(mask_pool.MaskPool, "masks", raising)
        got = await asyncio.gather(*map(runtime.generate, requests), return_exceptions=True)
    (error,) = (each for each in got if isinstance(each, GenerationError))
    assert "the grammar failed" in str(error)
    for pair in zip(got, want, strict=True):
        if pair[0] is not error:
            assert_same(*pair)


async def test_after_a_slow_call_a_grammar_takes_single_steps(tiny, sent, monkeypatch):
    requests = requests_with(FIELDS[:1])
    async with opened(tiny()) as runtime:
        want, _ = await check(runtime, requests, sent)
        fill = mask_pool.MaskPool.masks
        monkeypatch.setattr(pace, "POOLED_RUN", 1)
        monkeypatch.setattr(pace.MaskPace, "note_mask", lambda *_: None)
        monkeypatch.setattr(mask_pool.MaskPool, "masks", lambda *given: (fill(*given)[0], 61))
        sent.clear()
        assert_same(got := await runtime.generate(requests[0]), want[0])
    assert sent["bursts"] <= 1
    assert sent["steps"] >= len(got.tokens) - 3
