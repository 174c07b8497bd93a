"""One admitted request: runs its choices' actors, and carries their events to the one reader."""

from collections import Counter
from typing import Any, Self

import anyio
import msgspec

from stepfuse.actors.batch import RowChannel
from stepfuse.actors.buffer import ChoiceBuffer, DeltaQueue
from stepfuse.actors.checkpoints.checkpoint import Checkpoint, Progress
from stepfuse.actors.grammar.sources import Parse
from stepfuse.actors.loop_guard import LoopGuard
from stepfuse.actors.metrics import Metrics
from stepfuse.actors.output import joined_calls
from stepfuse.actors.request import RequestActor
from stepfuse.actors.types import Choice, Delta, Done, Result, Usage
from stepfuse.config.errors import GenerationError, StepfuseError
from stepfuse.config.log import log


class Stream:
    """Yields each `Delta` and then one `Done`. A failed request raises instead of the `Done`."""

    def __init__(
        self,
        start: Checkpoint,
        read: list[list[Delta]],
        choices: list[tuple[RequestActor, RowChannel]],
        parse: Parse | None,
    ) -> None:
        self.plans = start.plans
        self.read = read
        """Each choice's deltas that the reader has had, from this stream or before a checkpoint."""
        self._start, self._choices, self._parse = start, choices, parse
        self.queue = DeltaQueue()
        self._buffers: list[ChoiceBuffer] = []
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
        while not (queue.deltas or queue.closed):
            await queue.wait()
        if queue.deltas:
            return self._noted(queue.deltas.popleft())
        self._over = True
        if isinstance(self._ending, Done):
            return self._ending
        raise self._ending or GenerationError("the stream ended early")

    def waiting(self) -> list[Delta]:
        """Takes the deltas that can be had without waiting."""
        unread = self.queue.deltas
        return [self._noted(unread.popleft()) for _ in range(len(unread))]

    def checkpoint(self) -> dict[str, Any]:
        """JSON data from which `Runtime.resume` gives the deltas that haven't been read yet."""
        return self.captured().as_data()

    def captured(self) -> Checkpoint:
        choices = [Progress() for _ in self.read]
        for progress, deltas in zip(choices, self.read, strict=True):
            for delta in deltas:
                progress.extend(Progress.of(delta))
        return msgspec.structs.replace(self._start, choices=choices)

    async def result(self) -> Result:
        """Read the events that are left, and give the whole reply."""
        async for _ in self:
            pass
        if not isinstance(self._ending, Done):
            raise self._ending or GenerationError("the stream ended early")
        choices = tuple(map(_join, self.read))
        result = Result(**msgspec.structs.asdict(choices[0]), choices=choices, usage=self.usage)
        for choice in (result, *choices):
            vars(choice)["parse"] = self._parse  # no field, so that results stay plain data
        return result

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        total: Counter[str] = Counter()
        actors = (actor for actor, _ in self._choices)
        for plan in self.plans:
            own = [next(actors).usage for _ in range(plan.n)]
            total += sum(own, Counter(prompt_tokens=len(plan.prompt)))
            total["cached_tokens"] -= sum(usage["cached_tokens"] for usage in own[1:])
        return Usage(**total)

    async def run(self, metrics: Metrics, arrived: float) -> None:
        """Never raises: whatever goes wrong ends this stream alone."""
        with self._scope:
            async with anyio.create_task_group() as tasks:
                for actor, row in self._choices:
                    self._buffers.append(ChoiceBuffer(self.queue, metrics, arrived))
                    tasks.start_soon(self._run_choice, actor, row, self._buffers[-1])
            self.end(Done(usage=self.usage))

    def end(self, ending: Done | StepfuseError) -> None:
        """Stop the actors and free the rows. The first ending is the one that the reader gets."""
        if self._ending is not None:
            return
        self._ending = ending
        self._scope.cancel()
        self.queue.close()
        for _, row in self._choices:
            row.close()
        ended = "done" if isinstance(ending, Done) else type(ending).__name__
        log.info("request ended", ending=ended, **msgspec.structs.asdict(self.usage))

    def close(self) -> None:
        """The reader has left."""
        self.end(Abandoned("the stream was closed"))
        self.queue.deltas.clear()

    async def _run_choice(self, actor: RequestActor, row: RowChannel, buffer: ChoiceBuffer) -> None:
        try:
            await actor.run(row, buffer)
        except StepfuseError as error:
            self.end(error)
        except Exception as error:
            if self._ending is None:
                log.error("a request actor failed", exc_info=error)
                failure = GenerationError(f"the request failed: {error!r}")
                failure.__cause__ = error
                self.end(failure)

    def _noted(self, delta: Delta) -> Delta:
        self.read[delta.choice].append(delta)
        self._buffers[delta.choice].note_read()
        return delta


class Abandoned(GenerationError):
    pass


def _join(deltas: list[Delta]) -> Choice:
    return Choice(
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=joined_calls(call for delta in deltas for call in delta.tool_calls),
        tokens=tuple(token for delta in deltas for token in delta.tokens),
        logprobs=tuple(logprob for delta in deltas for logprob in delta.logprobs),
        prompt_logprobs=tuple(logprob for delta in deltas for logprob in delta.prompt_logprobs),
        finish_reason=deltas[-1].finish_reason or "length",
        stop=deltas[-1].stop,
    )
