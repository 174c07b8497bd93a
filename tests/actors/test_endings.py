"""`stop_token_ids` and `min_tokens`."""

import pytest
from msgspec.structs import replace

from stepfuse import Request, RequestError
from support.families import family, tool
from support.models import EOS
from support.serving import assert_same, opened

pytestmark = pytest.mark.anyio
FAST = {"composition.echo": True, "composition.grammar_jump": True}


@pytest.fixture(scope="module", params=["llama", "llada"])
async def runtime(request, tiny):
    async with opened(tiny(request.param), FAST if request.param == "llama" else None) as own:
        yield own


async def test_a_stop_token_ends_the_reply_and_its_checkpoint_resumes(runtime):
    request = Request(prompt="The", seed=1, max_tokens=12, ignore_eos=True)
    tokens = (await runtime.generate(request)).tokens
    stopping = replace(request, stop_token_ids=[tokens[6]])
    async with runtime.stream(stopping) as events:
        result = await events.result()
    assert (result.tokens, result.finish_reason) == (tokens[: tokens.index(tokens[6])], "stop")
    async with runtime.resume(events.checkpoint()) as again:
        assert_same(await again.result(), result)


@pytest.mark.parametrize("fields", [{}, {"stop_token_ids": [70], "logit_bias": {70: 50}}], ids=str)
async def test_nothing_ends_a_reply_before_min_tokens(runtime, fields):
    request = Request(**{"prompt": "The", "seed": 1, "logit_bias": {EOS: 50}} | fields)
    for least in (0, 5):
        result = await runtime.generate(replace(request, min_tokens=least, max_tokens=20))
        assert (len(result.tokens), result.finish_reason) == (least, "stop")


async def test_min_tokens_outranks_stop_strings_and_proposals_but_not_a_grammar(tiny):
    async with opened(tiny(), FAST) as runtime:
        (letter,) = runtime.model_info.vocabulary.encode("a")
        request = Request(prompt="aaa", logit_bias={letter: 50}, stop="a", min_tokens=3)
        assert (await runtime.generate(request)).text == "aaa"
        guessed = replace(request, stop=None, stop_token_ids=[letter], propose=lambda *_: [letter])
        assert len((await runtime.generate(guessed)).tokens) == 3
        bound = Request(prompt="a", grammar={"const": 7}, min_tokens=9)
        assert (await runtime.generate(bound)).text == "7"


async def test_a_stop_token_does_not_break_a_call(tiny):
    async with opened(tiny(**family("json_tools"))) as runtime:
        request = Request(
            messages=[{"role": "user", "content": "Go."}],
            chat_template_kwargs={"lead": "<think></think>"},
            tools=[tool("now")],
            tool_choice="required",
            parallel_tool_calls=False,
            seed=0,
        )
        result = await runtime.generate(request)
        assert_same(
            await runtime.generate(replace(request, stop_token_ids=result.tokens[1:])), result
        )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stop_token_ids": [9999]}, "stop_token_ids"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
    ],
    ids=str,
)
async def test_refusals(runtime, fields, param):
    with pytest.raises(RequestError) as refusal:
        await runtime.generate(Request(prompt="a", **fields))
    assert refusal.value.param == param
