"""Lets long work, such as loading a model, be cancelled, and share its thread with other duties.

Both happen only where the work calls `pause`, or reports its progress.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from threading import Event
from typing import TypeVar

T = TypeVar("T")

_cancelled: ContextVar[Event | None] = ContextVar("cancelled", default=None)
_lend: ContextVar[Callable[[float], None] | None] = ContextVar("lend", default=None)
_POLL_SECONDS = 0.005


class Cancelled(BaseException):
    """Nobody waits for this work any more. Like `KeyboardInterrupt`, it is no `Exception`."""


def pause() -> None:
    """Ends a slice of long work. It may raise `Cancelled`."""
    _stop_if_cancelled()
    if lend := _lend.get():
        lend(0)


def result_of(future: Future[T]) -> T:
    """Waits for another thread's work. This thread attends to its other duties meanwhile."""
    while (lend := _lend.get()) and not future.done():
        lend(_POLL_SECONDS)
    return future.result()


def off_thread(work: Callable[[], T]) -> T:
    """Has another thread do work that needs no MLX. It is cancelled when this thread's is."""
    context = copy_context()
    context.run(_lend.set, None)
    with ThreadPoolExecutor(1) as aside:
        return result_of(aside.submit(context.run, work))


@contextmanager
def in_slices(lend: Callable[[float], None]) -> Iterator[None]:
    """Meanwhile, each pause of this thread calls `lend`, with the seconds that it has to spare."""
    token = _lend.set(lend)
    try:
        yield
    finally:
        _lend.reset(token)


@contextmanager
def cancelled_by(event: Event) -> Iterator[None]:
    """Meanwhile, this thread's next pause raises `Cancelled` once `event` is set."""
    token = _cancelled.set(event)
    try:
        _stop_if_cancelled()
        yield
    finally:
        _cancelled.reset(token)


def cancellation_check() -> Callable[[], None]:
    """A function for worker threads. It raises `Cancelled` once this thread's work is."""
    context = copy_context()
    return lambda: context.copy().run(_stop_if_cancelled)


def _stop_if_cancelled() -> None:
    if (event := _cancelled.get()) and event.is_set():
        raise Cancelled
