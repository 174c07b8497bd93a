"""Runs the application on hypercorn until a signal comes."""

import logging
import os
import signal
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
import hypercorn.asyncio

from stepfuse.actors.supervisor import Runtime
from stepfuse.api.app import create_app
from stepfuse.config.errors import ConfigError
from stepfuse.config.loading import Config
from stepfuse.config.log import log

# Time for clients to take their last events.
_GOODBYE_SECONDS = 2
_STOPPING = "the server is shutting down"


async def serve(config: Config) -> None:
    # Bound before the model loads, so that a taken port is known at once.
    with bind(config.server.host, config.server.port) as listener:
        async with Runtime.open(config) as runtime:
            await run(runtime, listener, partial(_until_signal, runtime))


def bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"server.host {host!r} is not an address: {error}") from None
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


async def run(
    runtime: Runtime, listener: socket.socket, until: Callable[[], Awaitable[object]]
) -> None:
    host, port = listener.getsockname()[:2]
    options = hypercorn.Config()
    options.backlog = 2048
    try:
        listener.listen(options.backlog)
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    options.bind = [f"fd://{os.dup(listener.fileno())}"]
    options.errorlog = logging.getLogger("hypercorn.error")
    # Longer than clients keep idle connections, or both ends would close one at the same moment.
    options.keep_alive_timeout = 75
    options.graceful_timeout = _GOODBYE_SECONDS

    async def shut_down() -> None:
        await until()
        log.info("shutting down")
        runtime.stop(_STOPPING)
        # On Python 3.12 and later, hypercorn waits for ever on a client that doesn't read.
        tasks.cancel_scope.deadline = anyio.current_time() + 2 * _GOODBYE_SECONDS

    traits = runtime.served.traits
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    log.info("ready", url=url, device=traits.device, dtype=traits.dtype, context=traits.max_context)
    app: Any = create_app(runtime)
    # A task of its own: hypercorn's shutdown leaves the task that ran it marked as cancelled.
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(partial(hypercorn.asyncio.serve, app, options, shutdown_trigger=shut_down))


async def _until_signal(runtime: Runtime) -> None:
    """SIGTERM lets running requests go on for a while. SIGINT, or a second signal, doesn't."""
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        if await anext(signals) == signal.SIGINT:
            return
        seconds = runtime.config.server.drain_seconds
        log.info("draining", seconds=seconds)
        runtime.refuse(_STOPPING)
        deadline = anyio.current_time() + seconds
        while runtime.busy and anyio.current_time() < deadline:
            with anyio.move_on_after(0.05):
                await anext(signals)
                return


def _cannot_listen(host: str, port: int, error: OSError) -> ConfigError:
    return ConfigError(
        f"can't listen on {host} port {port}: {error.strerror}; see --host and --port"
    )
