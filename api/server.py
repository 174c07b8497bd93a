"""Runs the application on hypercorn until a signal comes."""

import asyncio
import gc
import logging
import signal
import socket
import ssl
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
import hypercorn.asyncio
from hypercorn.asyncio import run as hypercorn_run
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.config import Sockets

from stepfuse.actors.models.startup import import_libraries
from stepfuse.actors.supervisor import Runtime
from stepfuse.api import signals
from stepfuse.api.app import application
from stepfuse.api.http.access import api_keys, is_loopback
from stepfuse.api.http.connection import DROP
from stepfuse.api.http.listener import (
    Listener,
    allow_many_sockets,
    bind,
    cannot_listen,
    tls_context,
)
from stepfuse.config.loading import Config
from stepfuse.config.log import log
from stepfuse.config.process import owning_process
from stepfuse.config.settings import ServerSettings

# Time for clients to take their last events.
_GOODBYE_SECONDS = 2
# A step of many rows makes thousands of short-lived objects. Python would collect every 700.
_OBJECTS_BEFORE_COLLECTING = 50_000
# The engine gives up the interpreter at each NumPy call, hundreds of times a step. While a large
# request keeps another thread busy, Python would make it wait 5 ms to get it back each time.
_SWITCH_SECONDS = 0.0005
_STOPPING = "the server is shutting down"


class _Options(hypercorn.Config):
    def __init__(self, listener: Listener, settings: ServerSettings) -> None:
        super().__init__()
        self._listener, self._tls = listener, tls_context(settings)
        self.backlog, self.errorlog = 2048, logging.getLogger("hypercorn.error")
        # It also bounds the wait for a request's headers.
        self.keep_alive_timeout = self.ssl_handshake_timeout = settings.timeout_seconds
        self.graceful_timeout = _GOODBYE_SECONDS

    @property
    def ssl_enabled(self) -> bool:
        return self._tls is not None

    def create_ssl_context(self) -> ssl.SSLContext | None:
        return self._tls

    def create_sockets(self) -> Sockets:
        own: list[socket.socket] = [self._listener]
        return Sockets(own, [], []) if self._tls else Sockets([], own, [])


class _Connection(TCPServer):
    """hypercorn's own keeps the socket of a client that has left until it has idled out."""

    _left = False

    async def _read_data(self) -> None:
        await super()._read_data()
        self._left = True
        await self.idle_task.stop()

    async def _idle_timeout(self) -> None:
        if not self._left:
            await super()._idle_timeout()

    async def _close(self) -> None:
        with suppress(TimeoutError):  # the kernel has cut it
            await super()._close()


@asynccontextmanager
async def opened(config: Config) -> AsyncIterator[Runtime]:
    """For a process of our own. Loading makes a million objects that last, and the collector
    would walk them again and again, then and later.

    A frozen object is never collected, so a model that may be unloaded must come after that.
    """
    gc.disable()
    thresholds, switch = gc.get_threshold(), sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.set_threshold(_OBJECTS_BEFORE_COLLECTING)
    try:
        if config.models:
            import_libraries()
            gc.freeze()
        with owning_process():
            async with Runtime.open(config) as runtime:
                if not config.models:
                    gc.freeze()
                gc.enable()
                yield runtime
    finally:
        sys.setswitchinterval(switch)
        gc.set_threshold(*thresholds)
        gc.enable()


async def serve(config: Config) -> None:
    # What can be wrong here is known before the model loads.
    api_keys(config.server)
    tls_context(config.server)
    allow_many_sockets()
    with bind(config.server.host, config.server.port) as listener:
        async with opened(config) as runtime:
            await run(runtime, listener, partial(_until_end, runtime))
            if runtime.ranks_lost.done():
                raise runtime.ranks_lost.result()


async def run(runtime: Runtime, listener: Listener, until: Callable[[], Awaitable[object]]) -> None:
    settings, (host, port) = runtime.config.server, listener.getsockname()[:2]
    options, routes = _Options(listener, settings), application(runtime, is_loopback(host))
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # for the unread end of a reply that is already sent
        patience = round(1000 * (settings.timeout_seconds + _GOODBYE_SECONDS))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)
    try:
        listener.listen(options.backlog)
    except OSError as error:
        raise cannot_listen(host, port, error) from None
    if not is_loopback(host) and not api_keys(settings):
        log.warning(f"anyone who can reach {host} can use the model: set server.api_keys")

    async def app(scope: Any, receive: Any, send: Any) -> None:
        await routes({**scope, DROP: partial(listener.drop, scope.get("client"))}, receive, send)

    async def shut_down() -> None:
        await until()
        log.info("shutting down")
        runtime.stop(_STOPPING)
        # On Python 3.12 and later, hypercorn waits for ever on a client that doesn't read.
        tasks.cancel_scope.deadline = anyio.current_time() + 2 * _GOODBYE_SECONDS

    known = runtime.capabilities
    model = {"device": "device", "dtype": "dtype", "context": "max_context"}
    url = f"http{'s' * options.ssl_enabled}://{f'[{host}]' if ':' in host else host}:{port}"
    log.info("ready", url=url, **{name: known[key] for name, key in model.items() if key in known})
    vars(hypercorn_run)["TCPServer"] = _Connection
    # A task of its own: hypercorn's shutdown leaves the task that ran it marked as cancelled.
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(partial(hypercorn.asyncio.serve, app, options, shutdown_trigger=shut_down))


async def _until_end(runtime: Runtime) -> None:
    async def until_ranks_lost() -> None:
        await asyncio.shield(runtime.ranks_lost)
        await anyio.sleep(_GOODBYE_SECONDS)  # /health says why meanwhile
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(until_ranks_lost)
        await _until_signal(runtime)
        tasks.cancel_scope.cancel()


async def _until_signal(runtime: Runtime) -> None:
    """SIGTERM lets running requests go on for a while. SIGINT, or a second signal, doesn't."""
    with signals.handlers_kept(), anyio.open_signal_receiver(*signals.STOPPING) as received:
        if await anext(received) == signal.SIGINT:
            return
        seconds = runtime.config.server.drain_seconds
        log.info("draining", seconds=seconds)
        runtime.refuse(_STOPPING)
        deadline = anyio.current_time() + seconds
        while runtime.busy and anyio.current_time() < deadline:
            with anyio.move_on_after(0.05):
                await anext(received)
                return
