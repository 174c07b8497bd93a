"""Runtimes and real servers for tests."""

import json
import os
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import NamedTuple

import anyio
import httpx
import openai
import pytest
from anyio.from_thread import BlockingPortal, start_blocking_portal
from prometheus_client.parser import text_string_to_metric_families

from stepfuse import Runtime
from stepfuse.api import server
from support.engines import config_for


def opened(folder, settings=None):
    return Runtime.open(config_for(folder, settings))


def engine_of(runtime, model=None):
    return runtime.batch.engines.engine(model or runtime.registry.default.name)


def evictions_of(runtime):
    """A list that gets an entry for each prefix that is evicted from now on."""
    memory, evictions = engine_of(runtime).memory, []
    evict = memory._evict

    def noting(**options):
        if evicted := evict(**options):
            evictions.append(options)
        return evicted

    memory._evict = noting
    return evictions


def outside_data(name):
    file = Path(os.environ.get("STEPFUSE_TEST_DATA", ""), name)
    if not file.exists():
        pytest.skip(f"STEPFUSE_TEST_DATA has no {name}")
    return [json.loads(line) for line in file.read_text().split("\n") if line]


def assert_same(got, want, tolerance=1e-3):
    for one, other in zip(got.choices, want.choices, strict=True):
        said = [
            (
                c.tokens,
                c.text,
                c.reasoning,
                c.finish_reason,
                [(t.name, t.arguments) for t in c.tool_calls],
            )
            for c in (one, other)
        ]
        assert said[0] == said[1]
        scored = [(*c.prompt_logprobs, *c.logprobs) for c in (one, other)]
        assert [e.token for e in scored[0]] == [e.token for e in scored[1]]
        values = [[e.logprob for e in entries] for entries in scored]
        assert values[0] == pytest.approx(values[1], abs=tolerance)
    assert got.usage.completion_tokens == want.usage.completion_tokens


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.002)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Server(NamedTuple):
    runtime: Runtime
    portal: BlockingPortal
    http: httpx.Client
    openai: openai.OpenAI
    port: int

    def anthropic(self, **options):
        import anthropic

        options = {"api_key": "none", "max_retries": 0} | options
        return anthropic.Anthropic(base_url=str(self.http.base_url), **options)

    def metric(self, name, **labels):
        return metrics_of(self.http)[name, *labels.values()]


def metrics_of(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(s.name.removeprefix("stepfuse_"), *s.labels.values()): s.value for s in samples}


@contextmanager
def serving(model, settings=None):
    """hypercorn on a loopback port, in a thread of its own."""

    @asynccontextmanager
    async def running(listener):
        # No keep-alive event unless a test asks, so that a stream's events don't depend on time.
        usual = {"model.aliases": ["m"], "server.keep_alive_seconds": 600}
        async with opened(model, usual | (settings or {})) as runtime:
            stop = anyio.Event()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(server.run, runtime, listener, stop.wait)
                await anyio.wait_all_tasks_blocked()
                yield runtime
                stop.set()

    with server.bind("127.0.0.1", 0) as listener, start_blocking_portal() as portal:
        port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        with (
            portal.wrap_async_context_manager(running(listener)) as runtime,
            httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
            openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
        ):
            yield Server(runtime, portal, http, client, port)
