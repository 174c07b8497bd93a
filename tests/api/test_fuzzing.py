"""Damaged input of every kind gives a clear refusal or a reply, and never a crash or a hang."""

import json
from contextlib import suppress
from copy import deepcopy

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple

from stepfuse import Config, ConfigError
from stepfuse.actors.chat.tools.declarations import Function
from stepfuse.actors.chat.tools.grammar import CallGrammar
from stepfuse.actors.chat.tools.reader import CallReader
from stepfuse.config.loading import parse_assignments, setting_types
from stepfuse.config.presets import resolve
from support.agents import READ, thinker
from support.dictation import Dictation
from support.families import FAMILIES, family
from support.models import EOS
from support.serving import serving

TEXT, IMAGE = {"type": "text", "text": "a"}, "data:image/png;base64,AAAA"
CALL = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}
SAMPLING = {"model": "m", "stream": False, "temperature": 1, "top_p": 0.9, "top_k": 5, "seed": 1}
OPENAI = SAMPLING | {"n": 1, "stop": ["a"], "logit_bias": {"5": 1}, "min_p": 0, "max_tokens": 2}
OPENAI |= {
    "fill": [{"after": "a", "text": "b"}],
    "prediction": {"type": "content", "content": [TEXT]},
}
CHAT = {
    "messages": [
        {"role": "user", "content": [TEXT], "name": "n"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "a"},
    ],
    "tools": [{"type": "function", "function": {"name": "read", "parameters": READ}}],
    "chat_template_kwargs": {"enable_thinking": True},
}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {
            "role": "user",
            "content": [{"type": "document", "source": {"type": "text", "data": "a"}}],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "a"},
                {"type": "tool_use", "id": "c", "name": "read", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}],
        },
    ],
    "tools": [{"name": "read", "input_schema": READ}],
    "tool_choice": {"type": "tool", "name": "read"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": READ}},
    "context_management": {"edits": [{"type": "clear_thinking", "keep": "all"}]},
    "stop_sequences": ["a"],
}
BODIES = {
    "/v1/chat/completions": OPENAI | CHAT | {
        "response_format": {"type": "json_schema", "json_schema": {"schema": READ}},
        "logprobs": True, "top_logprobs": 1, "tool_choice": "auto", "reasoning_effort": "low",
    },
    "/v1/completions": OPENAI | {
        "prompt": [[5, 6], "a"], "echo": True, "logprobs": 1, "suffix": "",
        "structured_outputs": {"regex": "a+"}, "stream_options": {"include_usage": True},
    },
    "/v1/responses": SAMPLING | {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [TEXT]},
            {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "a"},
        ],
        "tools": [{"type": "function", "name": "read", "parameters": READ}],
        "tool_choice": {"type": "function", "name": "read"},
        "text": {"format": {"type": "json_schema", "schema": READ}},
        "reasoning": {"effort": "low"}, "include": ["message.output_text.logprobs"], "metadata": {},
    },
    "/v1/messages": SAMPLING | MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/tokenize": CHAT | {"return_token_strs": True},
    "/detokenize": {"tokens": [5, 6], "model": "m"},
    "/v1/embeddings": {
        "input": ["a", [5, 6]], "dimensions": 8, "encoding_format": "base64", "priority": 1,
        "truncate_prompt_tokens": 9, "model": "e", "prompt_name": None,
    },
    "/v1/rerank": {
        "query": "a", "documents": ["a", {"text": "b"}], "top_n": 1, "rank_fields": ["text"],
        "max_tokens_per_doc": 9, "return_documents": True, "truncation": True, "model": "r",
    },
}  # fmt: skip
ODD = [
    None,
    True,
    False,
    0,
    -1,
    2,
    2**31,
    2**64,
    -(10**40),
    0.5,
    1e308,
    "",
    "\0",
    "é" * 300,
    "#",
    IMAGE,
]
WORDS = [
    "type",
    "text",
    "object",
    "array",
    "$ref",
    "image",
    "image_url",
    "assistant",
    "properties",
    "items",
    "enum",
    "anyOf",
]
LEAVES = st.sampled_from(ODD + WORDS)
JUNK = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2)
    ),
    max_leaves=4,
)


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    return [place for key in keys for place in ((value, key), *places(value[key]))]


