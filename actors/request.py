"""The request actor: owns one choice's tokens, grammar state and text, and drives its row."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import zip_longest

from stepfuse.actors.batch import RowChannel
from stepfuse.actors.buffer import BUFFER, ChoiceBuffer
from stepfuse.actors.checkpoints.checkpoint import Progress
from stepfuse.actors.denoiser import Denoiser
from stepfuse.actors.grammar.state import Burst, GrammarState
from stepfuse.actors.inputs.prepared import PreparedPrompt
from stepfuse.actors.output import Output, OutputProcessor
from stepfuse.actors.proposers.acceptance import NO_OFFER, Offer
from stepfuse.actors.proposers.proposal import Proposal, Proposer
from stepfuse.actors.types import FinishReason
from stepfuse.config.errors import GenerationError
from stepfuse.runtime.engine.messages import Costs, Grant, Outcome, Step
from stepfuse.runtime.sampling.types import Logprob

_LONGEST_JUMP = 256
# Running ahead wastes a forward when it guesses wrong, so it waits for this many plain steps.
_PLAIN_STEPS_TO_RUN_AHEAD = 16
# A burst is extended by this many steps at least, so that few tokens cost a message.
_LEAST_EXTENSION = BUFFER // 4


class RequestActor:
    def __init__(self, prepared: PreparedPrompt, choice: int, output: OutputProcessor) -> None:
        """`choice` counts among those of its prompt."""
        self.usage: Counter[str] = Counter()
        self._prepared, self._plan = prepared, prepared.plan
        self._composition = prepared.composition
        self._tokens = array("i", prepared.plan.prompt)
        self._grammar = GrammarState(prepared.rules)
        self._parser, self._drafter = prepared.parser(choice), prepared.drafter()
        self._proposers = prepared.proposers(self._drafter)
        self._output = output
        self._left = prepared.plan.max_tokens
        self._finish: FinishReason | None = None if self._left else "length"
        self._ended = False
        self._plain_steps = 0 if prepared.expects_speculation else _PLAIN_STEPS_TO_RUN_AHEAD

    def replay(self, progress: Progress) -> Iterator[Output]:
        """Take up where a checkpoint left off. Yields the outputs up to there."""
        if progress.prompt_logprobs:
            self._output.score(progress.prompt_logprobs)
        for token, logprob in zip_longest(progress.tokens, progress.logprobs):
            if self._finish:
                raise GenerationError("it has tokens after its end")
            self._commit(token, logprob, "resumed")
            yield from self._output.take()
        if progress.finished:
            if not self._finish:
                self._commit(min(self._plan.eos or self._plan.stop_tokens), None, "resumed")
            yield from self._last()

    async def run(self, row: RowChannel, buffer: ChoiceBuffer) -> None:
        while True:
            await self._jump()
            if self._finish and not self._output.unscored:
                row.close()
                buffer.add(self._last())
                return
            buffer.add(self._output.take(), row.pacer)
            await buffer.wait_for_room()
            await self._advance(row, buffer)

    async def _advance(self, row: RowChannel, buffer: ChoiceBuffer) -> None:
        """Sends one step, and commits its outcome or those of its burst."""
        proposal, proposer = await self._propose(row)
        self._plain_steps = 0 if proposal.proposed else self._plain_steps + 1
        ahead = self._plain_steps > self._patience(row.costs) and not self._finish
        free = self._grammar.burst() if ahead or proposal.drafts else None
        burst = free or (self._masked_burst() if ahead else None)
        limit = min(burst.limit, self._left) if burst else self._left
        is_probe = proposal.drafts and self._drafter and self._drafter.is_probing
        is_burst = burst and not is_probe and self._drafts_in_burst(row, not free) is not None
        matcher = burst.matcher if burst and is_burst else None
        step = Step(
            known=self._unsent(row),
            proposed=tuple(proposal.proposed),
            masks=tuple(proposal.masks) if any(proposal.masks) else (),
            score=self._output.unscored,
            ahead=ahead,
            steps=min(limit, buffer.free) if is_burst else 1,
            next_masks=matcher.burst_masks(self._may_jump) if matcher else None,
            until=burst.until if burst else frozenset(),
            draft=proposal.drafts,
            limit=limit,
        )
        outcome = await row.ask(step)
        self._settle(outcome, proposer, len(proposal.proposed))
        if outcome.continues:
            await self._follow_burst(row, buffer, step)

    def _masked_burst(self) -> Burst | None:
        """Only the actor's own jumps are scored."""
        needs_scores = self._may_jump and self._plan.sampling.logprobs is not None
        return None if needs_scores else self._grammar.masked_burst()

    def _patience(self, costs: Costs) -> float:
        """How many plain steps it takes for the row to run ahead. A wrong guess wastes its place
        in one forward, but until it guesses, every row in the batch waits for it at each step."""
        if not costs.stall or self._prepared.always_proposes:
            return _PLAIN_STEPS_TO_RUN_AHEAD
        return min(costs.fixed / (costs.stall * costs.rows), _PLAIN_STEPS_TO_RUN_AHEAD)

    def _unsent(self, row: RowChannel) -> Sequence[int]:
        """A prompt stays an array. As a tuple it would take ten times the memory."""
        tokens = self._tokens[row.sent :]
        return tokens if len(tokens) > _LONGEST_JUMP else tuple(tokens)

    async def _follow_burst(self, row: RowChannel, buffer: ChoiceBuffer, step: Step) -> None:
        """Commits a burst's outcomes after its first. It grants more as the reader keeps up, and
        changes the number of drafts as their gain changes."""
        received, grant = 1, Grant(step.steps, step.draft)
        while not self._finish:
            buffer.add(self._output.take())
            room = received + buffer.free
            if grant.steps and (due := self._grant(row, step, grant, room)) != grant:
                row.send(grant := due)
            outcome, received = await row.outcome(), received + 1
            self._settle(outcome, None, 0)
            if not outcome.continues:
                return

    def _grant(self, row: RowChannel, step: Step, last: Grant, room: int) -> Grant:
        """Returns what the burst should have now. The reader has `room` for so many outcomes."""
        if (drafts := self._drafts_in_burst(row, bool(step.next_masks))) is None:
            return Grant(0)
        wanted = min(step.limit, room)
        extends = wanted - last.steps >= _LEAST_EXTENSION or last.steps < wanted == step.limit
        return Grant(wanted if extends else last.steps, drafts)

    def _drafts_in_burst(self, row: RowChannel, masked: bool) -> int | None:
        """Returns how many the engine is to make, or None if the actor may have proposals."""
        drafts, gain = self._drafter.offer(row.costs, masked) if self._drafter else NO_OFFER
        may_propose = (each.may_propose(self._tokens, row.costs, gain) for each in self._proposers)
        return None if (masked and drafts) or any(may_propose) else drafts

    def _drafts(self, row: RowChannel) -> Offer:
        if not self._drafter:
            return NO_OFFER
        return self._drafter.offer(row.costs, masked=self._grammar.burst() is None)

    def _last(self) -> list[Output]:
        assert self._finish
        ended, self._ended = self._ended, True
        if ended:
            return []
        rest = self._parser.flush(self._grammar.rest())
        return self._output.last(rest, self._finish, self._parser.stopped)

    @property
    def _may_jump(self) -> bool:
        composition = self._composition
        return composition.grammar_jump or (composition.fill and self._grammar.filling)

    async def _jump(self) -> None:
        """Commit the tokens that have no alternative. The next step brings them as known."""
        for _ in range(_LONGEST_JUMP):
            if (
                self._finish
                or not self._may_jump
                or (token := await self._grammar.forced()) is None
            ):
                return
            self._commit(token, None, "forced")
            self._plain_steps = 0

    async def _propose(self, row: RowChannel) -> tuple[Proposal, Proposer | None]:
        """The first proposer that has anything to offer makes this step's proposals."""
        mask = None if self._finish else await self._grammar.mask()
        room = 0 if self._finish else min(self._left - 1, self._prepared.model.most_proposed)
        if (plain := self._composition.kv.quantized_kv_start - len(self._tokens)) >= 0:
            room = min(room, plain)  # one forward can't read a row both plain and encoded
        proposal = Proposal(row, self._grammar, self._tokens, mask, room)
        proposal.rival = self._drafts(row).gain
        for proposer in self._proposers if room else ():
            with self._grammar.trying():
                await proposer.propose(proposal)
                if proposal.proposed:
                    await proposal.add_forced()
                    return proposal, proposer
            if proposal.drafts:
                break
        return proposal, None

    def _settle(self, outcome: Outcome, proposer: Proposer | None, proposed: int) -> None:
        if outcome.drafted:
            proposer, proposed = self._drafter, outcome.drafted
        elif self._drafter and proposer is not self._drafter:
            self._drafter.note_step_without()
        if outcome.known_logprobs:
            self._output.score(outcome.known_logprobs)
        self._count(outcome)
        before = self._left
        for at, token in enumerate(outcome.tokens):
            if not self._finish:
                name = proposer.name if proposer and at < outcome.rejected_at else "sampled"
                self._commit(token, outcome.logprobs[at] if outcome.logprobs else None, name)
        for token in outcome.forced:
            if not self._finish:
                self._commit(token, None, "forced")
        if proposer:
            kept = min(outcome.rejected_at, before - self._left)
            proposer.settle(proposed, outcome.rejected_at)
            self.usage.update(proposed_tokens=proposed, accepted_tokens=kept)
            self._prepared.metrics.proposed[proposer.name] += proposed
            self._prepared.metrics.accepted[proposer.name] += kept
            if proposer.name == "prediction":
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
        if source == "forced":
            self.usage["forced_tokens"] += 1
        if not (ends := self._grammar.ends(token)):
            self._tokens.append(token)
            self._output.add(
                token, self._parser.feed(self._grammar.advance(token)), logprob, source
            )
            self.usage["reasoning_tokens"] = self._grammar.reasoning_tokens
        if ends or self._parser.stopped or self._grammar.complete:
            self._finish = "tool_calls" if self._parser.called else "stop"
        elif not self._left:
            self._finish = "length"


class DenoisingActor(RequestActor):
    """The same loop and commit path, with a `Denoiser` making the steps and the jumps."""

    @cached_property
    def _denoiser(self) -> Denoiser:
        return Denoiser(self._prepared, self._tokens[len(self._plan.prompt) :])

    async def _jump(self) -> None:
        pass

    async def _advance(self, row: RowChannel, buffer: ChoiceBuffer) -> None:
        finals, outcome = await self._denoiser.advance(row)
        if outcome:
            self._count(outcome)
        for token, logprob, forced in finals:
            if not self._finish:
                self._commit(token, logprob, "forced" if forced else "sampled")
