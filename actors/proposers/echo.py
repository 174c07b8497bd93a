"""Proposes what followed the last time that the row's latest tokens occurred."""

from collections.abc import Sequence

from stepfuse.actors.proposers.acceptance import AcceptanceRate, best_count
from stepfuse.actors.proposers.proposal import Proposal
from stepfuse.runtime.engine.messages import MAX_PROPOSED, Costs

_MATCH = 3
_PRIORS = (0.4, 0.65, 0.85, 0.97)
"""For a repeat that has gone on for under 2, 4 and 8 tokens past the match, and for longer."""

Index = dict[tuple[int, ...], int]
"""From some tokens to the position after their latest occurrence."""


def index_of(prompt: Sequence[int]) -> Index:
    runs = zip(*(prompt[at:-1] for at in range(_MATCH)), strict=False)
    return {run: end for end, run in enumerate(runs, _MATCH)}


class EchoProposer:
    """It scores its guesses against every token, proposed or not, so backing off needs no probe."""

    name = "echo"

    def __init__(self, prompt: Index, prompt_length: int) -> None:
        self._prompt = prompt
        self._own: Index = {}
        self._read = prompt_length - 1
        self._source: int | None = None
        self._run = 0
        self._acceptance = [AcceptanceRate(prior, weight=8, memory=64) for prior in _PRIORS]

    def may_propose(self, tokens: Sequence[int], costs: Costs) -> bool:
        return self._count(tokens, costs, MAX_PROPOSED) > 0

    async def propose(self, proposal: Proposal) -> None:
        tokens = proposal.tokens
        count = self._count(tokens, proposal.row.costs, proposal.room)
        if self._source is not None:
            period = len(tokens) - self._source  # a repeat may run on into itself
            await proposal.offer_all([tokens[self._source + at % period] for at in range(count)])

    def settle(self, proposed: int, accepted: int) -> None:
        pass

    def _count(self, tokens: Sequence[int], costs: Costs, room: int) -> int:
        while self._read < len(tokens):
            self._take(tokens)
        if self._source is None:
            return 0
        chances = (self._acceptance_after(self._run + at).chance for at in range(room))
        return best_count(chances, costs)

    def _take(self, tokens: Sequence[int]) -> None:
        token, self._read = tokens[self._read], self._read + 1
        if self._source is not None:
            hit = tokens[self._source] == token
            self._acceptance_after(self._run).note(hit, not hit)
            self._source, self._run = (self._source + 1, self._run + 1) if hit else (None, 0)
        latest = tuple(tokens[max(self._read - _MATCH, 0) : self._read])
        if self._source is None:
            self._source = self._own.get(latest) or self._prompt.get(latest)
        self._own[latest] = self._read

    def _acceptance_after(self, run: int) -> AcceptanceRate:
        return self._acceptance[min(max(run.bit_length() - 1, 0), len(_PRIORS) - 1)]
