"""Grammars, tools, reasoning and predictions on the wire."""

import json
import re

import pytest

from support.families import family, tool
from support.serving import serving

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "Go."}], "seed": 0, "max_tokens": 200}
DIRECT = ASK | {"chat_template_kwargs": {"lead": "<think></think>"}}
LAMP = tool("lamp", state={"enum": ["on", "off"]}, label={"type": "string", "maxLength": 9})


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(**family("qwen3_coder")), {"composition.fill": True}) as running:
        yield running


def said(server, body):
    response = server.http.post(CHAT, json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json", {"enum": [[1, 2]]}, r"\[1, 2\]"),
        ("json", '{"type": "boolean"}', "true|false"),
        ("regex", r"\d{2}-[xy]", r"\d\d-[xy]"),
        ("choice", ["a|b", "c\n/d"], r"a\|b|c\n/d"),
        ("grammar", 'start: "<" /[ab]{2}/ ">"', "<[ab]{2}>"),
        ("regex", r"a<think><\|im_end\|>b", r"a<think><\|im_end\|>b"),
        ("grammar", 'start: "<think>" </think> /<think>/', "<think></think><think>"),
        ("grammar", 'root ::= "<" [ab] ">"', "<[ab]>"),
    ],
)
def test_vllms_spellings(server, kind, value, pattern, nested):
    fields = {"structured_outputs": {kind: value}} if nested else {f"guided_{kind}": value}
    assert re.fullmatch(pattern, said(server, DIRECT | fields)["choices"][0]["message"]["content"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        (
            {"structured_outputs": {"whitespace_pattern": " "}},
            "structured_outputs.whitespace_pattern",
        ),
        ({"structured_outputs": {"regex": 1}}, "structured_outputs.regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": 3}, "guided_json"),
        ({"guided_grammar": "root ::= ("}, "guided_grammar"),
        ({"prediction": {"type": "file", "content": "a"}}, "prediction.type"),
        (
            {"prediction": {"type": "content", "content": [{"type": "image"}]}},
            "prediction.content[0]",
        ),
        ({"fill": [{"after": "a"}]}, "fill[0].text"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"guided_json": '{"const": ' + "1" * 5000 + "}"}, "guided_json"),
        (
            {"messages": [{"role": "user", "content": "", "tool_calls": [{}]}]},
            "messages[0].tool_calls[0].function",
        ),
    ],
    ids=lambda value: str(value)[:60],
)
def test_refusals(server, fields, param):
    response = server.http.post(CHAT, json=ASK | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_reasoning_and_parallel_calls_streamed_and_whole(server):
    bias = {
        server.runtime.model_info.vocabulary.encode("</think>")[0]: 4,
        **dict.fromkeys(server.runtime.model_info.vocabulary.eos, -9),
    }
    body = ASK | {"tools": [LAMP], "tool_choice": "required", "logit_bias": bias, "max_tokens": 300}
    extra = {"chat_template_kwargs": {"lead": "<think>\n"}}
    whole = said(server, body | extra)["choices"][0]["message"]
    chunks = list(
        server.openai.chat.completions.create(model="m", stream=True, extra_body=extra, **body)
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert (
        "".join(getattr(d, "reasoning_content", "") for d in deltas)
        == whole["reasoning_content"]
        != ""
    )
    assert whole["content"] is None
    assert not any(delta.content for delta in deltas)
    pieces = [call for delta in deltas for call in delta.tool_calls or ()]
    assert len(pieces) > 3 * len(whole["tool_calls"]) > 3
    for index, call in enumerate(whole["tool_calls"]):
        first, *rest = own = [piece for piece in pieces if piece.index == index]
        assert (bool(first.id), first.function.name) == (True, "lamp")
        assert not any(piece.id or piece.function.name for piece in rest)
        assert "".join(piece.function.arguments for piece in own) == call["function"]["arguments"]
    assert json.loads(whole["tool_calls"][0]["function"]["arguments"])["state"] in ("on", "off")


def test_prediction_counters(server):
    body = DIRECT | {"guided_regex": "[a-z]( [a-z]){20}"}
    text = said(server, body)["choices"][0]["message"]["content"]
    parts = [{"type": "text", "text": part} for part in (text[:9], text[9:])]
    for content in (text, parts):
        reply = said(server, body | {"prediction": {"type": "content", "content": content}})
        details = reply["usage"]["completion_tokens_details"]
        assert reply["choices"][0]["message"]["content"] == text
        assert (
            details["accepted_prediction_tokens"]
            == reply["usage"]["execution"]["accepted_tokens"]
            > 0
        )
