"""The OpenAI routes on a real server, mostly through the official client."""

import json
import logging
import socket
import threading

import jsonschema
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stepfuse.api import tokens
from stepfuse.api.anthropic import decoding
from stepfuse.api.http.known import IDLE, INERT
from stepfuse.api.openai import constraints, items
from stepfuse.api.openai.chat import _ChatBody
from stepfuse.api.openai.completions import _CompletionBody
from stepfuse.runtime.engine.core import Engine
from support.models import stock_logprobs, tokens_for
from support.serving import serving, wait_until

HI = [{"role": "user", "content": "Hi"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
NO_EOS = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(tiny, short_hits):
    settings = {
        "model.max_context": 8000,
        "server.limits.body_bytes": 10**6,
    }
    with serving(tiny(), settings) as running:
        yield running


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_a_streamed_chat_equals_the_whole_one(server):
    options = {
        "model": "m",
        "messages": HI,
        "n": 3,
        "seed": 5,
        "max_tokens": 12,
        "logprobs": True,
        "top_logprobs": 2,
        **NO_EOS,
    }
    whole = server.openai.chat.completions.create(**options)
    chunks = list(
        server.openai.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        )
    )
    *body, last = chunks
    assert (last.choices, last.usage.completion_tokens) == ([], 36)
    assert all(chunk.usage is None for chunk in body)
    assert [chunk.choices[0].index for chunk in body[:3]] == [0, 1, 2]
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in body if chunk.choices[0].index == choice.index]
        assert [part.delta.role for part in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        entries = [entry for part in own if part.logprobs for entry in part.logprobs.content]
        assert [entry.bytes for entry in entries] == [
            entry.bytes for entry in choice.logprobs.content
        ]
        assert (
            b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
            == choice.message.content
        )
        assert all(len(entry.top_logprobs) == 2 for entry in entries)
    assert whole.usage.execution == {
        "steps": 36,
        "forced_tokens": 0,
        "proposed_tokens": 0,
        "accepted_tokens": 0,
    }
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1


def test_prompt_lists_and_token_ids(server):
    def texts(prompt, stream=False):
        reply = server.openai.completions.create(
            model="m", prompt=prompt, n=2, seed=1, max_tokens=5, stream=stream, **NO_EOS
        )
        joined = {}
        for choice in (c for part in (reply if stream else [reply]) for c in part.choices):
            joined[choice.index] = joined.get(choice.index, "") + choice.text
        assert list(joined) == sorted(joined)
        return list(joined.values())

    prompts = ["The river", "Bread is"]
    ids = [server.runtime.model_info.vocabulary.encode(prompt) for prompt in prompts]
    want = texts(prompts[0]) + texts(ids[1])
    assert texts(prompts) == texts(ids) == texts(prompts, stream=True) == want


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(server, tiny, stream, max_tokens):
    prompt = "Bread is 🦉 baked"
    reply = server.openai.completions.create(
        model="m",
        prompt=prompt,
        echo=True,
        logprobs=1,
        max_tokens=max_tokens,
        stream=stream,
        **NO_EOS,
    )
    (choice,) = [c for part in (reply if stream else [reply]) for c in part.choices]
    ids = server.runtime.model_info.vocabulary.encode(prompt)
    want = stock_logprobs(tiny(), ids)[range(len(ids) - 1), ids[1:]]
    logprobs = choice.logprobs
    assert choice.text.startswith(prompt)
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1 : len(ids)] == pytest.approx(want, abs=1e-4)
    assert len(logprobs.tokens) == len(logprobs.text_offset) == len(ids) + max_tokens
    assert prompt[logprobs.text_offset[len(ids) - 1] :] == logprobs.tokens[len(ids) - 1]


def test_constrained_and_free_rows_share_forwards(server):
    schema = {
        "type": "object",
        "properties": {
            "a": {"type": "array", "items": {"enum": [1, 2]}, "minItems": 9, "maxItems": 9}
        },
        "required": ["a"],
        "additionalProperties": False,
    }
    with server.http.stream(
        "POST", TEXT, json={"prompt": "a", "ignore_eos": True, "stream": True}
    ) as free:
        lines = free.iter_lines()
        next(lines)
        before = metrics(server)
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        reply = server.openai.chat.completions.create(model="m", messages=HI, response_format=form)
        after = metrics(server)
    content = reply.choices[0].message.content
    jsonschema.validate(json.loads(content), schema)
    assert content == json.dumps(json.loads(content))
    rows, forwards = (
        after[name] - before[name]
        for name in ("stepfuse_forward_rows_total", "stepfuse_forwards_total")
    )
    assert rows - forwards >= reply.usage.execution["steps"] / 2


