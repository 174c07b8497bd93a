"""Unruly clients against a real server with four tiny models: python -m support.soak SECONDS"""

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
from support.pooling import prose, write_pooling  # noqa: E402
from support.probed import probed  # noqa: E402
from support.serving import metrics_of, wait_until  # noqa: E402

LONGEST_REQUEST = 240
# Worker threads and SQLite's cursors come and go, by about a third of this.
MOST_BYTES_KEPT = 40_000
# Each model's share of the requests. The dense one is the default.
MODELS = {"dense": 45, "hybrid": 25, "on-demand": 20, "embedder": 10}
KV_BUDGET = 12 * 2**20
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


def request_for(draw, model):
    if model == "embedder":
        texts = [prose(draw.random(), draw.randint(1, 60)) for _ in range(draw.randint(1, 8))]
        return "embeddings", {"input": texts}
    features = FEATURES + [{"adapter": "tuned"}] * (model == "dense")
    words = tokens_for(draw.randrange(8), draw.choice([0, 40])) + tokens_for(
        draw.randrange(10**6), 4
    )
    text, most = " ".join(map(str, words)), draw.randint(1, 32)
    messages = [{"role": "user", "content": text}]
    return draw.choice(
        [
            *(
                ("chat/completions", {"messages": messages, "max_tokens": most} | own)
                for own in features
            ),
            (
                "completions",
                {"prompt": [text, "a"], "max_tokens": most, "echo": True, "logprobs": 1},
            ),
            ("responses", {"input": text, "max_output_tokens": most}),
            ("messages", {"messages": messages, "max_tokens": most}),
        ]
    )


async def visit(port, draw, model, manner, timeout):
    """Returns the status, or None if it wasn't waited for."""
    path, fields = request_for(draw, model)
    if generates := model != "embedder":
        fields["stream"] = manner != "whole"
    if generates and manner == "stops reading":  # more than the kernel's buffers take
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
    if model != "dense":
        fields["model"] = model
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
    if generates and (status, manner) == (200, "streamed"):
        assert any(ending in reply for ending in ENDINGS), (fields, reply[-600:])
        assert b'"error":{' not in reply, (fields, reply[-600:])  # a 5xx after the header
    return status


async def storm(port, clients, seconds, seed, timeout, metrics):
    """Returns a count of each model, manner and status, and the unloads amid the clients."""
    tally, unloads, end = Counter(), 0, time.monotonic() + seconds
    shares, answered = dict(MODELS), asyncio.Event()

    async def client(draw):
        while time.monotonic() < end:
            model, manner = pick(draw, shares), pick(draw, MANNERS)
            visiting = visit(port, draw, model, manner, timeout)
            status = await asyncio.wait_for(visiting, LONGEST_REQUEST)
            tally[model, manner, status] += 1
            if (model, status) == ("on-demand", 200):
                answered.set()
            await asyncio.sleep(status == 429)

    async def come_and_go():
        """Once the model on demand has answered, clients leave it alone until it is unloaded."""
        nonlocal unloads
        while True:
            await answered.wait()
            shares["on-demand"] = 0
            while (await asyncio.to_thread(metrics))["model_loaded", "on-demand"]:
                await asyncio.sleep(0.5)
            unloads += 1
            answered.clear()
            shares.update(MODELS)

    async with asyncio.TaskGroup() as tasks:
        watching = tasks.create_task(come_and_go())
        await asyncio.gather(*(client(random.Random(f"{seed} {at}")) for at in range(clients)))
        watching.cancel()
    return tally, unloads


def pick(draw, shares):
    return draw.choices(list(shares), list(shares.values()))[0]


def total(tally, key):
    """Sums the counts by what `key` makes of a model, a manner and a status."""
    sums = Counter()
    for case, count in tally.items():
        sums[key(*case)] += count
    return sums


def check_every_model_took_part(tally, unloads, metrics):
    """`metrics` are the server's, by a name and a model."""
    replies = total(tally, lambda model, _, status: (model, status))
    for model in MODELS:
        loads = metrics["model_loads_total", model]
        print(
            f"{model}: {replies[model, 200]} whole replies, "
            f"{metrics['model_requests_total', model]:.0f} requests admitted, "
            f"{metrics['model_forwards_total', model]:.0f} forwards, "
            f"{loads:.0f} loads, {loads - metrics['model_loaded', model]:.0f} unloads"
        )
    print(f"on-demand was unloaded {unloads} times while clients ran.")
    idle = [m for m in MODELS if not (replies[m, 200] and metrics["model_forwards_total", m])]
    assert not idle, f"these models served nothing: {', '.join(idle)}"
    assert unloads, "no model was unloaded while clients ran"


