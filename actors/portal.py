"""An event loop in a thread of its own, which blocking code calls through anyio's portal.

A caller may be interrupted at any point. So before it starts a task it makes a future, `left`,
which it cancels however it leaves, and the task ends when that happens.
"""

import asyncio
import atexit
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar

import anyio
from anyio.from_thread import BlockingPortal

from stepfuse.actors.loop_guard import WrongLoopError
from stepfuse.config.errors import UnavailableError

T = TypeVar("T")
V = TypeVar("V")
_CLOSED = "the runtime is closed"


class PortalThread(Generic[V]):
    """Keeps one async context manager open, until it is closed or the program ends."""

    def __init__(self, context: AbstractAsyncContextManager[V]) -> None:
        """Waits until the context is entered, and raises what that raises."""
        self._left: Future[None] = Future()
        self._ended = threading.Event()
        self._starting_tasks = threading.RLock()
        entered: Future[V] = Future()
        self._thread = threading.Thread(
            target=self._serve, args=(context, entered), name="stepfuse-loop", daemon=True
        )
        try:
            atexit.register(self.close)
            self._thread.start()
            self.value = entered.result()
        except BaseException:
            self.close()
            raise

    def call(self, function: Callable[[], Awaitable[T]]) -> T:
        """Waits for the function's result. If the wait is interrupted, it is cancelled."""
        left: Future[None] = Future()

        async def run() -> T:
            with anyio.CancelScope() as scope:
                _when_cancelled(left, scope.cancel)
                return await function()
            raise UnavailableError("the call was interrupted")

        try:
            return _result(self._start(run))
        finally:
            left.cancel()

    @contextmanager
    def enter(self, context: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """Unlike anyio's `wrap_async_context_manager`, it leaves nothing open when interrupted."""
        left: Future[None] = Future()
        entered: Future[T] = Future()
        task = None
        try:
            task = self._start(partial(_hold, context, entered, left))
            task.add_done_callback(lambda _: entered.cancel())  # if closing got there first
            yield _result(entered)
        finally:
            left.cancel()
            if task and not self._is_own_thread():
                with suppress(CancelledError):
                    task.result()

    def close_soon(self) -> None:
        """Never waits, so the garbage collector may call it on any thread."""
        self._left.cancel()

    def close(self) -> None:
        self._refuse_own_thread()
        with self._starting_tasks:
            self.close_soon()
        if self._thread.is_alive():
            self._ended.wait()

    def _start(self, function: Callable[[], Awaitable[T]]) -> Future[T]:
        self._refuse_own_thread()
        with self._starting_tasks:  # a task that is sent to a closing loop would never start
            if self._left.cancelled():
                raise UnavailableError(_CLOSED)
            return self._portal.start_task_soon(function)

    def _is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _refuse_own_thread(self) -> None:
        if self._is_own_thread():
            raise WrongLoopError(
                "a SyncRuntime can't be called from a callback that it is running, such as "
                "`propose`: it would wait for itself"
            )

    def _serve(self, context: AbstractAsyncContextManager[V], entered: Future[V]) -> None:
        async def main() -> None:
            async with BlockingPortal() as self._portal:
                await _hold(context, entered, self._left)
                await self._portal.stop(cancel_remaining=True)

        try:
            anyio.run(main)
        finally:
            self._left.cancel()
            entered.cancel()
            atexit.unregister(self.close)
            self._ended.set()


async def _hold(
    context: AbstractAsyncContextManager[T], entered: Future[T], left: Future[None]
) -> None:
    """Enters the context, gives `entered` its value or its error, and stays until `left`."""
    leave = anyio.Event()
    with anyio.CancelScope() as entering:
        _when_cancelled(left, lambda: leave.set() if entered.done() else entering.cancel())
        try:
            async with context as value:
                entered.set_result(value)
                await leave.wait()
        except Exception as error:
            if entered.done():
                raise
            entered.set_exception(error)


def _when_cancelled(future: Future[None], callback: Callable[[], Any]) -> None:
    """Has the running loop call back, whichever thread cancels the future."""
    loop = asyncio.get_running_loop()

    def notify(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(callback)

    future.add_done_callback(notify)


def _result(future: Future[T]) -> T:
    try:
        return future.result()
    except CancelledError:
        raise UnavailableError(_CLOSED) from None
