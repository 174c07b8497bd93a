"""One row's place in its grammar."""

import time

import anyio

from stepfuse.actors.grammar.compiler import Compiled
from stepfuse.config.errors import GenerationError

# A hop to a thread costs ten times a usual mask. So a grammar earns its way onto the event loop
# with a run of quick masks, and one slow mask sends it back to the threads.
_QUICK_SECONDS = 0.002
_QUICK_RUN = 32


class Cursor:
    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._matcher = compiled.matcher.deep_copy()

    @property
    def complete(self) -> bool:
        """Nothing but the end can follow."""
        return self._matcher.is_stopped()

    def advance(self, token: int) -> None:
        """Never pass an EOS: the matcher would report success and record nothing."""
        self._matcher.consume_token(token)
        self._check()

    async def mask(self) -> bytes:
        if self._compiled.quick_masks >= _QUICK_RUN:
            return self._timed_mask()
        return await anyio.to_thread.run_sync(
            self._timed_mask, abandon_on_cancel=True, limiter=self._compiled.workers
        )

    def _timed_mask(self) -> bytes:
        began = time.thread_time()
        mask = self._matcher.compute_bitmask()
        quick = time.thread_time() - began < _QUICK_SECONDS
        self._compiled.quick_masks = self._compiled.quick_masks + 1 if quick else 0
        self._check()
        return mask

    def _check(self) -> None:
        # An error is silent and permanent, and otherwise looks like a normal end.
        if self._matcher.is_error():
            raise GenerationError(
                f"the grammar failed: {self._matcher.get_error().splitlines()[0]}"
            )
