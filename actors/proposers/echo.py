"""Proposes what followed the last time that the row's latest tokens occurred."""

from array import array
from collections.abc import Sequence

from stepfuse.actors.proposers.acceptance import AcceptanceRate, best_offer
from stepfuse.actors.proposers.index import TokenIndex
from stepfuse.actors.proposers.proposal import Proposal
from stepfuse.runtime.engine.messages import MAX_PROPOSED, Costs

_MATCH = 3
_PRIORS = (0.4, 0.65, 0.85, 0.97)
"""For a repeat that has gone on for under 2, 4 and 8 tokens past the match, and for longer."""
_OWN_SLOTS = 2**14


def echo_index(prompt: Sequence[int]) -> TokenIndex:
    return TokenIndex(prompt, [_MATCH])


class EchoProposer:
    """It scores its guesses against every token, proposed or not, so backing off needs no probe."""

    name = "echo"

    def __init__(self, prompt: TokenIndex, prompt_length: int) -> None:
        self._prompt = prompt
        self._own = array("i", [0]) * _OWN_SLOTS
        """By hash, where a run in the reply last ended. A later run may take an earlier's slot."""
        self._read = prompt_length - 1
        self._source: int | None = None
        self._run = 0
        self._acceptance = [AcceptanceRate(prior, weight=8, memory=64) for prior in _PRIORS]

    def may_propose(self, tokens: Sequence[int], costs: Costs, rival: float) -> bool:
        return self._count(tokens, costs, MAX_PROPOSED, rival) > 0

    async def propose(self, proposal: Proposal) -> None:
        tokens = proposal.tokens
        count = self._count(tokens, proposal.row.costs, proposal.room, proposal.rival)
        if self._source is not None:
            period = len(tokens) - self._source  # a repeat may run on into itself
            await proposal.offer_all([tokens[self._source + at % period] for at in range(count)])

    def settle(self, proposed: int, accepted: int) -> None:
        pass

    def _count(self, tokens: Sequence[int], costs: Costs, room: int, rival: float) -> int:
        while self._read < len(tokens):
            self._take(tokens)
        if self._source is None:
            return 0
        chances = (self._acceptance_after(self._run + at).chance for at in range(room))
        return best_offer(chances, costs, "sporadic", rival).tokens

    def _take(self, tokens: Sequence[int]) -> None:
        token, self._read = tokens[self._read], self._read + 1
        if self._source is not None:
            hit = tokens[self._source] == token
            self._acceptance_after(self._run).note(hit, not hit)
            self._source, self._run = (self._source + 1, self._run + 1) if hit else (None, 0)
        latest = tokens[max(self._read - _MATCH, 0) : self._read]
        slot = hash(tuple(latest)) % _OWN_SLOTS
        if self._source is None:
            if (end := self._own[slot]) and tokens[max(end - _MATCH, 0) : end] == latest:
                self._source = end
            else:  # the prompt's own last tokens are no repeat of themselves
                ends = reversed(self._prompt.all_ends(latest))
                self._source = next((end for end in ends if end < self._read), None)
        self._own[slot] = self._read

    def _acceptance_after(self, run: int) -> AcceptanceRate:
        return self._acceptance[min(max(run.bit_length() - 1, 0), len(_PRIORS) - 1)]
