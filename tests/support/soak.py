"""Unruly clients against a real server with a tiny model: python -m support.soak SECONDS"""

import asyncio
import json
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from stepfuse.runtime.backends import startup
from stepfuse.runtime.engine.loop import IDLE_SECONDS

startup.import_mlx_lm()

from support.adapters import write_adapter  # noqa: E402
from support.families import tool  # noqa: E402
from support.models import tokens_for, write_model  # noqa: E402
from support.probed import probed  # noqa: E402
from support.serving import metrics_of, wait_until  # noqa: E402

LONGEST_REQUEST = 240
# Worker threads and SQLite's cursors come and go, by about a third of this.
MOST_BYTES_KEPT = 40_000
FEATURES = [
    {},
    {"n": 3},
    {"logprobs": True, "top_logprobs": 3},
    {"guided_regex": "[a-z]{3,12}"},
    {
        "guided_json": {
            "type": "object",
            "properties": {"a": {"type": "boolean"}},
            "required": ["a"],
        }
    },
    {"tools": [tool("go", far={"type": "boolean"})], "tool_choice": "required"},
    {"adapter": "tuned"},
    {"prediction": {"type": "content", "content": "The river runs down"}},
    {"stop": ["e"], "presence_penalty": 1, "top_p": 0.9},
]
ENDINGS = (
    b"data: [DONE]",
    b"event: message_stop",
    b"event: response.completed",
    b"event: response.incomplete",
)
MANNERS = {
    "whole": 25,
    "streamed": 40,
    "leaves": 15,
    "bad body": 14,
    "stops reading": 3,
    "stops sending": 3,
}


def request_for(draw):
    words = tokens_for(draw.randrange(8), draw.choice([0, 40])) + tokens_for(
        draw.randrange(10**6), 4
    )
    text, most = " ".join(map(str, words)), draw.randint(1, 32)
    messages = [{"role": "user", "content": text}]
    return draw.choice(
        [
            *(
                ("chat/completions", {"messages": messages, "max_tokens": most} | own)
                for own in FEATURES
            ),
            (
                "completions",
                {"prompt": [text, "a"], "max_tokens": most, "echo": True, "logprobs": 1},
            ),
            ("responses", {"input": text, "max_output_tokens": most}),
            ("messages", {"messages": messages, "max_tokens": most}),
        ]
    )


async def visit(port, draw, manner, timeout):
    """Returns the status, or None if it wasn't waited for."""
    path, fields = request_for(draw)
    fields["stream"] = manner != "whole"
    if manner == "stops reading":  # more than the kernel's buffers take
        path, fields = (
            "completions",
            {
                "prompt": [5] * 200,
                "echo": True,
                "logprobs": 20,
                "n": 1,
                "max_tokens": 200,
                "stream": True,
            },
        )
    body = json.dumps(fields).encode()
    if manner == "bad body":
        body = draw.choice([body[:-5], b"[" * 500, b"\xff", b'{"messages": 5}', b" " * 300_000])
    key = f"idempotency-key: {draw.random()}\r\n" * (draw.random() < 0.15)
    head = f"POST /v1/{path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n{key}"
    head += f"x-api-key: key{draw.randrange(3)}\r\ncontent-length: {len(body)}\r\n\r\n"
    loop = asyncio.get_running_loop()
    with socket.socket() as client:
        client.setblocking(False)
        if manner == "stops reading":
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        await loop.sock_connect(client, ("127.0.0.1", port))
        await loop.sock_sendall(
            client, head.encode() + body[: -1 if manner == "stops sending" else None]
        )
        if manner in ("leaves", "stops reading"):
            await asyncio.sleep(draw.random() * 3 if manner == "leaves" else 4 * timeout)
            return None
        reply = b""
        while more := await loop.sock_recv(client, 2**16):
            reply += more
    status = int(reply[9:12])
    expected = {"bad body": (400, 413), "stops sending": (408,)}.get(manner, (200, 429))
    assert status in expected, (manner, fields, reply[:600])
    if (status, manner) == (200, "streamed"):
        assert any(ending in reply for ending in ENDINGS), (fields, reply[-600:])
    return status


