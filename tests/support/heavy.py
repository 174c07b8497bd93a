"""Sends heavy requests beside a live stream: python -m support.heavy [WORDS OF A CASE]..."""

import json
import os
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from stepfuse.runtime.backends import startup

startup.import_mlx_lm()

from support.heavy_requests import CASES, CHAT, CONTEXT, HELLO, IMAGE_CASES, KV_CASES  # noqa: E402
from support.models import SMOL, SMOLVLM, write_model  # noqa: E402
from support.pooling import write_pooling  # noqa: E402
from support.processes import served  # noqa: E402
from support.serving import metrics_of, wait_until  # noqa: E402

SETTINGS = ("composition.preset=auto", "composition.fill=true", "memory.kv_budget=4GiB")
_LIVE_ROWS, _FORWARDS_BEFORE_LEAVING = 8, 12


class Effect(NamedTuple):
    longest_gap: float
    """In seconds, between two of the live stream's events."""
    growth: int
    """The server's peak in MiB over what it held before."""
    kv_growth: int
    """Likewise for its KV, which is a part of that once it is written."""


def write_small_model(folder, **changes):
    """Its own work and KV are next to nothing, so all that is left is the server's."""
    small = {"num_hidden_layers": 1, "head_dim": 8}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    return write_model(folder, "llama", max_position_embeddings=CONTEXT, **small, **changes)


def retrieval_settings(folder):
    """Adds a small embedder and a small reranker."""
    folders = {name: write_pooling(folder, name, size=32) for name in ("bert", "bert-scores")}
    return [
        setting
        for name, own in folders.items()
        for setting in (f"models.{name}.id={own}", f"models.{name}.preload=true")
    ]


@contextmanager
def _repeating(work):
    stop = threading.Event()
    thread = threading.Thread(target=work, args=[stop])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def beside_a_stream(case, process, http):
    """Checks the case's answer, and that the stream went on."""
    body = case.body() | {"stream": True} if case.leaves else case.body()
    body, server = json.dumps(body, ensure_ascii=False).encode(), psutil.Process(process.pid)
    times, sizes, kv = [], [], [0]

    def listen(stop):
        endless = {"messages": HELLO, "ignore_eos": True, "stream": True, "n": _LIVE_ROWS}
        options = {"json": endless, "headers": {"x-api-key": "live"}, "timeout": 600}
        with httpx.stream("POST", http.base_url.join(CHAT), trust_env=False, **options) as live:
            for _ in live.iter_raw():
                times.append(time.monotonic())
                if stop.is_set():
                    return

    def weigh(stop):
        while not stop.wait(0.005):
            sizes.append(server.memory_info().rss)

    def weigh_kv(stop):
        while not stop.wait(0.03):
            kv.append(max(kv[-1], metrics_of(http)["kv_bytes",]))

    with _repeating(listen), _repeating(weigh), _repeating(weigh_kv):
        wait_until(lambda: len(times) > 20 and sizes and kv[1:])
        first, before, kv_before = len(times) - 1, sizes[-1], kv[-1]
        for _ in range(case.sends or 1):
            _send(case, body, http)
        wait_until(lambda: time.sleep(0.02) or metrics_of(http)["rows",] == _LIVE_ROWS)
        heard = len(times)
        wait_until(lambda: len(times) > heard + 1)
    gaps = (later - earlier for earlier, later in zip(times[first:], times[first + 1 :]))  # noqa: B905
    return Effect(max(gaps), (max(sizes) - before) >> 20, int(kv[-1] - kv_before) >> 20)


def _send(case, body, http):
    headers = {"idempotency-key": str(hash(body))} if case.sends else {}
    with http.stream("POST", case.path, content=body, headers=headers, timeout=600) as reply:
        if case.refusal or reply.status_code != 200:
            assert case.refusal in reply.read().decode(), reply.text[:300]
            assert case.refusal and reply.status_code in (400, 413), reply.text[:300]  # noqa: PT018
        elif case.leaves:
            wanted = metrics_of(http)["forwards_total",] + _FORWARDS_BEFORE_LEAVING
            wait_until(lambda: time.sleep(0.02) or metrics_of(http)["forwards_total",] > wanted)
        else:
            end = b""
            for piece in reply.iter_raw():
                end = (end + piece)[-300:]
            assert end.endswith((b"}", b"]", b"\n\n")), end
            assert b'"error":{' not in end, end


def _with_a_real_tokenizer(folder):
    from huggingface_hub import hf_hub_download

    write_small_model(folder, vocab_size=49152)
    (folder / "tokenizer.json").write_bytes(
        Path(hf_hub_download(SMOL, "tokenizer.json")).read_bytes()
    )
    return folder


def main(words):
    """Each case has a new server, which has no freed memory to use again."""
    with tempfile.TemporaryDirectory() as scratch:
        small = os.environ.get("STEPFUSE_MODEL") or _with_a_real_tokenizer(Path(scratch))
        retrieval = retrieval_settings(Path(scratch))
        print(f"{'':44} {'gap, s':>6} {'MiB':>5} {'KV, MiB':>8}")
        for model, cases in ((small, CASES), (SMOL, KV_CASES), (SMOLVLM, IMAGE_CASES)):
            for name, case in cases.items():
                if not words or any(each in name for each in words):
                    with served(model, *SETTINGS, *retrieval) as (process, http):
                        gap, growth, kv = beside_a_stream(case, process, http)
                    print(f"{name:44} {gap:6.2f} {growth:5} {kv:8}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
