"""Embeddings, rerank and several models over HTTP."""

import base64

import numpy as np
import openai
import pytest

from support.pooling import LIMIT, QUERY, TEXTS, assert_same_vectors
from support.serving import metrics_of, serving, wait_until

SHORT = TEXTS[:3]


@pytest.fixture(scope="module")
def server(tiny, pooling):
    models = {
        "small": {"id": tiny(seed=1), "dtype": "float32"},
        "e": {"id": pooling("bert"), "aliases": ["*"]},
        "r": {"id": pooling("bert-scores")},
        "broken": {"id": "/absent/model"},
    }
    with serving(tiny(), {"models": models}) as server:
        yield server


def test_the_openai_client_gets_the_runtimes_vectors(server):
    want = server.portal.call(server.runtime.embed, SHORT)
    for options in ({}, {"encoding_format": "float"}):
        reply = server.openai.embeddings.create(model="e", input=SHORT, user="me", **options)
        assert_same_vectors(np.float32([each.embedding for each in reply.data]), want)
        assert ([each.index for each in reply.data], reply.model) == ([0, 1, 2], "e")
    ids = [0, 40, 41, 2]
    for given, count in [("tide", 1), (ids, 1), ([ids, ids], 2)]:
        reply = server.openai.embeddings.create(model="any name", input=given, dimensions=5)
        assert [len(each.embedding) for each in reply.data] == [5] * count
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (8, 8)


def test_base64_is_little_endian_float32_and_a_long_reply_is_whole(server):
    body = {"input": ["tide"] * 2048}
    floats = server.http.post("/v1/embeddings", json=body).json()
    coded = server.http.post("/v1/embeddings", json=body | {"encoding_format": "base64"}).json()
    assert (floats["object"], floats["model"], len(floats["data"])) == ("list", "e", 2048)
    last = np.frombuffer(base64.b64decode(coded["data"][-1]["embedding"]), "<f4")
    assert last.tolist() == pytest.approx(floats["data"][-1]["embedding"], abs=1e-6)


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"truncate": True}, LIMIT),
        ({"truncation": True}, LIMIT),
        ({"truncate_prompt_tokens": -1}, LIMIT),
        ({"truncate_prompt_tokens": 9}, 9),
    ],
    ids=str,
)
def test_a_long_input_is_cut_when_asked(server, fields, tokens):
    for path, body in [
        ("/v1/embeddings", {"input": TEXTS[-1]}),
        ("/v1/rerank", {"query": "tide", "documents": [TEXTS[-1]]}),
    ]:
        assert server.http.post(path, json=body | fields).json()["usage"]["total_tokens"] == tokens


@pytest.mark.parametrize("version", [1, 2])
def test_rerank(server, version):
    def post(**fields):
        body = {"model": "r", "query": QUERY, "documents": SHORT} | fields
        return server.http.post(f"/v{version}/rerank", json=body).raise_for_status().json()

    want = server.portal.call(server.runtime.rerank, QUERY, SHORT)
    results = post(top_n=None, rank_fields=None)["results"]
    assert [(each["index"], each["relevance_score"]) for each in results] == [
        (each.index, each.relevance_score) for each in want
    ]
    assert ("document" in results[0]) == (version == 1)
    objects = [{"text": text, "title": "tide"} for text in SHORT]
    (best,) = post(documents=objects, top_n=1, return_documents=True)["results"]
    assert best == results[0] | {"document": objects[best["index"]]}
    joined = [f"title: tide\ntext: {text}" for text in SHORT]
    by_fields = post(documents=objects, rank_fields=["title", "text"], return_documents=False)
    assert by_fields["results"] == post(documents=joined, return_documents=False)["results"]
    cut = post(query="tide", documents=[TEXTS[-1]], max_tokens_per_doc=10)
    assert cut["usage"]["total_tokens"] == 14


