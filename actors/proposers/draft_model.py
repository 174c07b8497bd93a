"""Proposes the tokens of a draft model, which the batch actor runs."""

from itertools import repeat

from stepfuse.actors.proposers.acceptance import Odds, best_count
from stepfuse.actors.proposers.proposal import Trial
from stepfuse.config.presets import Drafting

_FIRST_PAUSE, _LONGEST_PAUSE = 24, 256


class Drafter:
    name = "draft"

    def __init__(self, settings: Drafting, overall: Odds) -> None:
        """`overall` is shared by all rows, so that a new one begins with what the others learnt."""
        self._settings, self._overall = settings, overall
        self._odds = Odds(overall.chance, weight=6)
        self._idle, self._pause = 0, _FIRST_PAUSE

    async def propose(self, trial: Trial) -> None:
        if not trial.row.sent:
            return  # the first token doesn't wait for the drafter's prefill
        left = self._count(trial)
        while left and len(trial.proposed) < trial.room and not trial.guide.complete:
            mask = trial.masks[-1]
            known = (*trial.tokens[trial.row.sent :], *trial.proposed)
            tokens = await trial.row.draft(known, 1 if mask else left, mask)
            if not tokens or not await trial.offer_all(tokens):
                return
            await trial.add_forced()
            left -= len(tokens)

    def settle(self, proposed: int, accepted: int) -> None:
        self._odds.settle(proposed, accepted)
        self._overall.settle(proposed, accepted)

    def _count(self, trial: Trial) -> int:
        limit, costs = min(self._settings.num_draft_tokens, trial.room), trial.row.costs
        if not self._settings.adaptive:
            return limit
        if count := best_count(repeat(self._odds.chance, limit), costs, drafted=True):
            self._idle, self._pause = 0, _FIRST_PAUSE
            return count
        self._idle += 1
        if self._idle < self._pause or not best_count(repeat(0.85, limit), costs, drafted=True):
            return 0
        # A probe counts for much, since nothing else has been seen for a while.
        self._idle, self._pause, self._odds.weight = 0, min(2 * self._pause, _LONGEST_PAUSE), 2
        return min(limit, 2)
