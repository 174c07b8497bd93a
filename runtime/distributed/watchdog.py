"""Notices that another rank has died or stalled. It has a thread, since MLX would wait for ever."""

import ctypes
import faulthandler
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from stepfuse.config.errors import RanksLost
from stepfuse.config.process import owns_process
from stepfuse.runtime.distributed.group import Group

_TICK_SECONDS = 0.25
_PINGS_PER_TIMEOUT = 4
# After a loss, time for the requests to get their errors and for the process to end by itself.
_LAST_SECONDS = 15


class Watchdog:
    def __init__(self, group: Group, seconds: float, on_lost: Callable[[RanksLost], None]) -> None:
        """`seconds` is how long the other ranks may be silent while the model loads."""
        self.lost: str | None = None
        self.on_quiet: Callable[[], None] | None = None
        """Called once whenever nothing has been heard for a good part of the allowed time."""
        self._group, self._on_lost = group, on_lost
        self._patience, self._setting = seconds, "start_seconds"
        self._heard, self._has_asked = time.monotonic(), False
        self._ended, self._losing = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="stepfuse-ranks", daemon=True)
        self._thread.start()

    def hear(self) -> None:
        self._heard, self._has_asked = time.monotonic(), False

    def begin_serving(self, timeout_seconds: float) -> None:
        self.hear()
        self._patience, self._setting = timeout_seconds, "timeout_seconds"

    def check(self) -> None:
        if self.lost:
            raise RanksLost(self.lost)

    def lose(self, reason: str) -> None:
        """Any thread may call it. It cuts the ring, so that the other ranks end too."""
        with self._losing:
            if self.lost:
                return
            self.lost = reason
            self._ended.set()
            _end_process_after(_LAST_SECONDS)
            self._on_lost(RanksLost(reason))
            for each in (*self._group.left, *self._group.right):
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._ended.set()
        self._thread.join()
        if not self.lost:
            _end_process_after(None)

    def _watch(self) -> None:
        was_closed = None
        while not self._ended.wait(_TICK_SECONDS):
            silence = time.monotonic() - self._heard
            with self._losing:
                if not self.lost:
                    _end_process_after(max(self._patience - silence, 0) + _LAST_SECONDS)
            # A neighbour may end a moment before this rank has read that all are to.
            if (closed := self._closed_neighbour()) is not None and was_closed is not None:
                self.lose(f"the connection to rank {was_closed} was lost")
            elif silence > self._patience:
                self.lose(
                    f"a rank has stalled or can't be reached: nothing came for "
                    f"{self._patience:g} seconds, which is distributed.{self._setting}"
                )
            elif silence > self._patience / _PINGS_PER_TIMEOUT and not self._has_asked:
                self._has_asked = True
                if on_quiet := self.on_quiet:
                    on_quiet()
            was_closed = closed

    def _closed_neighbour(self) -> int | None:
        group = self._group
        for step, sockets in ((-1, group.left), (1, group.right)):
            if any(map(is_closed, sockets)):
                return int((group.ring.rank() + step) % group.ring.size())
        return None


def is_closed(connection: socket.socket) -> bool:
    try:
        return not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except OSError:
        return True


@contextmanager
def joining(seconds: float) -> Iterator[None]:
    """For a call in which MLX holds the GIL, so that no Python can end the process. If that is
    ours, it ends after this long, or at a signal that it doesn't ignore."""
    libc, numbers = ctypes.CDLL(None), (signal.SIGINT, signal.SIGTERM) if owns_process() else ()
    with ExitStack() as stack:
        for number in (each for each in numbers if signal.getsignal(each) != signal.SIG_IGN):
            # Python lets only the main thread set a handler. An action of zeros is the default.
            default, before = (ctypes.create_string_buffer(256) for _ in range(2))
            libc.sigaction(number, default, before)
            stack.callback(libc.sigaction, number, before, None)
        _end_process_after(seconds)
        stack.callback(_end_process_after, None)
        yield


def _end_process_after(seconds: float | None) -> None:
    """faulthandler's is the one timer that needs no GIL. It prints where each thread is stuck."""
    if not owns_process():
        return
    if seconds is None:
        faulthandler.cancel_dump_traceback_later()
    else:
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)
