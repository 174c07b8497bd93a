"""Limits, clients that stall, fairness between callers, and what a server tells of itself."""

import errno
import json
import socket
import threading
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepfuse import RequestError
from stepfuse.actors.json_size import MAX_DEPTH
from stepfuse.api.http import bodies
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.engine.worker import ModelWorker
from support.families import tool
from support.serving import serving, wait_until

CHAT, HELLO = "/v1/chat/completions", [{"role": "user", "content": "Hello"}]
SHORT = {"messages": HELLO, "max_tokens": 2, "ignore_eos": True}
ENDLESS = {"messages": HELLO, "ignore_eos": True, "stream": True}
LIMITS = {"body_bytes": "8MiB", "buffered_bytes": 2**20, "queue": 16}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(), {"server": {"timeout_seconds": 1, "limits": LIMITS}}) as running:
        yield running


@contextmanager
def raw(server, body=b"", length=None, key="none"):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.settimeout(60)
        client.connect(("127.0.0.1", server.port))
        head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\nx-api-key: {key}\r\n"
        client.sendall(f"{head}content-length: {length or len(body)}\r\n\r\n".encode() + body)
        yield client


def is_held(server, client):
    """Whether the server still has its end of the connection."""
    own = psutil.Process().net_connections()
    return any(each.raddr == client.getsockname() for each in own)


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"user": "a" * 2**23}, 413, "server.limits.body_bytes"),
        ({"metadata": json.loads("[" * 128 + "]" * 128)}, 400, "nested"),
        ({"metadata": [0] * 2**21}, 413, "JSON values"),
        ({"messages": HELLO * 16385}, 400, "messages"),
        ({"metadata": [[]] * 2**19}, 413, "JSON objects, arrays and strings"),
        ({"messages": [{"role": "user", "content": "a" * 2**22}]}, 400, "4194304 characters"),
        ({"n": 129}, 400, "n: expected int <= 128"),
        ({"n": 17}, 400, "server.limits.queue"),
        ({"stop": ["a"] * 257}, 400, "stop"),
        ({"tools": [tool(f"t{at}") for at in range(513)]}, 400, "tools"),
        (
            {"guided_json": {"description": "a" * 2**20}, "ignore_eos": False},
            400,
            "grammar.max_bytes",
        ),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
def test_past_a_limit_the_answer_names_it(server, fields, status, named):
    response = server.http.post(CHAT, json=SHORT | fields)
    assert (response.status_code, named in response.json()["error"]["message"]) == (status, True)
    assert server.http.post(CHAT, json=SHORT).status_code == 200


TEXTS = st.text('"\\[]{},a', max_size=6)
VALUES = st.recursive(
    TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=12,
)


@given(VALUES)
def test_depth_is_measured_outside_strings(value):
    def depth(own):
        inner = own.values() if isinstance(own, dict) else own
        return 0 if isinstance(own, str) else 1 + max(map(depth, inner), default=0)

    spare, text = MAX_DEPTH - depth(value), json.dumps(value).encode()
    assert bodies.decoded_size(b"[" * spare + text + b"]" * spare) > len(text)
    with pytest.raises(RequestError, match="nested"):
        bodies.decoded_size(b"[" * (spare + 1) + text + b"]" * (spare + 1))


def test_a_body_that_is_declared_too_large_is_refused_before_it_comes(server):
    with raw(server, length=2**40) as client:
        assert client.recv(12) == b"HTTP/1.1 413"
        wait_until(lambda: not is_held(server, client))


def test_one_with_no_declared_length_is_refused_too(server):
    assert server.http.post(CHAT, content=(b" " * 2**20 for _ in range(9))).status_code == 413


def test_the_bodies_of_running_requests_have_a_common_cap(server):
    large = {"user": "a" * 400_000}
    with server.http.stream("POST", CHAT, json=ENDLESS | large):
        refused = server.http.post(CHAT, json=SHORT | large)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert server.http.post(CHAT, json=SHORT).status_code == 200
    wait_until(lambda: server.http.post(CHAT, json=SHORT | large).status_code == 200)


def test_a_client_that_stops_sending_is_dropped(server):
    with (
        raw(server, b"{", length=100) as client,
        socket.create_connection(("127.0.0.1", server.port)) as silent,
    ):
        silent.sendall(b"POST /v1")
        assert client.recv(12) == b"HTTP/1.1 408"
        wait_until(lambda: not is_held(server, client) and not is_held(server, silent))


def test_a_client_that_stops_reading_is_dropped(tiny, caplog, monkeypatch):
    caplog.set_level("INFO", "stepfuse")
    monkeypatch.delattr(socket, "TCP_USER_TIMEOUT", False)  # or the kernel might be first
    body = json.dumps(ENDLESS | {"logprobs": True, "top_logprobs": 20, "n": 8}).encode()
    with serving(tiny(), {"server.timeout_seconds": 1}) as server, raw(server, body) as client:
        wait_until(lambda: server.runtime.batch.stats.rows)
        wait_until(lambda: not server.runtime.batch.stats.rows and not is_held(server, client))
    assert "dropping a client" in caplog.text


