"""Long texts, and the limits on what a request's prompts and choices hold together."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from stepfuse import Request, RequestError
from stepfuse.actors import json_size
from stepfuse.actors.inputs import tokenizing
from stepfuse.actors.vocabulary import Vocabulary
from support.models import CONTROLS, CORPUS, EOS, VOCABULARY, byte_level, sentencepiece
from support.serving import opened

pytestmark = pytest.mark.anyio
VOCABULARIES = [Vocabulary(make(), VOCABULARY, [EOS]) for make in (byte_level, sentencepiece)]
WORDS = st.sampled_from([*" ".join(CORPUS[:4]).split(), *CONTROLS, "🦉", "鬱。", "it's"])
GAPS = st.sampled_from([" ", " ", "  ", "\n", "\n\n    ", ", ", "-"])
TEXTS = st.lists(st.tuples(WORDS, GAPS).map("".join), min_size=40, max_size=120).map("".join)


def in_small_windows(text, vocabulary, framed=False, most=10**6):
    with patch.multiple(tokenizing, WINDOW=64, _LEAD=32):
        return tokenizing.tokenized(text, vocabulary, framed, most)


@pytest.mark.parametrize("vocabulary", VOCABULARIES, ids=["bytes", "sentencepiece"])
@given(TEXTS, st.booleans(), st.booleans())
def test_windows_give_the_tokens_of_the_whole(vocabulary, text, framed, typed):
    text = vocabulary.as_plain_text(text) if typed else text
    assert in_small_windows(text, vocabulary, framed) == vocabulary.encode(text, framed)


@pytest.mark.parametrize("vocabulary", VOCABULARIES, ids=["bytes", "sentencepiece"])
def test_a_text_with_no_words_end_loses_nothing_and_a_long_one_is_left_early(vocabulary):
    text = "theriver" * 200
    assert vocabulary.decode(in_small_windows(text, vocabulary)).strip() == text
    assert 10 < len(in_small_windows(text, vocabulary, most=10)) <= 128


STRINGS = st.text('"\\[]{},a', max_size=6)
VALUES = st.recursive(
    STRINGS | st.integers(0, 9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(STRINGS, inner, max_size=3),
    max_leaves=12,
)


@given(VALUES, st.integers(1, 9))
def test_json_is_measured_the_same_wherever_its_slices_end(value, size):
    def objects(own):
        inner = [*own, *own.values()] if isinstance(own, dict) else own
        return (
            0
            if isinstance(own, int)
            else 1 + (not isinstance(own, str) and sum(map(objects, inner)))
        )

    text = json.dumps(value).encode()
    with patch.object(json_size, "_SLICE", size):
        sliced = json_size.json_size(text)
    assert sliced == json_size.json_size(text)
    assert sliced.objects == objects(value)


@pytest.mark.parametrize("escaped", [False, True])
def test_a_long_string_is_refused_only_if_it_is_wide_itself(escaped):
    def excess(*strings):
        return json_size.json_size(json.dumps(strings, ensure_ascii=escaped).encode()).excess

    assert excess("🦉", "a" * 20_000_000, "🦉") is None
    assert "not ASCII" in excess("a" * 20_000_000 + "🦉")
    assert "not ASCII" in excess(*["🦉" + "a" * 5_000_000] * 4)


LONG = Request(prompt=[5] * 2**14, max_tokens=0)
BIASED = Request(prompt="a", max_tokens=0, n=128, logit_bias=dict.fromkeys(range(256), 1))


@pytest.mark.parametrize(
    ("each", "most", "param"),
    [
        (LONG, 128, "prompt"),
        (replace(LONG, n=128), 4, "n"),
        (replace(LONG, prompt_logprobs=True, logprobs=15), 16, "logprobs"),
        (BIASED, 32, "logit_bias"),
    ],
    ids=["tokens", "choices", "logprobs", "biases"],
)
async def test_prompts_count_together_up_to_each_limit(tiny, each, most, param):
    async with opened(tiny()) as runtime:
        async with runtime.stream_together([each] * most) as stream:
            assert len(stream.plans) == most
        with pytest.raises(RequestError) as raised:
            async with runtime.stream_together([each] * (most + 1)):
                pass
    assert raised.value.param == param


async def test_prompts_that_share_their_settings_answer_as_they_do_alone(tiny):
    first = Request(prompt="The river", seed=1, max_tokens=8, stop="e", prediction="runs down")
    requests = [
        first,
        replace(first, prompt="Bread"),
        replace(first, prompt="She", stop="a", seed=2),
    ]
    requests += [replace(requests[-1], prompt=[5 + at]) for at in range(140)]
    async with opened(tiny()) as runtime:
        async with runtime.stream_together(requests) as stream:
            together = (await stream.result()).choices
        for at in (0, 1, 2, 3, 142):
            alone = await runtime.generate(requests[at])
            assert (together[at].tokens, together[at].stop) == (alone.tokens, alone.stop)
