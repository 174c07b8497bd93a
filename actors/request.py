"""The request actor: owns one choice's tokens, grammar state and text, and drives its row."""

from array import array
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import cached_property
from itertools import zip_longest

from stepfuse.actors.batch import RowChannel
from stepfuse.actors.checkpoints.checkpoint import Progress
from stepfuse.actors.denoiser import Denoiser
from stepfuse.actors.grammar.state import Guide
from stepfuse.actors.inputs.prepared import Kit
from stepfuse.actors.output import Outbox
from stepfuse.actors.proposers.proposal import Source, Trial
from stepfuse.actors.types import Delta, FinishReason
from stepfuse.config.errors import GenerationError
from stepfuse.runtime.engine.messages import MAX_PROPOSED, Logprob, Outcome, Step

_LONGEST_JUMP = 256
# Running ahead wastes a forward when it guesses wrong, so it waits for this many plain steps.
_CALM = 16


class RequestActor:
    def __init__(self, kit: Kit, choice: int, index: int, singly: bool) -> None:
        """`choice` counts within its request, and `index` within its stream."""
        self.usage: Counter[str] = Counter()
        self._kit, self._plan, self._composition = kit, kit.plan, kit.composition
        self._tokens = array("i", kit.plan.prompt)
        self._guide, self._parser, self._sources = (
            Guide(kit.rules),
            kit.parser(choice),
            kit.sources(),
        )
        self._outbox = Outbox(index, kit.plan, kit.rules.vocabulary, singly)
        self._left = kit.plan.max_tokens
        self._finish: FinishReason | None = None if self._left else "length"
        self._ended = False
        self._calm = 0 if kit.restless else _CALM

    def replay(self, progress: Progress) -> list[Delta]:
        """Take up where a checkpoint left off. Returns the deltas up to there."""
        if progress.prompt_logprobs:
            self._outbox.score(progress.prompt_logprobs)
        deltas = []
        for token, logprob in zip_longest(progress.tokens, progress.logprobs):
            if self._finish:
                raise GenerationError("it has tokens after its end")
            self._commit(token, logprob, "resumed")
            deltas += self._outbox.take()
        if progress.finished:
            if not self._finish:
                self._commit(min(self._plan.eos or self._plan.stop_tokens), None, "resumed")
            deltas += self._last()
        return deltas

    async def run(self, row: RowChannel, emit: Callable[[list[Delta]], Awaitable[None]]) -> None:
        while True:
            await self._jump()
            if self._finish and not self._outbox.unscored:
                row.close()  # before a slow reader can keep it
                await emit(self._last())
                return
            await emit(self._outbox.take())
            await self._advance(row)

    async def _advance(self, row: RowChannel) -> None:
        trial, source = await self._propose(row)
        self._settle(trial, source, await row.ask(self._step(row, trial)))

    def _last(self) -> list[Delta]:
        assert self._finish
        ended, self._ended = self._ended, True
        if ended:
            return []
        rest = self._parser.flush(self._guide.rest())
        return self._outbox.last(rest, self._finish, self._parser.stopped)

    async def _jump(self) -> None:
        """Commit the tokens that have no alternative. They ride in the next step as known."""
        composition, guide = self._composition, self._guide
        for _ in range(_LONGEST_JUMP):
            wanted = composition.grammar_jump or (composition.fill and guide.filling)
            if self._finish or not wanted or (token := await guide.forced()) is None:
                return
            self._commit(token, None, "forced")
            self._calm = 0

    async def _propose(self, row: RowChannel) -> tuple[Trial, Source | None]:
        """The first source that has anything to offer makes this step's proposals."""
        mask = None if self._finish else await self._guide.mask()
        room = 0 if self._finish else min(self._left - 1, MAX_PROPOSED)
        if (plain := self._composition.kv.quantized_kv_start - len(self._tokens)) >= 0:
            room = min(room, plain)  # one forward can't read a row both plain and encoded
        trial = Trial(row, self._guide, self._tokens, mask, room)
        for source in self._sources if room else ():
            with self._guide.trying():
                await source.propose(trial)
                if trial.proposed:
                    await trial.add_forced()
                    return trial, source
        return trial, None

    def _step(self, row: RowChannel, trial: Trial) -> Step:
        self._calm = 0 if trial.proposed else self._calm + 1
        return Step(
            known=tuple(self._tokens[row.sent :]),
            proposed=tuple(trial.proposed),
            masks=tuple(trial.masks) if any(trial.masks) else (),
            score=self._outbox.unscored,
            ahead=self._calm > _CALM and self._left > 1 and not self._finish,
        )

    def _settle(self, trial: Trial, source: Source | None, outcome: Outcome) -> None:
        self._outbox.score(outcome.known_logprobs)
        self._count(outcome)
        before = self._left
        for at, token in enumerate(outcome.tokens):
            if not self._finish:
                name = source.name if source and at < outcome.rejected_at else "sampled"
                self._commit(token, outcome.logprobs[at] if outcome.logprobs else None, name)
        if source:
            proposed, kept = len(trial.proposed), min(outcome.rejected_at, before - self._left)
            source.settle(proposed, outcome.rejected_at)
            self.usage.update(proposed_tokens=proposed, accepted_tokens=kept)
            self._kit.meters.proposed[source.name] += proposed
            self._kit.meters.accepted[source.name] += kept
            if source.name == "prediction":
                self.usage.update(
                    accepted_prediction_tokens=kept, rejected_prediction_tokens=proposed - kept
                )

    def _count(self, outcome: Outcome) -> None:
        self.usage["cached_tokens"] = min(outcome.cached, len(self._plan.prompt))
        self.usage["steps"] += 1

    def _commit(self, token: int, logprob: Logprob | None, source: str) -> None:
        """The one path for every token, wherever it came from: grammar, stop, count, emit."""
        self._left -= 1
        self.usage["completion_tokens"] += 1
        self.usage["forced_tokens"] += source == "forced"
        if not (ends := self._guide.ends(token)):
            self._tokens.append(token)
            self._outbox.add(token, self._parser.feed(self._guide.advance(token)), logprob, source)
            self.usage["reasoning_tokens"] = self._guide.reasoning_tokens
        if ends or self._parser.stopped or self._guide.complete:
            self._finish = "tool_calls" if self._parser.called else "stop"
        elif not self._left:
            self._finish = "length"


class DenoisingActor(RequestActor):
    """The same loop and commit path, with a `Denoiser` making the steps and the jumps."""

    @cached_property
    def _denoiser(self) -> Denoiser:
        return Denoiser(self._kit, self._tokens[len(self._plan.prompt) :])

    async def _jump(self) -> None:
        pass

    async def _advance(self, row: RowChannel) -> None:
        finals, outcome = await self._denoiser.advance(row)
        if outcome:
            self._count(outcome)
        for token, logprob, forced in finals:
            if not self._finish:
                self._commit(token, logprob, "forced" if forced else "sampled")