async def storm(port, clients, seconds, seed, timeout):
    tally, end = Counter(), time.monotonic() + seconds

    async def client(draw):
        while time.monotonic() < end:
            (manner,) = draw.choices(list(MANNERS), list(MANNERS.values()))
            status = await asyncio.wait_for(visit(port, draw, manner, timeout), LONGEST_REQUEST)
            tally[manner, status] += 1
            await asyncio.sleep(status == 429)

    await asyncio.gather(*(client(random.Random(f"{seed} {at}")) for at in range(clients)))
    return tally


def check_nothing_is_kept(port, call, settle, timeout, count):
    """Sends the same requests twice. The second time must leave no more memory in use than
    the first. This finds a leak far too small to show in the process's size."""

    async def repeat():
        async def client(first):
            for seed in range(first, count, 4):
                manner = ("whole", "streamed", "streamed", "bad body")[seed // 4 % 4]
                await visit(port, random.Random(seed), manner, timeout)

        await asyncio.gather(*map(client, range(4)))

    sizes = [call("live_bytes")]
    for _ in range(2):
        asyncio.run(repeat())
        settle()
        sizes.append(call("live_bytes"))
    kept = sizes[2] - sizes[1]
    print(f"{count} more requests left {kept} bytes behind.")
    assert kept < MOST_BYTES_KEPT, f"a leak: {count} requests left {kept} bytes behind"


@contextmanager
def soaked(folder, seconds, clients=256, timeout=5, shares=(0.2, 0.4, 0.4), idle=IDLE_SECONDS):
    """The first share of the time fills the caches. Memory must not grow much after it.

    Then yields the tally, a function that checks for small leaks, and `probed`'s function.
    """
    for name in ("model", "drafter"):
        (folder / name).mkdir()
    model, drafter = (
        write_model(folder / "model", "llama"),
        write_model(folder / "drafter", "llama", blur=0.3),
    )
    settings = [
        *(
            "composition.preset=auto",
            "composition.paged_kv.block_size=16",
            "memory.kv_budget=12MiB",
        ),
        *(f"composition.draft.model={drafter}", "composition.draft.adaptive=true"),
        *(f"adapters.tuned={write_adapter(folder, model, 0)[0]}", "checkpoints.size=4MiB"),
        *(f"server.timeout_seconds={timeout}", 'server.api_keys=["key0", "key1", "key2"]'),
        *("server.limits.body_bytes=200000", "server.limits.queue=256"),
    ]
    with probed(model, *settings) as (process, http, call):
        call("set_idle_seconds", idle)
        http.headers.update({"x-api-key": "key0", "connection": "close"})
        server = psutil.Process(process.pid)

        def held():
            sockets, metrics = len(server.net_connections()), metrics_of(http)
            counts = {name: metrics[name,] for name in ("rows", "queued_rows", "tasks")}
            return counts | {"sockets": sockets}

        def settle():
            wait_until(lambda: time.sleep(0.2) or held() == began)

        def resting_size():
            time.sleep(idle + 1)  # an idle server gives its spare buffers back
            return server.memory_info().rss >> 20

        def all_pages_are_free():
            """The longest prompt needs the whole budget, so one lost page would fail it."""
            prompt = [7] * (http.get("/v1/capabilities").json()["max_context"] - 1)
            return http.post("/v1/completions", json={"prompt": prompt}).status_code == 200

        began, sizes = held(), [resting_size()]
        for share in shares:
            tally = asyncio.run(
                storm(http.base_url.port, clients, seconds * share, len(sizes), timeout)
            )
            try:
                settle()
            finally:
                sizes.append(resting_size())
                print(
                    dict(sorted(tally.items(), key=str)),
                    held(),
                    f"{sizes[-1]} MiB",
                    sep="\n",
                    flush=True,
                )
        assert all_pages_are_free()
        metrics = metrics_of(http)
        print({name: metrics[f"{name}_total",] for name in ("requests", "forwards", "preemptions")})
        print(f"It began with {began} and {sizes[0]} MiB.")
        assert http.get("/health").status_code == 200
        assert sizes[-1] < 1.1 * sizes[1] + 32, f"memory grew: {sizes} MiB"
        yield tally, partial(check_nothing_is_kept, http.base_url.port, call, settle, timeout), call


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        soaked(Path(scratch), float(sys.argv[1])) as (_, check_for_leaks, _),
    ):
        check_for_leaks(1024)