@pytest.fixture(scope="module")
def server(tiny, pooling):
    chosen = {
        "sampling.max_tokens": 2,
        "model.max_context": 1200,
        "composition.preset": "auto",
        "composition.fill": True,
        "models": {"e": {"id": pooling("bert")}, "r": {"id": pooling("bert-scores")}},
    }
    with serving(tiny(**thinker()), chosen) as running:
        yield running


@pytest.mark.parametrize("path", list(BODIES))
def test_the_undamaged_bodies_are_model(server, path):
    assert server.http.post(path, json=BODIES[path]).status_code == 200


@pytest.mark.parametrize("path", list(BODIES))
@settings(max_examples=200)
@given(data=st.data())
def test_a_damaged_body(server, path, data):
    body = json.loads(json.dumps(BODIES[path]))
    for _ in range(data.draw(st.integers(1, 2))):
        holder, key = data.draw(st.sampled_from(places(body)))
        if key != "max_tokens":
            holder[key] = deepcopy(data.draw(JUNK))
    text = json.dumps(body).encode()
    if data.draw(st.integers(0, 9)) == 9:
        at = data.draw(st.integers(0, len(text)))
        text = (
            text[:at]
            + data.draw(st.sampled_from([b"\xff", b"\\ud800", b'"', b"1e999"]))
            + text[at:]
        )
    keyed = {"Idempotency-Key": str(hash(text) + hash(path))} if data.draw(st.booleans()) else {}
    response = server.http.post(path, content=text, headers=keyed, timeout=30)
    assert response.status_code in (200, 400, 404), response.text
    assert response.status_code == 200 or response.json()["error"]["message"]


@settings(max_examples=400)
@given(
    st.dictionaries(
        st.sampled_from([*setting_types(), "", ".", "model..id", "adapters.a"]), JUNK, max_size=3
    ),
    st.binary(max_size=4),
    st.integers(0, 60),
)
def test_damaged_settings(tmp_path_factory, overrides, junk, at):
    file, texts = tmp_path_factory.getbasetemp() / "fuzzed.toml", [junk]
    with suppress(TypeError):  # TOML has no null
        text = "".join(
            f"{key} = {tomli_w.dumps({'v': value})[4:]}" for key, value in overrides.items()
        ).encode()
        texts += [text, text[:at] + junk + text[at:]]
    loads = [
        lambda: Config.from_dict({}, overrides),
        lambda: Config.from_dict({}, parse_assignments(f"{k}={v}" for k, v in overrides.items())),
    ]
    loads += [lambda text=text: (file.write_bytes(text), Config.load(file))[1] for text in texts]
    for load in loads:
        try:
            assert resolve(load().composition, "cpu").max_rows >= 1
        except ConfigError as error:
            assert str(error)  # noqa: PT017


def texts_in(parts):
    own = [part for part in parts if isinstance(part, str)]
    return own + [text for part in parts if isinstance(part, tuple) for text in texts_in(part)]


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tiny):
    return Dictation.of_tokenizer(tiny(**family(request.param)), [EOS])


@settings(max_examples=150)
@given(data=st.data())
def test_damaged_calls(model, data):
    """A grammar keeps a model from writing these. Even so, the cuts must not matter."""
    syntax, vocabulary = model.chat.reply.calls, model.vocabulary
    marks = texts_in(astuple(syntax)) + texts_in(astuple(syntax.pairs) if syntax.pairs else ())
    pieces = st.sampled_from([*marks, "read", "path", "limit", *"{}[]\",:\\ \n5éT'"])
    text = syntax.write([("read", {"path": "a", "limit": 5})] * 2)
    start, end = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
    text = text[:start] + "".join(data.draw(st.lists(pieces, max_size=6))) + text[end:]
    text, writer = vocabulary.symbols_of(text), CallGrammar(syntax, True, False, vocabulary)
    signatures = [writer.signature(Function("read", json.dumps(READ), ""), 0)]

    def read(parts):
        reader = CallReader(syntax, signatures, vocabulary, str)
        calls = [call for part in parts for call in reader.feed(part)]
        return [call.name for call in calls if call.name], "".join(call.arguments for call in calls)

    assert read([text]) == read(text)
