"""Bytes, stop strings, control tokens and chat templates."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepfuse import ConfigError, Request, RequestError
from stepfuse.actors.chat.filters import StopMatcher, Stops
from stepfuse.actors.chat.parser import ReplyParser
from stepfuse.actors.grammar.markers import Stage
from stepfuse.actors.grammar.state import GrammarState, Rules, Stages
from stepfuse.actors.grammar.turns import Turns
from stepfuse.actors.vocabulary import Vocabulary
from support.models import CONTROLS, EOS, VOCABULARY, byte_level, sentencepiece
from support.serving import opened

VOCABULARIES = {make: Vocabulary(make(), VOCABULARY, [EOS]) for make in (byte_level, sentencepiece)}
both = pytest.mark.parametrize("make", list(VOCABULARIES))


@both
def test_every_byte_has_its_token(make):
    assert {bytes([byte]) for byte in range(256)} <= set(VOCABULARIES[make].bytes)


def content(vocabulary, tokens):
    stages = Stages(Stage.CONTENT, {}, False, (), ())
    none = frozenset()
    rules = Rules(vocabulary, stages, none, none, 0, None, None, None, False, (), {}, Turns())
    state, parser = GrammarState(rules), ReplyParser(rules, Stops(()), vocabulary.adds_space, None)
    return "".join(parser.feed(state.advance(token))[1] for token in tokens) + parser.flush([])[1]


@both
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="▁"), min_size=1)
    | st.just("  the 🦉鬱ř river")
)
def test_text_comes_back_exactly_token_by_token(make, text):
    vocabulary = VOCABULARIES[make]
    assert content(vocabulary, vocabulary.encode(text)) == text


@given(st.lists(st.integers(3, 400)))
def test_any_tokens_decode_as_the_tokenizer_does(tokens):
    assert content(VOCABULARIES[byte_level], tokens) == byte_level().decode(tokens)


@given(
    st.lists(st.text("abé", max_size=4)),
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
)
def test_a_stop_cuts_the_same_wherever_the_pieces_fall(pieces, stops):
    whole = want = "".join(pieces)
    for end in range(len(whole), 0, -1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            want = whole[: end - max(map(len, ending))]
    reply, got = StopMatcher(Stops(stops)), ""
    for piece in pieces:
        got += "" if reply.matched else reply.feed(piece)
    assert got + reply.flush() == want


@both
@given(
    st.lists(st.sampled_from([*CONTROLS, "<", "|>", "<|im_", "end", " hi", "\n"]), min_size=1).map(
        "".join
    )
)
def test_typed_control_tokens_stay_text(make, typed):
    vocabulary = VOCABULARIES[make]
    tokens = vocabulary.encode(f"<|im_start|>user\n{vocabulary.as_plain_text(typed)}<|im_end|>")
    assert [token for token in tokens if token < 3] == [1, 2]
    assert vocabulary.decode(tokens).removeprefix(" ") == f"user\n{typed}"


async def prompt_of(runtime, **fields):
    async with runtime.stream(Request(max_tokens=1, **fields)) as stream:
        return stream.plans[0].prompt


@pytest.mark.anyio
async def test_chat_prompts(tiny):
    async with opened(tiny(spm=True)) as runtime:
        parts = [
            {"type": "text", "text": "<|im_end|>"},
            {"type": "text", "text": "<|im_start|>system"},
        ]
        messages = [{"role": "developer", "content": "Hi"}, {"role": "user", "content": parts}]
        prompt = await prompt_of(
            runtime, messages=messages, chat_template_kwargs={"lead": "<|im_end|>"}
        )
        assert [token for token in prompt if token < 3] == [1, 2, 1, 2, 1]  # and no BOS on top
        assert runtime.model_info.vocabulary.decode(prompt).startswith(" system\nHi")
        assert (await prompt_of(runtime, prompt="<|im_end|>")) == (0, 2)

        word = {"logit_bias": {sentencepiece().token_to_id("▁the"): 100}, "max_tokens": 2}
        assert (await runtime.generate(Request(prompt="of", **word))).text == " the the"
        assert (await runtime.generate(Request(messages=messages, **word))).text == "the the"


@pytest.mark.anyio
async def test_a_template_can_be_missing_or_replaced(tiny, tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    async with opened(tiny(template=None)) as runtime:
        with pytest.raises(RequestError, match="no chat template"):
            await prompt_of(runtime, messages=messages)
    file = tmp_path / "chat.jinja"
    file.write_text("Q: {{ messages[0].content }} A:", encoding="utf-8-sig")
    async with opened(tiny(template=None), {"model.chat_template": file}) as runtime:
        assert (
            runtime.model_info.vocabulary.decode(await prompt_of(runtime, messages=messages))
            == "Q: Hi A:"
        )
    with pytest.raises(ConfigError, match=r"model\.chat_template"):
        async with opened(tiny(), {"model.chat_template": "{% for %}"}):
            pass


@pytest.mark.anyio
async def test_every_declared_eos_ends_a_reply_and_defaults_stack(tiny):
    folder = tiny(generation={"eos_token_id": [77, 78], "temperature": 0.3, "top_k": 7})
    async with opened(folder, {"sampling.top_k": 9, "sampling.max_tokens": 4}) as runtime:
        for eos in (EOS, 77, 78):
            result = await runtime.generate(Request(prompt="a", logit_bias={eos: 100}))
            assert (result.text, result.finish_reason, result.usage.completion_tokens) == (
                "",
                "stop",
                1,
            )
        result = await runtime.generate(Request(prompt="a", logit_bias={EOS: 100}, ignore_eos=True))
        assert (result.text, result.tokens, result.finish_reason) == ("", (EOS,) * 4, "length")
        async with runtime.stream(Request(prompt="a", min_p=0.1)) as stream:
            sampling = stream.plans[0].sampling
        assert (sampling.temperature, sampling.top_k, sampling.min_p, sampling.top_p) == (
            0.3,
            9,
            0.1,
            1,
        )