def check_nothing_is_kept(port, call, settle, timeout, count):
    """Sends the same requests twice. The second time must leave no more memory in use than
    the first. This finds a leak far too small to show in the process's size."""

    async def repeat():
        async def client(first):
            for seed in range(first, count, 4):
                manner = ("whole", "streamed", "streamed", "bad body")[seed // 4 % 4]
                draw = random.Random(seed)
                await visit(port, draw, pick(draw, MODELS), manner, timeout)

        await asyncio.gather(*map(client, range(4)))

    sizes = [call("live_bytes")]
    for _ in range(2):
        asyncio.run(repeat())
        settle()
        sizes.append(call("live_bytes"))
    kept = sizes[2] - sizes[1]
    print(f"{count} more requests left {kept} bytes behind.")
    assert kept < MOST_BYTES_KEPT, f"a leak: {count} requests left {kept} bytes behind"


def write_models(folder):
    """Returns the default model, and the settings of all."""

    def written(name, kind, **changes):
        (folder / name).mkdir()
        return write_model(folder / name, kind, **changes)

    folders = {
        "dense": written("dense", "llama"),
        "drafter": written("drafter", "llama", blur=0.3),
        "hybrid": written("hybrid", "hybrid"),
        "on-demand": written("on-demand", "qwen2"),
        "embedder": write_pooling(folder, "bert"),
    }
    sizes = {name: (own / "model.safetensors").stat().st_size for name, own in folders.items()}
    # KV has all of its own budget only while the model on demand is away.
    budget = KV_BUDGET + sum(sizes.values()) - sizes["on-demand"] // 2
    return folders["dense"], [
        *(f"memory.budget={budget}", f"memory.kv_budget={KV_BUDGET}"),
        *("composition.preset=auto", "composition.paged_kv.block_size=16"),
        *(f"composition.draft.model={folders['drafter']}", "composition.draft.adaptive=true"),
        f"adapters.tuned={write_adapter(folder, folders['dense'], 0)[0]}",
        *(f"models.{name}.id={folders[name]}" for name in MODELS if name != "dense"),
        *("models.hybrid.preload=true", "models.embedder.preload=true"),
        "models.on-demand.idle_seconds=0.5",
    ]


@contextmanager
def soaked(folder, seconds, clients=256, timeout=5, shares=(0.2, 0.4, 0.4), idle=IDLE_SECONDS):
    """The first share of the time fills the caches. Memory must not grow much after it.

    Then yields the tally, a function that checks for small leaks, and `probed`'s function.
    """
    model, settings = write_models(folder)
    settings += [
        *(f"server.timeout_seconds={timeout}", 'server.api_keys=["key0", "key1", "key2"]'),
        *("server.limits.body_bytes=200000", "server.limits.queue=256", "checkpoints.size=4MiB"),
    ]
    with probed(model, *settings) as (process, http, call):
        call("set_idle_seconds", idle)
        http.headers.update({"x-api-key": "key0", "connection": "close"})
        server = psutil.Process(process.pid)

        def metrics():
            """The default model's label is its folder."""
            found = metrics_of(http).items()
            return {tuple("dense" if e == str(model) else e for e in key): n for key, n in found}

        def held():
            sockets, now = len(server.net_connections()), metrics()
            counts = {name: now[name,] for name in ("rows", "queued_rows", "tasks")}
            return counts | {"sockets": sockets, "on-demand": now["model_loaded", "on-demand"]}

        def settle():
            wait_until(lambda: time.sleep(0.2) or held() == began)

        def resting_size():
            time.sleep(idle + 1)  # an idle server gives its spare buffers back
            return server.memory_info().rss >> 20

        def check_all_pages_are_free():
            """The longest prompt needs all the KV budget, so any model's lost page fails it."""
            http.post("/v1/completions", json={"prompt": [7], "max_tokens": 1})  # it may be away
            prompt = [7] * (http.get("/v1/capabilities").json()["max_context"] - 1)
            reply = http.post("/v1/completions", json={"prompt": prompt})
            assert reply.status_code == 200, f"a page was lost: {reply.text}"

        began, sizes = held(), [resting_size()]
        port, tally, unloads = http.base_url.port, Counter(), 0
        for share in shares:
            storming = storm(port, clients, seconds * share, len(sizes), timeout, metrics)
            own, own_unloads = asyncio.run(storming)
            tally, unloads = tally + own, unloads + own_unloads
            try:
                settle()
            finally:
                sizes.append(resting_size())
                by_manner = sorted(total(own, lambda _, *rest: rest).items(), key=str)
                print(dict(by_manner), held(), f"{sizes[-1]} MiB", sep="\n", flush=True)
        now = metrics()
        print({name: now[f"{name}_total",] for name in ("requests", "forwards", "preemptions")})
        check_every_model_took_part(tally, unloads, now)
        check_all_pages_are_free()
        print(f"It began with {began} and {sizes[0]} MiB.")
        assert http.get("/health").status_code == 200
        assert sizes[-1] < 1.1 * sizes[1] + 32, f"memory grew: {sizes} MiB"
        yield tally, partial(check_nothing_is_kept, port, call, settle, timeout), call


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        soaked(Path(scratch), float(sys.argv[1])) as (_, check_for_leaks, _),
    ):
        check_for_leaks(1024)
