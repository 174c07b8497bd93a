"""Makes the actors of a request's choices, each only for as long as it runs."""

from collections import Counter

from stepfuse.actors.batch import RowChannel
from stepfuse.actors.buffer import ChoiceBuffer
from stepfuse.actors.inputs.prepared import PreparedRequest
from stepfuse.actors.output import OutputProcessor
from stepfuse.actors.request import DenoisingActor, RequestActor
from stepfuse.actors.transcript import Transcript
from stepfuse.actors.types import Usage
from stepfuse.config.errors import GenerationError, RequestError

# Only as many as the batch holds have an actor, and a few more that are ready to follow. Each
# takes memory, and one with a large grammar takes megabytes.
_SPARE_ACTORS = 8


class Choices:
    """They are numbered through all of the request's prompts."""

    def __init__(self, prepared: PreparedRequest, one_token_deltas: bool) -> None:
        first = prepared.prompts[0]
        self.start, self.parse = prepared.start, prepared.parse
        self.vocabulary = first.rules.vocabulary
        self._places = [(own, choice) for own in prepared.prompts for choice in range(own.plan.n)]
        self.at_once = min(len(self._places), first.composition.max_rows + _SPARE_ACTORS)
        self.transcript = Transcript(len(self._places))
        """What the reader has had, from this stream or before its checkpoint."""
        self.resumed_tokens = 0
        self._one_token_deltas = one_token_deltas
        self._usage: dict[int, Counter[str]] = {}
        self._replayed: dict[int, RequestActor] = {}

    def replay(self) -> None:
        """Brings the choices up to the checkpoint, and adds their outputs to the transcript."""
        try:
            for index, progress in enumerate(self.start.choices):
                if progress.begun:
                    self._replayed[index] = actor = self._actor(index)
                    for output in actor.replay(progress):
                        self.transcript.add(output)
        except (GenerationError, ValueError) as error:
            raise RequestError(f"checkpoint: can't be replayed: {error}", "checkpoint") from None
        self.resumed_tokens = self.usage.completion_tokens

    async def run(self, index: int, row: RowChannel, buffer: ChoiceBuffer) -> None:
        await self._places[index][0].rules.turns.take()
        await (self._replayed.pop(index, None) or self._actor(index)).run(row, buffer)

    @property
    def usage(self) -> Usage:
        total = Counter(prompt_tokens=sum(len(plan.prompt) for plan in self.start.plans))
        for index, own in self._usage.items():
            total.update(own)
            if self._places[index][1]:  # the prompt was counted with its first choice
                total["cached_tokens"] -= own["cached_tokens"]
        return Usage(**total)

    def _actor(self, index: int) -> RequestActor:
        prompt, choice = self._places[index]
        kind = DenoisingActor if prompt.plan.denoising else RequestActor
        actor = kind(prompt, choice, OutputProcessor(index, prompt.plan, self._one_token_deltas))
        self._usage[index] = actor.usage
        return actor