def test_a_client_that_leaves_between_requests_frees_its_socket_at_once(tiny):
    with serving(tiny(), {"server.timeout_seconds": 3600}) as server:
        for _ in range(20):
            with raw(server, json.dumps(SHORT).encode()) as client:
                assert client.recv(12) == b"HTTP/1.1 200"
                assert is_held(server, client)
                client.shutdown(socket.SHUT_WR)
                wait_until(lambda: not is_held(server, client))


def test_running_out_of_files_is_logged_once_and_passes(server, caplog, monkeypatch):
    def refuse(_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(socket.socket, "accept", refuse)
    with raw(server, json.dumps(SHORT).encode()) as client:
        wait_until(lambda: caplog.records)
        monkeypatch.undo()
        assert client.recv(12) == b"HTTP/1.1 200"
    assert 1 <= caplog.text.count("out of system resource") < 10


def test_a_burst_neither_fills_the_queue_nor_the_batch_for_another_caller(tiny):
    settings = {"server.api_keys": ["a", "b"], "server.limits.queue": 24, "composition.max_rows": 2}
    with serving(tiny(), settings) as server, ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(
                raw(server, json.dumps(ENDLESS | {"stream": False}).encode(), key="a")
            )
        wait_until(lambda: server.runtime.batch.stats.queued_rows == 10)
        refused = server.http.post(CHAT, json=SHORT, headers={"x-api-key": "a"})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert server.http.post(CHAT, json=SHORT, headers={"x-api-key": "b"}).status_code == 200
        assert server.runtime.batch.metrics.totals["requests"] == 1


def test_health_says_when_the_device_thread_is_stuck(tiny, monkeypatch):
    with serving(tiny(), {"server.stuck_seconds": 0.5}) as server:
        step, freed = Engine.run_round, threading.Event()
        monkeypatch.setattr(Engine, "run_round", lambda *given: freed.wait(60) and step(*given))
        with server.http.stream("POST", CHAT, json=SHORT | {"stream": True}) as response:
            wait_until(lambda: server.http.get("/health").status_code == 503)
            assert server.http.get("/health").json()["status"] == "stuck"
            freed.set()
            assert response.read().endswith(b"[DONE]\n\n")
        wait_until(lambda: server.http.get("/health").status_code == 200)


@pytest.mark.parametrize("fault", [MemoryError("out of memory"), FloatingPointError("NaN")])
def test_a_forward_that_raises_fails_only_the_request_at_fault(tiny, monkeypatch, fault):
    with serving(tiny()) as server:
        body, build = SHORT | {"max_tokens": 300, "seed": 1}, ModelWorker._build
        want = server.http.post(CHAT, json=body).json()["choices"][0]["message"]["content"]

        def failing(worker, work, samples):
            if any(item.row.open.seed == 13 for item in work):
                raise fault
            return build(worker, work, samples)

        monkeypatch.setattr(ModelWorker, "_build", failing)
        stream = server.openai.chat.completions.create(
            model="m", messages=HELLO, stream=True, extra_body=body
        )
        failed = server.http.post(CHAT, json=SHORT | {"seed": 13})
        assert (failed.status_code, str(fault) in failed.text) == (500, True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == want
        assert server.http.get("/health").status_code == 200


@pytest.mark.usefixtures("short_hits")
def test_metrics_count_what_ran(tiny):
    settings = {"composition.draft.model": tiny(), "composition.draft.num_draft_tokens": 3}
    with serving(tiny(), settings) as server:
        body = SHORT | {"max_tokens": 9, "temperature": 0}
        used = [server.http.post(CHAT, json=body).json()["usage"] for _ in range(2)]
        wait_until(lambda: server.metric("requests_total") == 2 and not server.metric("rows"))
        steps = sum(each["execution"]["steps"] for each in used)
        accepted = sum(each["execution"]["accepted_tokens"] for each in used)
        assert server.metric("time_to_first_token_seconds_count") == 2
        assert server.metric("inter_token_latency_seconds_count") == steps - 2
        assert server.metric("source_accepted_tokens_total", source="draft") == accepted > 0
        assert server.metric("source_proposed_tokens_total", source="echo") == 0
        assert server.metric("rows_per_forward_sum") == server.metric("forwards_total") > steps
        assert server.metric("tokens_per_forward_sum") == server.metric("forward_tokens_total")
        assert server.metric("cached_tokens_total") == used[0]["prompt_tokens"] - 1
        assert 0 < server.metric("kv_bytes") < server.metric("kv_budget_bytes")
        assert server.metric("queued_rows") == server.metric("preemptions_total") == 0