def test_json_object(server):
    closers = {str(server.runtime.model_info.vocabulary.encode(text)[0]): 8 for text in '}"'}
    reply = server.openai.chat.completions.create(
        model="m", messages=HI, seed=0, logit_bias=closers, response_format={"type": "json_object"}
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        *(
            (CHAT, {name: value}, name)
            for name, value in [
                ("temperature", -1),
                ("temperature", "hot"),
                ("top_p", 1.5),
                ("top_k", 1.5),
                ("min_p", 2),
                ("n", 0),
                ("n", 129),
                ("seed", 0.5),
                ("max_tokens", -1),
                ("max_completion_tokens", -1),
                ("stop", ""),
                ("logit_bias", {"x": 1}),
                ("logit_bias", {"500": 1}),
                ("logit_bias", {"-1": 1}),
                ("logit_bias", {"5": 101}),
                ("presence_penalty", 3),
                ("repetition_penalty", 0),
                ("top_logprobs", 2),
                ("logprobs", 2),
                ("ignore_eos", 1),
                ("messages", []),
                ("messages", None),
                ("messages", "Hi"),
                ("model", 5),
                ("modalities", ["audio"]),
                ("bad_words", ["a"]),
                ("prompt", "Hi"),
                ("store", True),
                ("chat_template_kwargs", {"chat_template": "x"}),
                ("response_format", {"type": "json_schema"}),
                (
                    "response_format",
                    {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}}},
                ),
            ]
        ),
        (CHAT, {"stop": ["a", 5]}, "stop[1]"),
        (CHAT, {"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0]",
        ),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
        (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        *((TEXT, {"prompt": prompt}, "prompt") for prompt in ("", [], [[]], [500], [-1], None, 5)),
        (TEXT, {"prompt": [1, "a"]}, "prompt[1]"),
        (TEXT, {"logprobs": 21}, "logprobs"),
        (TEXT, {"suffix": "x"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
    ],
    ids=str,
)
def test_a_bad_request_is_a_400_that_names_the_field(server, path, fields, param, stream):
    base = {"messages": HI} if path == CHAT else {"prompt": "Hi"}
    response = server.http.post(path, json=base | {"stream": stream, "max_tokens": 1} | fields)
    assert response.status_code == 400
    error = response.json()["error"]
    assert error["param"] == param
    assert param in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud83d"}', b"[" * 100_000],
    ids=range(6),
)
def test_a_body_that_is_no_json_object(server, body):
    assert server.http.post(TEXT, content=body).status_code == 400


def test_only_a_prompt_can_exceed_the_context(server):
    for prompt in (tokens_for(0, 8000), "x" * 900_000):
        with pytest.raises(openai.BadRequestError) as refusal:
            server.openai.completions.create(model="m", prompt=prompt, stream=True)
        assert refusal.value.code == "context_length_exceeded"


def test_max_tokens_is_cut_to_the_room_that_is_left(tiny):
    with serving(tiny(), {"model.max_context": 30}) as small:
        for cap in (None, 10**12):
            reply = small.openai.completions.create(
                model="m", prompt=[5] * 25, max_tokens=cap, **NO_EOS
            )
            assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (5, "length")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
    ],
)
def test_no_route_ignores_a_field_that_another_serves(server, path, body):
    bodies = (_ChatBody, _CompletionBody, items._Body, decoding._Body, tokens._Text, tokens._Tokens)
    served = {name for kind in bodies for name in kind.__struct_fields__} | {*constraints.FIELDS}
    assert served <= IDLE.keys() | INERT
    statuses = {name: server.http.post(path, json=body | {name: [[None]]}) for name in IDLE}
    assert [name for name, reply in statuses.items() if reply.status_code != 400] == []


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"grammar": "x"}, "see guided_grammar"),
        ({"max_output_tokens": 1}, "see max_tokens"),
        ({"messages": [{"role": "usr"}]}, "it takes assistant, developer, system, tool, user"),
        ({"tool_choice": "any"}, "it takes auto, none, required"),
        (
            {"tools": [{"type": "function", "function": {"name": "a", "input_schema": {}}}]},
            "named parameters",
        ),
    ],
)
def test_a_refusal_says_what_would_do(server, fields, advice):
    reply = server.http.post(CHAT, json={"messages": [{"role": "user", "content": "a"}]} | fields)
    assert reply.json()["error"]["message"].endswith(advice)


