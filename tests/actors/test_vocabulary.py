"""A tokenizer with more tokens than its model, beside the same weights with one that fits."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stepfuse.actors.vocabulary import Vocabulary
from support.models import EOS, byte_level
from support.serving import serving

SIZE = byte_level().get_vocab_size()
WORD, CONTROL = "zebra", "<image_soft_token>"


def requests_with(text):
    greedy = {"model": "m", "max_tokens": 24, "temperature": 0}
    chat = greedy | {"messages": [{"role": "user", "content": "a"}]}
    yield "/tokenize", {"prompt": text, "return_token_strs": True}
    yield "/v1/completions", greedy | {"prompt": f"a {text}"}
    for more in (
        {"messages": [{"role": "user", "content": f"a {text}"}]},
        {"prediction": {"type": "content", "content": f"{text} b"}},
        {"structured_outputs": {"regex": f"{text}x"}},
        {"fill": [{"after": " ", "text": text}]},
    ):
        yield "/v1/chat/completions", chat | more


def replies(server):
    for route, body in (*requests_with(WORD), *requests_with(CONTROL)):
        reply = server.http.post(route, json=body).raise_for_status().json()
        yield reply.get("choices", reply)


def test_text_is_spelt_without_the_tokens_that_the_model_lacks(tiny, tmp_path, caplog):
    fitting, settings = tiny(vocab_size=SIZE), {"composition.fill": True}
    with serving(fitting, settings) as server:
        want = list(replies(server))
    assert "no embedding" not in caplog.text

    folder = shutil.copytree(fitting, tmp_path / "model")
    tokenizer = Tokenizer.from_str(byte_level().to_str())
    tokenizer.add_tokens([WORD])
    tokenizer.add_special_tokens([CONTROL])
    tokenizer.save(str(folder / "tokenizer.json"))
    with serving(folder, settings) as server:
        assert list(replies(server)) == want
        for token, complaint in (
            (f"<[{SIZE}]>", f"too large: {SIZE}"),
            (CONTROL, f'unknown special token: "{CONTROL}"'),
        ):
            body = {"prompt": "a", "structured_outputs": {"grammar": f'start: "a" {token}'}}
            reply = server.http.post("/v1/completions", json=body)
            assert reply.status_code == 400
            assert reply.json()["error"]["message"].endswith(complaint)
    assert f"no embedding for 2 of its tokenizer's tokens, such as '{CONTROL}'" in caplog.text


def unigram():
    names = json.loads(byte_level().to_str())["model"]["vocab"]
    tokenizer = Tokenizer(models.Unigram([(name, -1.0) for name in names], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.mark.parametrize(
    ("make", "own_encode"),
    [(byte_level, None), (unigram, None), (byte_level, lambda text: byte_level().encode(text).ids)],
    ids=["bpe", "unigram", "python"],
)
def test_ordinary_tokens_that_the_model_lacks_are_left_out_too(make, own_encode):
    size, text = 300, "The river runs down to the harbour"
    assert max(make().encode(text).ids) >= size
    vocabulary = Vocabulary(make(), size, [EOS], own_encode)
    for tokens in (vocabulary.encode(text), vocabulary.guidance.tokenize_str(text)):
        assert max(tokens) < size
        assert vocabulary.decode(tokens) == text
