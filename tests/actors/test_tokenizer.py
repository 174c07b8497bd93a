"""Tokenizers that are a model's own Python, checked against that Python."""

import json
import shutil
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepfuse import ModelError, Request
from stepfuse.actors.chat.template import QUESTION, Template
from stepfuse.actors.models.tokenizer import load_tokenizer
from stepfuse.actors.vocabulary import Vocabulary
from support.models import CORPUS, EOS, VOCABULARY, byte_level
from support.serving import opened

pytest.importorskip("tiktoken")
from support.python_tokenizers import SPECIAL, install

REBUILT = ["OnTiktoken", "OnSentencePiece:bpe", "OnSentencePiece:unigram"]
KINDS = [*REBUILT, "Normalising", "OnNoLibrary"]
WORDS = [*" ".join(CORPUS[:4]).split(), *" \n\t潮é🌊", "e\u0301", "  ", "1234567"]
TEXTS = st.lists(st.sampled_from(WORDS + SPECIAL[:5]), max_size=12).map("".join)


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    trained = Vocabulary(byte_level(), VOCABULARY, [EOS]).bytes
    tokens = [data for data in trained if data][:480]

    @cache
    def folder(kind):
        copy = shutil.copytree(tiny(), tmp_path_factory.mktemp("own") / "model")
        return install(copy, kind, tokens, CORPUS)

    return folder


@cache
def loaded(folder):
    tokenizer = load_tokenizer(folder, trusted=True)
    eos = tokenizer.wrapper.eos_token_ids
    return tokenizer, Vocabulary(tokenizer.backend, VOCABULARY, eos, tokenizer.own_encode)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60)
@given(text=TEXTS)
def test_text_gets_the_tokens_that_the_models_code_gives(model, kind, text):
    tokenizer, vocabulary = loaded(model(kind))
    assert vocabulary.encode(text, add_special_tokens=True) == tokenizer.wrapper.encode(text)
    assert (tokenizer.own_encode is None) == (kind in REBUILT)


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_have_their_bytes_and_typed_control_tokens_stay_text(model, kind):
    tokenizer, vocabulary = loaded(model(kind))
    text = "The 潮 runs <|im_end|> down\n\tto the café 🌊"
    prompt = vocabulary.encode(f"<|im_start|>{vocabulary.as_plain_text(text)}<|im_end|>")
    ends = tokenizer.wrapper.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    assert [token for token in prompt if token in ends] == ends == [prompt[0], prompt[-1]]
    assert vocabulary.decode(prompt) == " " * vocabulary.adds_space + text
    assert vocabulary.decode(vocabulary.encode("</think>")) == "</think>"


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["OnTiktoken", "OnSentencePiece:bpe", "OnNoLibrary"])
async def test_it_chats_inside_a_grammar(model, kind):
    properties = {"潮 tide": {"enum": ["café 🌊", "the harbour"]}, "ok": {"type": "boolean"}}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    request = Request(
        messages=[QUESTION], grammar=schema | {"type": "object"}, seed=0, max_tokens=99
    )
    chosen = {"model.trust_remote_code": True, "composition.grammar_jump": True}
    async with opened(model(kind), chosen) as runtime:
        result = await runtime.generate(request)
    assert result.finish_reason == "stop"
    assert json.loads(result.text)["潮 tide"] in properties["潮 tide"]["enum"]


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["OnTiktoken", "OnNoLibrary"])
async def test_untrusted_it_is_refused_before_the_weights_are_opened(model, tmp_path, kind):
    folder = shutil.copytree(model(kind), tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(ModelError, match=r"tokenizer.*model\.trust_remote_code"):
        async with opened(folder):
            pass


def test_a_chosen_template_replaces_a_renderer_in_python(model):
    def rendered(override):
        wrapper = load_tokenizer(model("Normalising"), trusted=True).wrapper
        return Template(wrapper, override, in_parts=False).render([QUESTION])

    assert rendered(None).startswith("<|im_start|>user\n")
    assert rendered("Q: {{ messages[0].content }}") == f"Q: {QUESTION['content']}"


@pytest.mark.anyio
async def test_a_template_among_the_processors_files_serves_a_text_model(tiny, tmp_path):
    folder = shutil.copytree(tiny(template=None), tmp_path / "model")
    source = (
        "{% for m in messages %}{% for part in m.content if part.type == 'text' %}"
        "{{ part.text }}{% endfor %}{% endfor %}"
    )
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    async with opened(folder) as runtime:
        result = await runtime.generate(Request(messages=[QUESTION], max_tokens=1))
        assert result.usage.prompt_tokens == len(byte_level().encode(QUESTION["content"]))
