"""The engine's loop, which the device thread runs between calls."""

import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

from stepfuse.runtime.engine.messages import Question, Report

if TYPE_CHECKING:
    from stepfuse.runtime.engine.core import Engine

# Taking memory back from the system is slow, so a pause between two turns of a chat keeps it.
IDLE_SECONDS = 30
# Rows that could run wait for those that take single steps, but only for about a round's time.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.005, 0.05
_DISK_POLL = 0.002


class EngineLoop:
    """Each round takes the messages that have come, steps the engine, and posts one report."""

    def __init__(self, engine: "Engine", post: Callable[[Report | Exception], object]) -> None:
        self._engine, self._post = engine, post
        self._messages: list[tuple[int, Question]] = []
        self._reports = 0
        self._awaited_report = 0
        """The number of the last report whose single-step rows haven't been heard from."""
        self._not_before = 0.0
        self._busy, self._rested = False, True

    def receive(self, messages: list[tuple[int, Question]], reports_seen: int) -> None:
        self._messages += messages
        if reports_seen >= self._awaited_report:
            self._awaited_report, self._not_before = 0, 0.0

    def seconds_to_next_round(self) -> float | None:
        """Returns None if only a message can give it something to do."""
        if self._busy or self._messages:
            return max(self._not_before - time.monotonic(), 0)
        return None if self._rested else IDLE_SECONDS

    def run_round(self) -> None:
        """Never raises. After an error that the engine couldn't contain, it posts that."""
        try:
            self._rested = not (self._busy or self._messages)
            if self._rested:
                self._engine.rest()
            self._step()
        except Exception as error:
            self._busy, self._messages, self._rested = False, [], True
            drop_locals(error)
            self._post(error)

    def _step(self) -> None:
        began, messages, self._messages = time.monotonic(), self._messages, []
        report = self._engine.run_round(messages)
        self._reports += 1
        self._post(report)
        self._engine.launch()
        now, self._busy = time.monotonic(), self._engine.busy
        self._awaited_report = self._reports if report.awaited else 0
        wait = min(max(now - began, _SHORTEST_WAIT), _LONGEST_WAIT) if report.awaited else 0
        self._not_before = now + (_DISK_POLL if report.stalled else wait)


def drop_locals(error: BaseException | None) -> None:
    """Clears a traceback's frames, which would carry this thread's arrays to the event loop."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
