"""Keeps an object to the event loop that made it. On any other, its caller would wait for ever."""

import asyncio

from stepfuse.config.errors import StepfuseError


class WrongLoopError(StepfuseError, RuntimeError):
    """A runtime or a stream was used from an event loop other than its own."""


class LoopGuard:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def check(self) -> None:
        try:
            running = asyncio.get_running_loop()
        except RuntimeError:  # such as under trio
            running = None
        if running is not self._loop:
            raise WrongLoopError(
                "this Runtime was opened on another event loop, and it, its streams and its app "
                "work only there; open it on the loop that uses it, or use stepfuse.SyncRuntime, "
                "which any thread can call"
            )
