"""One admitted request: runs its choices' actors, and carries their events to the one reader."""

import time
from collections.abc import Iterator
from typing import Any, Self

import anyio
import msgspec

from stepfuse.actors.batch import RowChannel
from stepfuse.actors.buffer import ChoiceBuffer, OutputQueue
from stepfuse.actors.checkpoints.checkpoint import Checkpoint, Progress, progress_of
from stepfuse.actors.choices import Choices
from stepfuse.actors.loop_guard import LoopGuard
from stepfuse.actors.metrics import Metrics
from stepfuse.actors.output import Output
from stepfuse.actors.types import Choice, Delta, Done, Result, Usage
from stepfuse.config.errors import GenerationError, StepfuseError
from stepfuse.config.log import log


class Stream:
    """Yields each `Delta` and then one `Done`. A failed request raises instead of the `Done`."""

    def __init__(
        self, choices: Choices, rows: list[RowChannel], metrics: Metrics, arrived: float
    ) -> None:
        self.plans, self.transcript = choices.start.plans, choices.transcript
        self.queue = OutputQueue()
        self._choices, self._rows, self._arrived = choices, rows, arrived
        self._buffers = [ChoiceBuffer(self.queue, metrics, arrived) for _ in rows]
        self._scope = anyio.CancelScope()
        self._ending: Done | StepfuseError | None = None
        self._over = False
        self._loop_guard = LoopGuard()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta | Done:
        if self._over:
            raise StopAsyncIteration
        if self._ending is None:
            self._loop_guard.check()
        queue = self.queue
        while not (queue.outputs or queue.closed):
            await queue.wait()
        if queue.outputs:
            return self._delta(self._taken())
        self._over = True
        return self.done()

    def waiting(self) -> list[Delta]:
        """Takes the deltas that can be had without waiting."""
        return [self._delta(output) for output in self.take()]

    def take(self) -> list[Output]:
        """As `waiting`, but in their compact form, and without adding them to the transcript."""
        return [self._taken() for _ in range(len(self.queue.outputs))]

    def done(self) -> Done:
        """The last event, once the queue is closed. Raises what ended a stream that failed."""
        if isinstance(self._ending, Done):
            return self._ending
        raise self._ending or GenerationError("the stream ended early")

    def checkpoint(self) -> dict[str, Any]:
        """JSON data from which `Runtime.resume` gives the deltas that haven't been read yet."""
        return self.captured().as_data()

    def captured(self) -> Checkpoint:
        choices = [Progress() for _ in self._rows]
        for output in self.transcript:
            for progress in progress_of(output):
                choices[output.choice].extend(progress)
        return msgspec.structs.replace(self._choices.start, choices=choices)

    async def result(self) -> Result:
        """Read the events that are left, and give the whole reply."""
        if self._ending is None:
            self._loop_guard.check()
        while not self._over:
            await self.queue.wait()
            self._over = self.queue.closed
            for output in self.take():
                self.transcript.add(output)
        self.done()
        if self.transcript.is_long:
            return await anyio.to_thread.run_sync(self._result)
        return self._result()

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        return self._choices.usage

    async def run(self) -> None:
        """Never raises: whatever goes wrong ends this stream alone."""
        with self._scope:
            async with anyio.create_task_group() as tasks:
                waiting = iter(range(len(self._rows)))
                for _ in range(self._choices.at_once):
                    tasks.start_soon(self._run_choices, waiting)
            self.end(Done(usage=self.usage))

    def end(self, ending: Done | StepfuseError) -> None:
        """Stop the actors and free the rows. The first ending is the one that the reader gets."""
        if self._ending is not None:
            return
        self._ending = ending
        self._scope.cancel()
        self.queue.close()
        for row in self._rows:
            row.close()
        ended = "done" if isinstance(ending, Done) else type(ending).__name__
        usage = self.usage
        counts = msgspec.structs.asdict(usage)
        log.info("request ended", ending=ended, **self._timings(usage), **counts)

    def close(self) -> None:
        """The reader has left."""
        self.end(Abandoned("the stream was closed"))
        self.queue.outputs.clear()

    async def _run_choices(self, waiting: Iterator[int]) -> None:
        try:
            for index in waiting:
                await self._choices.run(index, self._rows[index], self._buffers[index])
        except StepfuseError as error:
            self.end(error)
        except Exception as error:
            if self._ending is None:
                log.error("a request actor failed", exc_info=error)
                failure = GenerationError(f"the request failed: {error!r}")
                failure.__cause__ = error
                self.end(failure)

    def _taken(self) -> Output:
        output = self.queue.outputs.popleft()
        self._buffers[output.choice].note_read()
        return output

    def _delta(self, output: Output) -> Delta:
        self.transcript.add(output)
        return output.delta(self._choices.vocabulary)

    def _result(self) -> Result:
        vocabulary = self._choices.vocabulary
        choices = tuple(_choice(own.delta(vocabulary)) for own in self.transcript.whole_choices())
        usage = self.done().usage
        result = Result(**msgspec.structs.asdict(choices[0]), choices=choices, usage=usage)
        for choice in (result, *choices):
            vars(choice)["parse"] = self._choices.parse  # no field, so results stay plain data
        return result

    def _timings(self, usage: Usage) -> dict[str, float]:
        """A request that never ran waited to its end. The speed is that after the first token."""
        now = time.monotonic()
        began = min((row.began for row in self._rows if row.began), default=now)
        timings = {"queue_seconds": round(began - self._arrived, 3)}
        if firsts := [own.first_token_at for own in self._buffers if own.first_token_at]:
            timings["first_token_seconds"] = round(min(firsts) - self._arrived, 3)
            if (later := usage.completion_tokens - self._choices.resumed_tokens - len(firsts)) > 0:
                timings["tokens_per_second"] = round(later / max(now - min(firsts), 1e-3), 1)
        return timings


class Abandoned(GenerationError):
    pass


def _choice(whole: Delta) -> Choice:
    fields: dict[str, Any] = {name: getattr(whole, name) for name in Choice.__struct_fields__}
    return Choice(**fields)
