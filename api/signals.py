"""What SIGINT and SIGTERM do to a command while it has no requests to finish.

This module is imported before all else, so it must stay quick to import.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

STOPPING = (signal.SIGINT, signal.SIGTERM)


def exit_at_once() -> None:
    """From now on, either signal ends the process without unwinding.

    Until a model is ready there is nothing to save, and an import, a download or a kernel's build
    can't be cancelled. Once it is closing, a signal says not to wait.
    """
    serving = sys.argv[1:2] == ["serve"]

    def leave(number: int, _: object) -> NoReturn:
        with suppress(OSError):
            if os.isatty(2):
                os.write(2, b"\n")  # after the ^C, or a progress bar
        os._exit(0 if serving else status_for(number))  # a server's normal end is a signal

    for number in STOPPING:
        signal.signal(number, leave)


def unwind() -> None:
    """From now on, either signal raises `KeyboardInterrupt`."""
    for number in STOPPING:
        signal.signal(number, signal.default_int_handler)


def status_for(number: int) -> int:
    """The exit status that a shell gives a command which this signal has ended."""
    return 128 + number


@contextmanager
def first_calls(callback: Callable[[], object]) -> Iterator[list[int]]:
    """Meanwhile, the first signal has the running event loop call back, and is put in the list.

    A second one does what it did before, even if the loop is blocked.
    """
    import asyncio

    loop, received = asyncio.get_running_loop(), list[int]()

    def handle(number: int, _: object) -> None:
        kept.close()
        received.append(number)
        loop.call_soon_threadsafe(callback)

    with ExitStack() as kept:
        kept.enter_context(handlers_kept())
        for number in STOPPING:
            signal.signal(number, handle)
        yield received


@contextmanager
def handlers_kept() -> Iterator[None]:
    """Puts the handlers back at its end. anyio's signal receiver leaves Python's defaults."""
    before = {number: signal.getsignal(number) for number in STOPPING}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
