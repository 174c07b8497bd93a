"""What a command writes to standard error: log lines, and on a terminal, progress bars."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from stepfuse.config import progress

LogLevel = Literal["debug", "info", "warning", "error"]
_logger = logging.getLogger("stepfuse")
_asked_level: LogLevel | None = None


@contextmanager
def reporting() -> Iterator[None]:
    """Sets up logging for the process, and meanwhile shows each stage's progress."""
    logging.basicConfig(
        format="%(asctime)s %(levelname)-7s %(message)s",
        datefmt="%H:%M:%S",
        handlers=[_CurrentStderr()],
    )
    _logger.setLevel(logging.INFO)
    # rich's own test also obeys FORCE_COLOR, which would put bars in a log file.
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    with progress.shown_by(_Bars().show if on_terminal else None):
        yield


def set_log_level(level: LogLevel) -> None:
    """Other libraries follow only upwards: their lower levels may log what requests hold."""
    global _asked_level
    _asked_level = level
    _logger.setLevel(level.upper())
    logging.getLogger().setLevel(max(_logger.level, logging.WARNING))


def hide_info_unless_asked() -> None:
    """For a command whose own output would be broken up by each request's log line."""
    if _asked_level is None:
        _logger.setLevel(logging.WARNING)


class _CurrentStderr(logging.StreamHandler):  # type: ignore[type-arg]
    """While bars are shown, rich replaces `sys.stderr` with a stream that prints above them."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


class _Bars:
    """A bar for each stage that is under way. They leave nothing behind."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        self._lock = threading.Lock()
        self._bars: Progress | None = None

    @contextmanager
    def show(self, name: str, total: float) -> Iterator[progress.Advance]:
        with self._lock:
            bars = self._bars = self._bars or self._start()
            task = bars.add_task(name, total=total)
        try:
            yield lambda amount: bars.advance(task, amount)
        finally:
            with self._lock:
                if len(bars.tasks) > 1:
                    bars.remove_task(task)
                else:
                    bars.stop()
                    self._bars = None

    def _start(self) -> Progress:
        bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=self._console,
            refresh_per_second=4,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_interactive or _asked_level in ("warning", "error"),
        )
        bars.start()
        self._console.show_cursor()  # a process that is killed couldn't bring it back
        return bars
