"""A burst gives the very tokens of single steps, whatever may change a row's mask on the way."""

import asyncio
import random
from collections import Counter

import anyio
import pytest
from msgspec.structs import replace

from stepfuse import Delta, Request
from stepfuse.actors.batch import RowChannel
from stepfuse.actors.buffer import BUFFER
from stepfuse.actors.grammar.masks import allows
from stepfuse.actors.grammar.state import GrammarState
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.engine.messages import Costs, Grant, Step
from support.dictation import ASK, Dictation
from support.engines import PAGED
from support.families import family, tool
from support.models import EOS, tokens_for
from support.serving import assert_same, engine_of, opened, until, wait_until
from support.staging import cheap_proposals

pytestmark = pytest.mark.anyio
TOOLS = [tool("now")]
POINT = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "additionalProperties": False}
THINKING = {"messages": ASK, "chat_template_kwargs": {"lead": "<think>\n"}}
FILL = [{"after": "e r", "text": "iver runs"}, {"after": "9", "text": " boats"}]
FEW = dict.fromkeys(range(70, 76), 20.0)  # so few tokens that text repeats itself
HALVES = ("<minimax:", "tool_call>")
TWO_TOKEN_MARKER = family("minimax_m2") | {"added": (*HALVES, "<think>", "</think>")}
WITH_FILL = {"composition": {"fill": True, "mixed_prefill": True}}


@pytest.fixture
def sent(monkeypatch):
    """Counts the bursts, extensions and revocations that actors send."""
    counts, send = Counter(), RowChannel.send

    def counting(row, message):
        if isinstance(message, Grant):
            counts["extended" if message.steps else "revoked"] += 1
        elif isinstance(message, Step):
            counts["bursts" if message.steps > 1 else "single"] += 1
        send(row, message)

    monkeypatch.setattr(RowChannel, "send", counting)
    cheap_proposals(monkeypatch)
    return counts


