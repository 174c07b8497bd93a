"""Proposes the reply that the caller expects, and finds its place again after a difference."""

from collections.abc import Sequence
from itertools import repeat

from stepfuse.actors.proposers.acceptance import AcceptanceRate, best_offer
from stepfuse.actors.proposers.index import TokenIndex
from stepfuse.actors.proposers.proposal import Proposal
from stepfuse.runtime.engine.messages import Costs

# The longer a match, the further from the last known place it is believed.
_REACH = {4: 2**31, 2: 96, 1: 8}
_SURE = 8
_PRIORS = (0.7, 0.95)
"""For a match that isn't sure, and for one that is."""


def prediction_index(tokens: Sequence[int]) -> TokenIndex:
    return TokenIndex(tokens, _REACH)


class PredictionProposer:
    name = "prediction"

    def __init__(self, script: TokenIndex, prompt_length: int) -> None:
        self._script, self._read = script, prompt_length
        self._place = 0
        self._run = _SURE - 1  # a reply may begin with words of its own
        """How many of the latest tokens match those before `_place`."""
        self._anchor = 0
        """The last place that was sure."""
        self._misses = 0
        self._acceptance = [AcceptanceRate(prior, weight=8) for prior in _PRIORS]
        """It scores itself against every token, proposed or not."""

    def may_propose(self, tokens: Sequence[int], costs: Costs, rival: float) -> bool:
        return True

    async def propose(self, proposal: Proposal) -> None:
        script, tokens = self._script, proposal.tokens
        for token in tokens[self._read :]:
            hit = self._place < len(script.tokens) and script.tokens[self._place] == token
            if self._run:
                self._acceptance[self._run >= _SURE].note(hit, not hit)
            self._place, self._run = (self._place + 1, self._run + 1) if hit else (self._place, 0)
            self._anchor = self._place if self._run >= _SURE else self._anchor
        self._read = len(tokens)
        for size, reach in _REACH.items():
            ends = script.ends(tokens[-size:], self._anchor) if size > self._run else []
            if ends and abs(ends[0] - self._anchor) <= reach:
                self._place, self._run = ends[0], size
        # Each guess that fails at once makes the next need a longer match.
        if self._run > min(self._misses, _SURE):
            count = proposal.room if self._run >= _SURE else 2 + 2 * self._run
            tokens = script.tokens[self._place : self._place + count]
            chances = repeat(self._acceptance[self._run >= _SURE].chance, len(tokens))
            rival, costs = proposal.rival, proposal.row.costs
            if rival == 1 or best_offer(chances, costs, rival=rival).tokens:
                await proposal.offer_all(tokens)

    def settle(self, proposed: int, accepted: int) -> None:
        self._misses = 0 if accepted > 1 or accepted == proposed else self._misses + 1
