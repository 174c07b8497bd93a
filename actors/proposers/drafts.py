"""Proposes the tokens of a draft model or a draft head, which the engine runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat

from msgspec.structs import replace

from stepfuse.actors.proposers.acceptance import AcceptanceRate, Offer, Source, best_offer
from stepfuse.actors.proposers.proposal import Proposal
from stepfuse.config.presets import Drafting
from stepfuse.runtime.engine.messages import Costs

_FIRST_PAUSE, _LONGEST_PAUSE = 24, 256
_PROBE_TOKENS = 2


@dataclass
class DraftHistory:
    """What a model's rows have learnt of its drafter, for a new row to begin with."""

    acceptance: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(0.7, 4, memory=64))
    idle: int = 0
    """The steps since the last drafts."""
    pause: int = _FIRST_PAUSE
    """After this many, the drafter is tried again."""
    probes: int = 0
    """How often it has been. One row's probe serves for all that are waiting."""


class DraftProposer:
    """A free row leaves drafting to the engine. A masked row asks for drafts, and checks each."""

    name = "draft"

    def __init__(self, settings: Drafting, history: DraftHistory, most: int) -> None:
        """`most` is the limit for a step's proposals."""
        self._adaptive, self._most = settings.adaptive, min(settings.num_draft_tokens, most)
        self._history, self._idle, self._pause = history, history.idle, history.pause
        self._acceptance = AcceptanceRate(history.acceptance.chance, weight=6)
        self._probes, self._has_turn = history.probes, False
        self.is_probing = False
        """Its last proposals were only to see whether drafts have become worthwhile."""

    def offer(self, costs: Costs, masked: bool) -> Offer:
        """Unless it is adaptive, it claims no gain, and so yields to any proposer before it."""
        if not self._adaptive:
            return Offer(self._most, 1)
        return best_offer(repeat(self._acceptance.chance, self._most), costs, _source(masked))

    def may_propose(self, tokens: Sequence[int], costs: Costs, rival: float) -> bool:
        """Drafts go on inside a burst, but a probe takes a step of its own."""
        return self._takes_turn(costs, masked=False)

    async def propose(self, proposal: Proposal) -> None:
        costs, masked = proposal.row.costs, proposal.grammar.burst() is None
        count = self.offer(costs, masked).tokens
        self.is_probing = not count and bool(proposal.row.sent) and self._takes_turn(costs, masked)
        self._has_turn = False
        if self.is_probing:
            # A probe counts for much, since nothing else has been seen for a while.
            count, self._acceptance.weight = min(self._most, _PROBE_TOKENS), 2
        if not masked:
            proposal.drafts = count
        elif proposal.row.sent:  # the first token doesn't wait for the drafter's prefill
            await self._offer_masked(proposal, min(count, proposal.room))

    def settle(self, proposed: int, accepted: int) -> None:
        self._acceptance.settle(proposed, accepted)
        self._history.acceptance.settle(proposed, accepted)
        self._rest(0, self._pause if self.is_probing or not accepted else _FIRST_PAUSE)

    def note_step_without(self) -> None:
        if self._probes != self._history.probes:
            self._probes, self._idle, self._pause = self._history.probes, 0, self._history.pause
        self._rest(self._idle + 1, self._pause)

    async def _offer_masked(self, proposal: Proposal, left: int) -> None:
        """Later masks aren't known yet. Where drafts come at once, they are asked for without, and
        again from the first that its mask forbids."""
        row, proposed = proposal.row, proposal.proposed
        while left > 0 and len(proposed) < proposal.room and not proposal.grammar.complete:
            mask, before = proposal.masks[-1], len(proposed)
            known = (*proposal.tokens[row.sent :], *proposed)
            count = 1 if mask and not row.costs.drafts_at_once else left
            await proposal.offer_all(await row.draft(known, count, mask))
            if len(proposed) == before:
                return
            left -= len(proposed) - before
            await proposal.add_forced()

    def _takes_turn(self, costs: Costs, masked: bool) -> bool:
        """Whether this row is to probe. The drafter's cost may be stale, so it counts as low."""
        is_due = self._idle >= self._pause and self._probes == self._history.probes
        if self._adaptive and is_due and not self.offer(costs, masked).tokens:
            low = replace(costs, draft_fixed=min(costs.draft_fixed, costs.fixed / 10))
            if best_offer(repeat(0.85, self._most), low, _source(masked)).tokens:
                self._has_turn = True
                self._probes = self._history.probes = self._probes + 1
                self._rest(0, min(2 * self._pause, _LONGEST_PAUSE))
        return self._has_turn

    def _rest(self, idle: int, pause: int) -> None:
        self._idle, self._pause = self._history.idle, self._history.pause = idle, pause


def _source(masked: bool) -> Source:
    return "masked drafts" if masked else "drafts"