EMBED, RERANK = "/v1/embeddings", "/v2/rerank"
PAIR = {"query": "a", "documents": ["b"]}


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        (EMBED, {}, 400, "input"),
        (EMBED, {"input": ""}, 400, "input"),
        (EMBED, {"input": []}, 400, "input"),
        (EMBED, {"input": ["a", ""]}, 400, "input[1]"),
        (EMBED, {"input": ["a", "b", TEXTS[-1]]}, 400, "input[2]"),
        (EMBED, {"input": [1, "a"]}, 400, "input[0][1]"),
        (EMBED, {"input": [True]}, 400, "input[0][0]"),
        (EMBED, {"input": [2**70]}, 400, "input[0]"),
        (EMBED, {"input": ["a"] * 2049}, 400, "input"),
        (EMBED, {"input": "a", "encoding_format": "int8"}, 400, "encoding_format"),
        (EMBED, {"input": "a", "input_type": "query"}, 400, "input_type"),
        (EMBED, {"input": "a", "stream": True}, 400, "stream"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": 2}, 400, "truncate_prompt_tokens"),
        (EMBED, {"input": "a", "truncate": False, "truncation": True}, 400, "truncate"),
        (EMBED, {"input": "a", "model": "small"}, 400, "model"),
        (EMBED, {"input": "a", "model": "broken"}, 500, None),
        (RERANK, PAIR | {"model": "unknown"}, 400, "model"),
        (RERANK, PAIR | {"documents": [{"title": "a"}]}, 400, "documents[0].text"),
        (RERANK, PAIR | {"documents": [{"image": "a", "text": "b"}]}, 400, "documents[0].image"),
        (RERANK, PAIR | {"documents": ["a", TEXTS[-1]]}, 400, "documents[1]"),
        (RERANK, PAIR | {"top_n": -1}, 400, "top_n"),
        (RERANK, PAIR | {"max_chunks_per_doc": 3}, 400, "max_chunks_per_doc"),
        ("/v1/chat/completions", {"model": "e", "messages": []}, 400, "model"),
        ("/tokenize", {"model": "r", "prompt": "a"}, 400, "model"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
def test_refusals(server, path, body, status, param):
    response = server.http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)


def test_every_protocol_reaches_the_named_model(server):
    chat = {"messages": [{"role": "user", "content": "Go."}], "max_tokens": 3}
    for path, body in [
        ("/v1/chat/completions", chat),
        ("/v1/completions", {"prompt": "Go.", "max_tokens": 3}),
        ("/v1/responses", {"input": "Go.", "max_output_tokens": 3}),
        ("/v1/messages", chat),
    ]:
        assert server.http.post(path, json=body | {"model": "small"}).json()["model"] == "small"
    wait_until(lambda: server.metric("model_requests_total", model="small") == 4)
    found = metrics_of(server.http)
    assert found["forwards_total",] == sum(
        v for k, v in found.items() if k[0] == "model_forwards_total"
    )
    assert found["model_loaded", "small"] == found["model_loads_total", "small"] == 1
    assert server.http.get("/v1/capabilities?model=small").json()["state"] == "loaded"


def test_keys_guard_the_routes_and_the_names_and_states_are_listed(tiny, pooling):
    settings = {"models.e.id": pooling("bert"), "server.api_keys": ["key"]}
    with serving(tiny(), settings) as server:
        client, key = server.openai.with_options(api_key="key"), {"x-api-key": "key"}
        for path in (EMBED, RERANK, "/v1/rerank"):
            assert server.http.post(path, json={}).status_code == 401

        def listed():
            return [
                (each.id, each.state, each.kind, each.max_model_len)
                for each in client.models.list()
            ]

        assert listed()[1:] == [
            ("m", "loaded", "generation", 32768),
            ("e", "unloaded", "embedding", None),
        ]
        with pytest.raises(openai.NotFoundError, match="another name; ask for 'e'"):
            client.embeddings.create(model=str(pooling("bert")), input="a")
        client.embeddings.create(model="e", input="a")
        assert listed()[2] == ("e", "loaded", "embedding", LIMIT)
        assert client.models.retrieve("e").kind == "embedding"
        assert server.http.get("/v1/capabilities?model=e", headers=key).json()["dimensions"]
        assert server.http.get("/health").json() == {"status": "ok"}
        assert server.http.get("/health", headers=key).json()["models"]["e"] == "loaded"


def test_a_resumable_request_loads_its_model_after_a_restart(tiny, tmp_path):
    settings = {"models.b": {"id": tiny(seed=1), "dtype": "float32"}, "checkpoints.dir": tmp_path}
    body = {"model": "b", "prompt": "Go.", "max_tokens": 200, "ignore_eos": True}
    headers = {"Idempotency-Key": "a"}
    with (
        serving(tiny(), settings) as server,
        server.http.stream(
            "POST", "/v1/completions", json=body | {"stream": True}, headers=headers
        ) as reply,
    ):
        first = next(line for line in reply.iter_lines() if line.startswith("data:"))
    with serving(tiny(), settings) as server:
        assert server.runtime.capabilities["models"]["b"]["state"] == "unloaded"
        whole = server.http.post("/v1/completions", json=body, headers=headers).json()
    assert (whole["id"] in first, whole["usage"]["completion_tokens"]) == (True, 200)


def refused(server, caplog, path, body):
    """The reply's message, and the log's line."""
    with caplog.at_level("INFO", "stepfuse"):
        message = server.http.post(path, json=body).json()["error"]["message"]
    (line,) = (each for each in caplog.messages if each.startswith("request refused"))
    return message, line


@pytest.mark.parametrize(
    ("path", "body", "remedy"),
    [
        ("/v1/v1/messages", {}, "the route is /v1/messages, so drop /v1"),
        ("/v1/v2/rerank", {}, "the route is /v2/rerank, so drop /v1"),
        ("/chat/completions", {}, "the route is /v1/chat/completions, so add /v1"),
        ("/v1/responses", {"input": "a", "previous_response_id": "r"}, "whole history in input"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_k": 1}, "use top_n"),
    ],
)
def test_a_refusal_and_its_log_line_give_the_remedy(server, caplog, path, body, remedy):
    assert all(remedy in said for said in refused(server, caplog, path, body))


def test_the_log_has_the_numbers_of_an_input_that_is_too_long(server, caplog):
    message, line = refused(server, caplog, "/v1/embeddings", {"input": "secret " * LIMIT})
    assert "route='POST /v1/embeddings' status=400 code=context_length_exceeded" in line
    assert message in line
    assert f"the model takes {LIMIT}" in line
    assert "secret" not in line


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/v1/embeddings", {"input": "a", "encoding_format": "secret"}, "it takes base64, float"),
        ("/v1/responses", {"input": [{"type": "secret"}]}, "can't have this value"),
        ("/v1/completions", {"prompt": "a", "guided_regex": "(secret"}, "can't be compiled"),
        ("/v1/completions", {"prompt": "a", "adapter": "secret"}, "only in the reply"),
    ],
)
def test_what_a_refusal_quotes_is_not_logged(server, caplog, path, body, reason):
    message, line = refused(server, caplog, path, body)
    assert "secret" in message
    assert reason in line
    assert "secret" not in caplog.text
