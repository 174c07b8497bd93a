"""The one thread that loads, evaluates and frees everything MLX."""

import asyncio
import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import Context
from copy import copy
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from stepfuse.config.errors import UnavailableError
from stepfuse.runtime.engine.loop import EngineLoop, drop_locals

T = TypeVar("T")
# A long call keeps the thread for this long before it lends it to the loop.
_SLICE_SECONDS = 0.02
_EXIT_SECONDS = 15
_running: set["DeviceThread"] = set()


class DeviceThread:
    """Runs calls in order, and the engine's loop while no call waits.

    A cancelled caller stops waiting, but a call that began goes on.
    """

    def __init__(self, last: Callable[[], object]) -> None:
        """`last` frees what the calls have made. It runs on the thread, as that ends."""
        if any(thread.is_stuck() for thread in _running.copy()):
            raise UnavailableError("MLX is stuck since a rank was lost: start another process")
        self._last = last
        self._loop: EngineLoop | None = None
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._ended: Future[None] = Future()
        self._ended.set_running_or_notify_cancel()  # so that a caller who leaves can't cancel it
        self._began: float | None = None
        self._waited_for: set[Future[Any]] = set()
        self._abandoned_for: Exception | None = None
        self._thread = threading.Thread(target=self._serve, name="stepfuse-device", daemon=True)
        _running.add(self)
        self._thread.start()

    @property
    def busy_seconds(self) -> float:
        """How long the round, the call or the call's slice that it is in has taken."""
        return time.monotonic() - began if (began := self._began) else 0.0

    def run_loop(self, loop: EngineLoop | None) -> None:
        """Starts the loop, or with None stops it."""
        self.submit(lambda: setattr(self, "_loop", loop))

    def submit(self, function: Callable[[], None]) -> None:
        """Has the thread call a function that never raises, and doesn't wait for that."""
        self._calls.put(function)

    async def call(self, function: Callable[[], T]) -> T:
        future: Future[T] = Future()

        def job() -> None:
            if future.done() or not future.set_running_or_notify_cancel():
                return
            try:
                settle = partial(future.set_result, function())
            except BaseException as error:
                drop_locals(error)
                settle = partial(future.set_exception, error)
            with suppress(InvalidStateError):
                settle()

        self._waited_for.add(future)
        try:
            if self._abandoned_for:
                raise copy(self._abandoned_for)
            self._calls.put(job)
            return await asyncio.wrap_future(future)
        finally:
            self._waited_for.discard(future)

    def abandon(self, error: Exception) -> None:
        """Gives the thread up as stuck in MLX. Every call fails, and nothing waits for its end.

        Any thread may call this.
        """
        self._abandoned_for = error
        for future in self._waited_for.copy():
            with suppress(InvalidStateError):
                future.set_exception(copy(error))
        with suppress(InvalidStateError):
            self._ended.set_result(None)

    def is_stuck(self) -> bool:
        """Whether it was abandoned, and is still inside MLX."""
        if self._abandoned_for:
            self._thread.join(1)
        return bool(self._abandoned_for) and self._thread.is_alive()

    def lend(self, spare: float) -> None:
        """From inside a long call, runs other calls and rounds: for as long as its last slice took
        if there are any, and for `spare` seconds in any case."""
        now = time.monotonic()
        if (used := now - (self._began or now)) < _SLICE_SECONDS and not spare:
            return
        while (left := now + max(used, spare) - time.monotonic()) > 0:
            waits = spare or (self._loop and self._loop.awaits_rows)
            try:
                job = self._next_job(left if waits else 0)
            except Empty:
                break
            if job is None:  # the thread is to end, which must wait for the long call
                self._calls.put(None)
                time.sleep(spare)
                break
            self._began = time.monotonic()
            Context().run(job)
        self._began = time.monotonic()

    async def close(self) -> None:
        """Ends the thread after the calls that wait, even if the caller is cancelled."""
        self._calls.put(None)
        await asyncio.wrap_future(self._ended)

    def join(self) -> None:
        """Does what `close` does, with no event loop."""
        self._calls.put(None)
        self._ended.result()
        if not self._abandoned_for:
            self._thread.join()

    def _next_job(self, timeout: float | None = None) -> Callable[[], None] | None:
        """Raises Empty if there is none within `timeout`."""
        loop = self._loop
        seconds = loop.seconds_to_next_round() if loop else None
        if not loop or seconds is None or (timeout is not None and seconds > timeout):
            return self._calls.get(timeout=timeout)
        try:
            return self._calls.get(timeout=seconds)
        except Empty:
            return loop.run_round

    def _serve(self) -> None:
        try:
            while not self._abandoned_for and (job := self._next_job()):
                self._began = time.monotonic()
                job()
                self._began = None
                del job
            self._loop = None
            if not self._abandoned_for:
                self._last()
        finally:
            if not self._abandoned_for:
                self._end()

    def _end(self) -> None:
        if mx := sys.modules.get("mlx.core"):
            with suppress(RuntimeError):  # a GPU that has faulted fails every call
                mx.clear_streams()
        _running.discard(self)
        self._ended.set_result(None)


@atexit.register  # on import, so that it runs after any handler that closes a runtime
def _end_threads() -> None:
    """Python aborts if it shuts down while another thread is inside MLX."""
    try:
        for thread in _running.copy():
            thread.join()
    except KeyboardInterrupt:  # whoever won't wait gets Ctrl-C's usual end, and no core dump
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        _flush()
        signal.raise_signal(signal.SIGINT)
    if any(thread.is_stuck() for thread in _running):
        _flush()
        os._exit(1)
    if _running:  # it was abandoned, and MLX's own clean-up may still wait for a peer
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_SECONDS)


def _flush() -> None:
    with suppress(AttributeError, OSError, ValueError):  # it may be absent, or closed
        sys.stdout.flush()