def test_an_unforeseen_failure_is_a_500_with_an_id(server, monkeypatch):
    monkeypatch.setattr(server.runtime, "tokenize", lambda *_: 1 / 0)
    response = server.http.post("/tokenize", json={"prompt": "a"})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert len(response.headers["x-request-id"]) == 24


def test_nulls_inert_and_unknown_fields(server, caplog):
    nulls = dict.fromkeys(
        [
            "temperature",
            "stop",
            "n",
            "tools",
            "response_format",
            "stream",
            "logprobs",
            "model",
            "suffix",
        ]
    )
    body = {
        "messages": [{"role": "user", "content": "a secret", "name": None}],
        "max_tokens": 1,
        "user": "x",
        "store": False,
        "colour": 1,
    }
    with caplog.at_level(logging.INFO, "stepfuse"):
        response = server.http.post(CHAT, json=body | nulls)
    assert response.status_code == 200
    own = [line for line in caplog.messages if response.headers["x-request-id"] in line]
    assert [line.split()[:2] for line in own] == [["ignoring", "unknown"], ["request", "ended"]]
    assert "colour" in own[0]
    assert "secret" not in caplog.text


def test_models_and_other_routes(server, tiny):
    assert [model.id for model in server.openai.models.list()] == [str(tiny()), "m"]
    assert server.openai.models.retrieve("m").id == "m"
    with pytest.raises(openai.NotFoundError, match="served names are"):
        server.openai.completions.create(model="gpt", prompt="a")
    capabilities = server.http.get("/v1/capabilities").json()
    assert capabilities == server.runtime.capabilities
    assert (capabilities["method"], capabilities["composition"]["max_rows"]) == (
        "autoregressive",
        8,
    )
    for response, status in [
        (server.http.get(CHAT), 405),
        (server.http.post("/v1/nothing", content=b" " * 900_000), 404),
        (server.http.post(CHAT, content=b" " * 5_000_000), 413),
    ]:
        assert (response.status_code, "message" in response.json()["error"]) == (status, True)


def test_a_wildcard_alias_accepts_any_model(tiny):
    with serving(tiny(), {"model.aliases": ["*"]}) as anyone:
        assert (
            anyone.openai.completions.create(model="gpt", prompt="a", max_tokens=1).model == "gpt"
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_row(server, stream):
    batch = server.runtime.batch
    wait_until(lambda: not batch.stats.rows)
    generated = server.runtime.batch.metrics.totals["completion_tokens"]
    body = json.dumps({"prompt": "a", "ignore_eos": True, "stream": stream}).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%s"
            % (len(body), body)
        )
        wait_until(lambda: batch.stats.rows)
    wait_until(lambda: not batch.stats.rows)
    assert server.runtime.batch.metrics.totals["completion_tokens"] - generated < 1000


@pytest.fixture
def impatient(tiny):
    with serving(tiny(), {"server.keep_alive_seconds": 0.05}) as running:
        yield running


def test_keep_alives_flow_during_a_long_prefill(impatient, monkeypatch):
    step, gate = Engine.run_round, threading.Event()
    monkeypatch.setattr(Engine, "run_round", lambda *arguments: gate.wait(60) and step(*arguments))
    with impatient.http.stream(
        "POST", CHAT, json={"messages": HI, "max_tokens": 1, "stream": True}
    ) as response:
        text = ""
        for piece in response.iter_text():
            text += piece
            if text.count(": keep-alive\n") >= 3:
                gate.set()
    assert text.count(": keep-alive\n") >= 3
    assert "keep-alive\n\n" not in text
    assert text.endswith("data: [DONE]\n\n")


def test_a_stream_that_is_cut_short_raises_in_the_client(tiny):
    with serving(tiny()) as doomed:
        stream = doomed.openai.completions.create(model="m", prompt="a", stream=True, **NO_EOS)
        next(stream)
        doomed.portal.call(doomed.runtime.stop, "going down")
        with pytest.raises(openai.APIError, match="going down"):
            list(stream)
