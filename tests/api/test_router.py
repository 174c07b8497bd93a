"""Two real workers behind vllm-router, as `just route` runs it."""

import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from support.models import tokens_for
from support.processes import served
from support.serving import metrics_of, wait_until

CHAT = "/v1/chat/completions"
pytestmark = pytest.mark.skipif(not shutil.which("vllm-router"), reason="needs vllm-router")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def is_up(http):
    with suppress(httpx.TransportError):
        return http.get("/health").is_success


@pytest.fixture
def cluster(tiny):
    with ExitStack() as stack:
        settings = ("sampling.temperature=0", 'server.api_keys=["key"]', 'model.aliases=["m"]')
        workers = [stack.enter_context(served(tiny(), *settings)) for _ in range(2)]
        urls, port = [str(http.base_url) for _, http in workers], free_port()
        flags = ["--port", port, "--prometheus-port", free_port(), "--api-key", "key"]
        command = ["just", "route", *flags, "--worker-urls", *urls]
        router = subprocess.Popen(command, cwd=Path(__file__).parent, start_new_session=True)
        stack.enter_context(router)
        stack.callback(os.killpg, router.pid, signal.SIGKILL)
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        for client in (stack.enter_context(http), *(own for _, own in workers)):
            client.headers["authorization"] = "Bearer key"
        wait_until(lambda: is_up(http))
        yield http, workers


def test_routing(cluster):
    http, workers = cluster

    def chat(messages, **fields):
        body = {"model": "m", "messages": messages, "max_tokens": 8, "ignore_eos": True}
        return http.post(CHAT, json=body | fields)

    def opening(seed):
        return [{"role": "user", "content": " ".join(map(str, tokens_for(seed, 60)))}]

    def rows():
        return [metrics_of(own)["rows",] for _, own in workers]

    # Streams, grammars and the other protocols pass through.
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [17, 42]}}}
    lines = chat(opening(0), stream=True, ignore_eos=False, response_format=schema).text.split("\n")
    deltas = [
        json.loads(line[6:])["choices"][0]["delta"] for line in lines if line.startswith("data: {")
    ]
    assert "".join(delta.get("content", "") for delta in deltas) in ("17", "42")
    assert "data: [DONE]" in lines
    for path, body in (
        ("responses", {"input": "a", "max_output_tokens": 2}),
        ("messages", {"messages": opening(0), "max_tokens": 2}),
    ):
        assert http.post(f"/v1/{path}", json=body | {"model": "m"}).status_code == 200

    # While one worker is busy, a new conversation goes to the other. Both then stay where they are.
    talks = [opening(1), opening(2)]
    endless = {"model": "m", "messages": talks[0], "ignore_eos": True, "stream": True}
    with http.stream("POST", CHAT, json=endless):
        wait_until(lambda: sum(rows()) == 1)
        idle = workers[rows().index(0)][1]
        before = metrics_of(idle)["forwards_total",]
        lengths = [0, chat(talks[1]).json()["usage"]["prompt_tokens"]]
        assert metrics_of(idle)["forwards_total",] > before
    wait_until(lambda: not sum(rows()))
    lengths[0] = http.post("/tokenize", json={"messages": talks[0]}).json()["count"]
    for _ in range(3):
        for at, talk in enumerate(talks):
            talk += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "More?"}]
            usage = chat(talk).json()["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] >= lengths[at]
            lengths[at] = usage["prompt_tokens"]

    # A resumable request comes back to the worker that has its reply.
    keyed = {
        "json": endless | {"messages": talks[1], "max_tokens": 8},
        "headers": {"Idempotency-Key": "a"},
    }
    first = http.post(CHAT, **keyed).text.split("\n\n")
    keyed["headers"]["Last-Event-ID"] = first[2].split("\n")[0].removeprefix("id: ")
    assert http.post(CHAT, **keyed).text.split("\n\n") == first[3:]

    said = [chat(talk).json()["choices"] for talk in talks]
    workers[0][0].kill()
    workers[0][0].wait()
    for _ in range(3):
        assert [chat(talk).json()["choices"] for talk in talks] == said
