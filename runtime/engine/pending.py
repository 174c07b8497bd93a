"""Launches the forwards that have been built, and follows each until its rows have logits."""

import time
from collections import deque
from collections.abc import Container

import mlx.core as mx
from msgspec.structs import replace

from stepfuse.runtime.cache.manager import KVCacheManager
from stepfuse.runtime.engine.building import Launch
from stepfuse.runtime.engine.costs import ChunkSizer, CostModel
from stepfuse.runtime.engine.rows import Row
from stepfuse.runtime.engine.runner import ModelRunner
from stepfuse.runtime.sampling.arrays import OnDevice

# An encoder's text can't be cut into chunks, so a longer forward of it is spread over rounds.
_SLICE_SECONDS = 0.1


class PendingForwards:
    """Holds one model's forwards from when they are built, and times them.

    Most give their rows logits as they are launched. Two kinds do so in a later round: an encoder's
    long forward is first computed in slices, and a pipeline's is in flight among the other ranks.
    """

    def __init__(
        self,
        runner: ModelRunner,
        memory: KVCacheManager,
        chunks: ChunkSizer,
        costs: CostModel,
        arrays: OnDevice,
    ) -> None:
        self._runner, self._memory, self._arrays = runner, memory, arrays
        self._chunks, self._costs = chunks, costs
        self.unlaunched: Launch | None = None
        self.in_flight: deque[tuple[Launch, float]] = deque()
        """The forwards on their way through a pipeline, and when each began."""
        self._sliced_seconds = 0.0
        self._timing: tuple[int, bool, float] | None = None
        """The last forward's tokens, whether it had a prompt's, and its seconds so far."""

    @property
    def has_room(self) -> bool:
        return len(self.in_flight) < self._runner.forward.stages

    def add(self, launch: Launch) -> list[Row]:
        """Returns the rows that will get their logits from `launch`, and not from `receive`."""
        if launch.slices and self._chunks.is_quick(launch.tokens, _SLICE_SECONDS):
            launch = launch._replace(slices=None)
        self.unlaunched = launch
        return [] if launch.arrival else list(launch.logits)

    def clear(self) -> None:
        self.unlaunched, self._timing, self._sliced_seconds = None, None, 0.0
        self.in_flight.clear()

    def launch_early(self, whole: bool) -> None:
        """Starts the forward's first layers, or all. `launch` must still follow."""
        if (launch := self.unlaunched) and not launch.slices:
            self._arrays.start(launch.arrays if whole else launch.arrays[0])

    def launch(self, began: float) -> None:
        """Launches the forward that was added, unless it has slices left."""
        if not (launch := self.unlaunched) or launch.slices:
            return
        began = max(began, launch.drafted_at or 0) - self._sliced_seconds
        self.unlaunched, self._sliced_seconds = None, 0.0
        for row, logits in launch.logits.items():
            row.logits = logits
        has_logits = launch.arrays[-1] is not None or bool(launch.logits)
        if launch.arrival:
            self.in_flight.append((launch, began))
        else:
            (mx.async_eval if has_logits else self._arrays.wait)(launch.arrays)
            self._time(launch, began, has_ended=not has_logits)
        for sequence in launch.snapshots:
            self._memory.publish(sequence)

    def sliced_rows(self, open_ids: Container[int]) -> list[Row]:
        """Returns the open rows of a forward that an earlier round left. With none, it drops it."""
        if not (launch := self.unlaunched):
            return []
        for row in [row for row in launch.logits if row.id not in open_ids]:
            del launch.logits[row]
        if not launch.logits:
            self.unlaunched, self._sliced_seconds = None, 0.0
        return list(launch.logits)

    def run_slices(self, began: float) -> None:
        """Computes a round's worth of that forward."""
        assert self.unlaunched
        slices = self.unlaunched.slices
        while slices and time.perf_counter() < began + _SLICE_SECONDS:
            mx.eval(slices.popleft())
        self._sliced_seconds += time.perf_counter() - began

    def receive(self) -> list[Row]:
        """Waits for the oldest forward in flight. Returns the rows that it gives logits."""
        launch, began = self.in_flight.popleft()
        assert launch.arrival
        states = launch.arrival()
        # Meanwhile a row may have been closed or preempted.
        rows = [row for row, logits in launch.logits.items() if row.logits is logits]
        if rows:
            assert states is not None
            mx.async_eval(batch := self._runner.logits(states))
            for row in rows:
                row.logits = replace(launch.logits[row], batch=batch)
        self._time(launch, began, has_ended=not rows)
        return rows

    def note_ended(self, more_seconds: float) -> None:
        """Takes note of the last forward's time, once that forward is known to have ended."""
        if self._timing:
            (tokens, prefills, seconds), self._timing = self._timing, None
            (self._chunks if prefills else self._costs).observe(tokens, seconds + more_seconds)

    def _time(self, launch: Launch, began: float, has_ended: bool) -> None:
        self._timing = (launch.tokens, launch.prefills, time.perf_counter() - began)
        if has_ended:
            self.note_ended(0)
