"""Proposes the tokens of a draft model, which the engine runs."""

from collections.abc import Sequence
from itertools import repeat

from stepfuse.actors.proposers.acceptance import AcceptanceRate, best_count
from stepfuse.actors.proposers.proposal import Proposal
from stepfuse.config.presets import Drafting
from stepfuse.runtime.engine.messages import Costs

_FIRST_PAUSE, _LONGEST_PAUSE = 24, 256


class DraftModelProposer:
    name = "draft"

    def __init__(self, settings: Drafting, overall: AcceptanceRate) -> None:
        """`overall` is shared by all rows, so that a new one begins with what the others learnt."""
        self._settings, self._overall = settings, overall
        self._acceptance = AcceptanceRate(overall.chance, weight=6)
        self._idle, self._pause = 0, _FIRST_PAUSE

    def may_propose(self, tokens: Sequence[int], costs: Costs) -> bool:
        return True

    async def propose(self, proposal: Proposal) -> None:
        if not proposal.row.sent:
            return  # the first token doesn't wait for the drafter's prefill
        left = self._count(proposal)
        while left and len(proposal.proposed) < proposal.room and not proposal.grammar.complete:
            mask = proposal.masks[-1]
            known = (*proposal.tokens[proposal.row.sent :], *proposal.proposed)
            tokens = await proposal.row.draft(known, 1 if mask else left, mask)
            if not tokens or not await proposal.offer_all(tokens):
                return
            await proposal.add_forced()
            left -= len(tokens)

    def settle(self, proposed: int, accepted: int) -> None:
        self._acceptance.settle(proposed, accepted)
        self._overall.settle(proposed, accepted)

    def _count(self, proposal: Proposal) -> int:
        limit, costs = min(self._settings.num_draft_tokens, proposal.room), proposal.row.costs
        if not self._settings.adaptive:
            return limit
        if count := best_count(repeat(self._acceptance.chance, limit), costs, drafted=True):
            self._idle, self._pause = 0, _FIRST_PAUSE
            return count
        self._idle += 1
        if self._idle < self._pause or not best_count(repeat(0.85, limit), costs, drafted=True):
            return 0
        # A probe counts for much, since nothing else has been seen for a while.
        self._idle, self._pause, self._acceptance.weight = (
            0,
            min(2 * self._pause, _LONGEST_PAUSE),
            2,
        )
        return min(limit, 2)
