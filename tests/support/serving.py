"""Runtimes and real servers for tests."""

import time
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

import anyio
import httpx
import openai
from anyio.from_thread import BlockingPortal, start_blocking_portal

from stepfuse import Runtime
from stepfuse.api import server
from support.engines import config_for


def opened(folder, settings=None):
    return Runtime.open(config_for(folder, settings))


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


@contextmanager
def serving(model, settings=None):
    """hypercorn on a loopback port, in a thread of its own."""

    @asynccontextmanager
    async def running(listener):
        async with opened(model, {"model.aliases": ["m"]} | (settings or {})) as runtime:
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
