"""Lets any layer report the progress of a long stage, such as loading weights or warming up.

    with stage("loading weights", total=len(tensors)) as advance:
        for tensor in tensors:
            load(tensor)
            advance(1)

Nothing is shown until a program sets a display, as the command line does on a terminal.
Each report is also a point at which work that has been cancelled stops.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from threading import Event

Advance = Callable[[float], None]
"""Adds to the amount that is done, in the unit of the stage's total."""
Display = Callable[[str, float], AbstractContextManager[Advance]]
"""Takes a stage's name and total, and shows the stage while its context is open."""

_display: Display | None = None
_cancelled: ContextVar[Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Nobody waits for this work any more. Like `KeyboardInterrupt`, it is no `Exception`."""


@contextmanager
def stage(name: str, total: float) -> Iterator[Advance]:
    """Entering it, and each call of the function that it gives, may raise `Cancelled`."""
    _stop_if_cancelled()
    with _display(name, total) if _display else nullcontext() as show:

        def advance(amount: float) -> None:
            _stop_if_cancelled()
            if show:
                show(amount)

        yield advance


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    """Meanwhile, `display` shows the stages of every thread."""
    global _display
    before, _display = _display, display
    try:
        yield
    finally:
        _display = before


@contextmanager
def cancelled_by(event: Event) -> Iterator[None]:
    """Meanwhile, this thread's next report raises `Cancelled` once `event` is set."""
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