async def check(runtime, requests, sent):
    """Returns the results, which are the same with bursts as alone without them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GrammarState, "burst", lambda _: None)
        patch.setattr(GrammarState, "masked_burst", lambda _: None)
        want = [await runtime.generate(request) for request in requests]
    assert not sent["bursts"]
    sent.clear()
    got = await asyncio.gather(*map(runtime.generate, requests))
    for pair in zip(got, want, strict=True):
        assert_same(*pair)
    return got


def seeded(count, **fields):
    return [Request(seed=at, logprobs=1, **{"max_tokens": 70} | fields) for at in range(count)]


@pytest.mark.parametrize("kind", ["llama", "gemma3", "hybrid"])
async def test_free_text_takes_few_messages(tiny, sent, kind):
    requests = seeded(2, prompt=tokens_for(0, 9), ignore_eos=True, max_tokens=100, top_p=0.9)
    requests += seeded(3, prompt="The", logit_bias={EOS: 3}, min_tokens=20, frequency_penalty=0.5)
    requests += seeded(2, prompt="The", stop=["r "], stop_token_ids=[70], prompt_logprobs=True)
    async with opened(tiny(kind)) as runtime:
        got = await check(runtime, requests, sent)
    assert {result.finish_reason for result in got} == {"stop", "length"}
    assert sent["extended"]
    assert sent.total() < sum(len(result.tokens) for result in got) / 4


@pytest.mark.parametrize("grammar", [None, POINT], ids=["free", "grammar"])
async def test_reasoning_ends_at_its_budget(tiny, sent, grammar):
    async with opened(tiny(**family("json_tools"))) as runtime:
        (end,) = runtime.model_info.vocabulary.encode("</think>")
        fields = THINKING | {"grammar": grammar, "logit_bias": {EOS: -100, end: -100}}
        budgets = (1, 2, 17, BUFFER, BUFFER + 1, 50)
        requests = [seeded(1, max_reasoning_tokens=most, **fields)[0] for most in budgets]
        got = await check(runtime, requests, sent)
    closed_at = [result.tokens.index(end) for result in got]
    assert len({at - most for at, most in zip(closed_at, budgets, strict=True)}) == 1
    assert sent["bursts"]


async def test_fill_rules_fire_inside_a_burst(tiny, sent):
    async with opened(tiny(), WITH_FILL) as runtime:
        likely = {runtime.model_info.vocabulary.encode(text)[0]: 4 for text in "e r9"}
        requests = seeded(6, prompt="The", ignore_eos=True, fill=FILL, logit_bias=likely)
        got = await check(runtime, requests, sent)
    assert any("9 boats" in result.text for result in got)
    assert sent["bursts"] > len(got)


async def test_markers_of_several_tokens_are_found(tiny, sent):
    async with opened(tiny(**TWO_TOKEN_MARKER)) as runtime:
        encode = runtime.model_info.vocabulary.encode
        likely = {encode(half)[0]: 5.5 for half in HALVES} | {EOS: -100}
        got = await check(runtime, seeded(8, messages=ASK, tools=TOOLS, logit_bias=likely), sent)
    assert any(result.tool_calls and len(result.text) > 20 for result in got)
    assert any(HALVES[0] in result.text for result in got), "some should be false starts"
    assert sent["bursts"] > len(got)


@pytest.mark.parametrize("tokens", [family("json_tools"), TWO_TOKEN_MARKER], ids=["own", "spelt"])
async def test_no_token_but_those_that_end_a_burst_changes_the_mask(tiny, tokens):
    """It tries every token at each place in a reply."""
    async with opened(tiny(**tokens), WITH_FILL) as runtime:
        model, vocabulary = Dictation(runtime.model_info), runtime.model_info.vocabulary
        fields = {"tools": TOOLS, "fill": FILL, "min_tokens": 4, "max_reasoning_tokens": 9}
        rules = (await model.prepared(**fields)).rules
    checked = 0
    for text in (
        "<think>\na <b e r</think>\n\nThe e r9 <tool <minimax:x",
        "<think>abcdefghijklmn",
        "e <t",
    ):
        state = GrammarState(rules)
        for token in vocabulary.tokens_of(vocabulary.symbols_of(text)):
            mask, burst = await state.mask(), state.burst()
            for other in set(range(vocabulary.size)) - burst.until if burst else ():
                if allows(mask, other):
                    with state.trying():
                        state.advance(other)
                        assert (await state.mask(), state.filling) == (mask, False)
                        assert (state.burst() or burst).until <= burst.until
                    checked += 1
            state.advance(token if allows(mask, token) else await state.forced())
    assert checked > 5000


@pytest.mark.parametrize("proposer", ["echo", "draft", "prediction", "custom", "grammar"])
async def test_each_proposer_works_beside_rows_in_bursts(tiny, sent, proposer):
    folder = tiny(**family("json_tools"))
    own = {
        "echo": {"logit_bias": FEW, "max_tokens": 150},
        "prediction": {"logit_bias": FEW, "temperature": 0.3},
        "custom": {"logit_bias": FEW, "propose": lambda *_: [70]},
        "grammar": {"grammar": POINT | {"required": ["x"]}, "max_reasoning_tokens": 40},
    }.get(proposer, {})
    composition = {"echo": proposer == "echo", "grammar_proposals": proposer == "grammar"}
    composition |= {"draft": {"model": folder}} if proposer == "draft" else {}
    async with opened(folder, {"composition": composition} | PAGED) as runtime:
        requests = seeded(3, **THINKING | own)
        if proposer == "prediction":
            requests = [
                replace(each, prediction=(await runtime.generate(each)).reasoning)
                for each in requests
            ]
            sent.clear()
        got = await check(runtime, requests + seeded(2, prompt="The", ignore_eos=True), sent)
    assert sum(result.usage.proposed_tokens for result in got[:3])
    assert sent["bursts"]
    assert bool(sent["revoked"]) == (proposer == "echo")


async def test_a_slow_reader_gets_the_same_tokens_and_holds_its_row_back(tiny, sent):
    request, draw = Request(prompt="The", ignore_eos=True, seed=0, max_tokens=150), random.Random(0)
    async with opened(tiny()) as runtime:
        (want,) = await check(runtime, [request], sent)
        tokens, forwards = [], runtime.batch.stats.forwards
        async with runtime.stream(request) as stream:
            await until(lambda: stream.usage.completion_tokens == BUFFER)
            async for event in stream:
                tokens += event.tokens if isinstance(event, Delta) else ()
                await anyio.sleep(draw.choice([0, 0, 0, 0.02]))
                assert runtime.batch.stats.forwards - forwards <= len(tokens) + BUFFER + 2
    assert tuple(tokens) == want.tokens


async def test_rows_in_a_burst_go_on_while_the_event_loop_is_blocked(tiny):
    async with opened(tiny()) as runtime:
        worker = engine_of(runtime).target
        async with runtime.stream(Request(prompt="The", ignore_eos=True)) as stream:
            await anext(stream)
            wait_until(lambda: worker.totals["forwards"] >= BUFFER)  # which blocks the loop
            assert stream.usage.completion_tokens < BUFFER


@pytest.mark.parametrize(("stall", "waits"), [(0.0, True), (0.5, False)])
async def test_a_row_that_jumps_runs_ahead_where_a_batch_would_idle(
    tiny, monkeypatch, stall, waits
):
    steps, send = [], RowChannel.send
    monkeypatch.setattr(RowChannel, "send", lambda row, step: (steps.append(step), send(row, step)))
    monkeypatch.setattr(Engine, "_costs", lambda _: Costs(rows=32, stall=stall))
    schema = {"type": "array", "items": {"enum": ["river runs", "harbour"]}, "minItems": 9}
    request = Request(prompt="The", grammar=schema, seed=0, max_tokens=40)
    async with opened(tiny()) as runtime:
        want = await runtime.generate(request)
    async with opened(tiny(), {"composition.grammar_jump": True}) as runtime:
        await runtime.generate(Request(prompt="a", max_tokens=1))  # the costs come with a report
        steps.clear()
        got = await runtime.generate(request)
    assert got.tokens == want.tokens
    assert any(len(step.known) > 1 for step in steps[1:])
    assert {step.ahead for step in steps[:8]} == {not waits}
