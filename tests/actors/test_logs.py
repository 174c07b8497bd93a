"""What the log tells an operator of each request."""

import asyncio
import logging
import re
import time

import pytest

from stepfuse import Request
from stepfuse.actors import batch
from stepfuse.runtime.engine.worker import ModelWorker
from support.models import tokens_for
from support.serving import engine_of, opened

pytestmark = pytest.mark.anyio


def lines(caplog, start):
    found = (record.getMessage() for record in caplog.records)
    pairs = (re.findall(r"(\w+)=([\d.]+)\b", line) for line in found if line.startswith(start))
    return [{name: float(value) for name, value in own} for own in pairs]


async def test_a_requests_line_has_its_waits_its_cached_tokens_and_its_speed(
    tiny, caplog, monkeypatch, short_hits
):
    caplog.set_level(logging.INFO, "stepfuse")
    request = Request(prompt=tokens_for(0, 40), max_tokens=31, ignore_eos=True)
    async with opened(tiny(), {"composition.max_rows": 1}) as runtime:
        run = ModelWorker.run_round
        monkeypatch.setattr(ModelWorker, "run_round", lambda *own: time.sleep(0.02) or run(*own))
        async with runtime.stream(request) as running:
            await anext(running)
            await asyncio.gather(running.result(), runtime.generate(request))
    first, second = lines(caplog, "request ended")
    assert 0 < first["queue_seconds"] <= first["first_token_seconds"]
    assert 0.2 < second["queue_seconds"] <= second["first_token_seconds"]
    assert (first["cached_tokens"], second["cached_tokens"]) == (0, 39)
    assert 0 < first["tokens_per_second"] < 100


async def test_only_a_long_prefill_logs_its_progress(tiny, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "stepfuse")
    monkeypatch.setattr(batch, "_SECONDS_BETWEEN_PREFILL_LOGS", 0)
    async with opened(tiny()) as runtime:
        length = 4 * engine_of(runtime).target.scheduler.chunks.most
        for seed, size in enumerate((10, length)):
            await runtime.generate(Request(prompt=tokens_for(seed, size), max_tokens=3))
    progress = lines(caplog, "prefilling")
    done = [line["tokens"] for line in progress]
    assert {(line["request_id"], line["of"]) for line in progress} == {(1, length)}
    assert len(done) > 1
    assert done == sorted(set(done))
