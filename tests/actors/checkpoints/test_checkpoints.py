"""Capturing a stream and going on from it."""

import asyncio
import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from stepfuse import Delta, Request, RequestError
from support.engines import PAGED
from support.families import family, tool
from support.models import EOS, byte_level
from support.serving import assert_same, opened

pytestmark = pytest.mark.anyio
STORED = Path(__file__).parents[2] / "stored"
SCHEMA = {
    "type": "object",
    "properties": {"the name": {"type": "string", "maxLength": 20}, "is ok": {"type": "boolean"}},
    "required": ["the name", "is ok"],
    "additionalProperties": False,
}
THINK_END = byte_level().get_vocab_size() + 3
ASK = [{"role": "user", "content": "Go."}]
REQUESTS = [
    Request(
        prompt="The", max_tokens=30, n=2, frequency_penalty=0.5, logprobs=2, prompt_logprobs=True
    ),
    Request(prompt="The", max_tokens=60, stop=["ee", "o "], logit_bias={EOS: 3}),
    Request(prompt="The", grammar=SCHEMA, logprobs=0, prediction='{"the name": "x"}'),
    Request(prompt="The", max_tokens=50, fill=[{"after": "e", "text": " and then some"}]),
    Request(
        messages=ASK,
        tools=[tool("set", label={"type": "string", "maxLength": 9})],
        tool_choice="required",
        chat_template_kwargs={"lead": "<think>"},
        logit_bias={THINK_END: 5},
        max_tokens=120,
    ),
]


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny(**family("qwen3_coder"))


async def capture_everywhere(runtime, request):
    """The whole result, and each checkpoint on the way with the text that was read before it."""
    async with runtime.stream(request) as events:
        text, points = "", [(events.checkpoint(), "")]
        async for event in events:
            text += event.text if isinstance(event, Delta) and not event.choice else ""
            points.append((events.checkpoint(), text))
        return await events.result(), points


@pytest.mark.parametrize("scheme", [{}, {"override": 8, "quantized_kv_start": 16}], ids=str)
async def test_every_checkpoint_goes_on_to_the_same_reply_under_another_composition(
    tiny, folder, scheme
):
    drafter = tiny(**family("qwen3_coder"), blur=0.1)
    busy = {"grammar_jump": True, "grammar_proposals": True, "fill": True, "echo": True}
    settings = {"composition": busy | {"draft": {"model": drafter}, "kv": scheme}}
    requests = [replace(request, seed=at) for at, request in enumerate(REQUESTS)]
    async with opened(folder, settings | PAGED | {"grammar.whitespace": "compact"}) as runtime:
        runs = await asyncio.gather(*(capture_everywhere(runtime, each) for each in requests))
        assert runtime.capabilities["shared_checkpoints"]
        assert runtime.batch.stats.forward_rows > 2 * runtime.batch.stats.forwards
    usages = [result.usage for result, _ in runs]
    assert any(each.forced_tokens for each in usages)
    assert any(0 < each.accepted_tokens < each.proposed_tokens for each in usages)
    assert runs[-1][0].tool_calls
    assert runs[-1][0].reasoning

    async def go_on(want, checkpoint, text):
        async with runtime.resume(json.dumps(checkpoint)) as events:
            async for event in events:
                text += event.text if isinstance(event, Delta) and not event.choice else ""
            got = await events.result()
        assert_same(got, want, tolerance=0.02 if scheme else 1e-3)
        assert (text, got.tool_calls) == (want.text, want.tool_calls)

    async with opened(folder, {"composition": {"max_rows": 64, "kv": scheme}}) as runtime:
        await asyncio.gather(*(go_on(want, *point) for want, points in runs for point in points))


async def test_a_request_without_a_seed_and_a_stream_that_was_closed(folder):
    async with opened(folder) as runtime:
        async with runtime.stream(Request(prompt="a", max_tokens=20, ignore_eos=True)) as events:
            await anext(events)
        checkpoint, results = events.checkpoint(), []
        assert len(json.dumps(checkpoint)) < 1000
        for _ in range(2):
            async with runtime.resume(checkpoint) as events:
                results.append(await events.result())
    assert_same(*results)


async def test_checkpoints_that_dont_belong_here_or_are_damaged(tiny, folder):
    async def refusal(checkpoint):
        with pytest.raises(RequestError) as raised:
            async with runtime.resume(checkpoint):
                pass
        assert raised.value.param == "checkpoint"
        return str(raised.value)

    async with opened(folder) as runtime:
        _, points = await capture_everywhere(runtime, Request(prompt="a", grammar=SCHEMA, seed=0))
        good = points[3][0]
        assert "newer stepfuse" in await refusal(good | {"version": 2})
        assert "number of choices" in await refusal(good | {"choices": []})
        assert "not a token id" in await refusal(good | {"choices": [{"tokens": [9999]}]})
        assert "can't be replayed" in await refusal(good | {"choices": [{"tokens": [70]}]})
        for wrong in ("{", b"\xff", [], {"version": 1}, {"a": object()}):
            assert "can't be read" in await refusal(wrong)
    async with opened(tiny(**family("qwen3_coder"), seed=1)) as runtime:
        assert "another model" in await refusal(good)
    async with opened(folder, {"composition.kv.override": 8}) as runtime:
        assert "KV scheme off, and not 8" in await refusal(good)
    async with opened(folder, {"model.max_context": 3}) as runtime:
        assert "longer than the context" in await refusal(good)


async def test_checkpoints_of_version_1(folder):
    async with opened(folder) as runtime:
        for line in (STORED / "checkpoints-v1.jsonl").read_text().splitlines():
            stored = json.loads(line)
            async with runtime.resume(stored["checkpoint"]) as events:
                result = await events.result()
            calls = [[call.id, call.name, call.arguments] for call in result.tool_calls]
            assert [result.reasoning, result.text, calls] == stored["reply"]
