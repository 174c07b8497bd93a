"""Decides how many tokens to propose, from their acceptance rate and what forwards cost now."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stepfuse.runtime.engine.messages import Costs

# Measured costs are noisy, so proposing must promise this much more than plain decoding.
_MARGIN = 1.05


@dataclass
class AcceptanceRate:
    """The chance that a token is accepted. Old evidence fades."""

    chance: float
    weight: float
    memory: float = 32

    def note(self, hits: int, misses: int) -> None:
        total = self.weight + hits + misses
        self.chance = (self.chance * self.weight + hits) / total
        self.weight = min(total, self.memory)

    def settle(self, proposed: int, accepted: int) -> None:
        self.note(accepted, accepted < proposed)


class Offer(NamedTuple):
    tokens: int
    gain: float
    """How many times as fast as plain decoding that promises to be."""


NO_OFFER = Offer(0, 1)

Source = Literal["sporadic", "steady", "drafts", "masked drafts"]
"""How proposals come about. The batch waits for the actor of a row that proposes. With `sporadic`
ones, that row must make up for it alone. Drafts take the drafter's time, and no actor's unless each
must wait for its mask."""


def best_offer(
    chances: Iterable[float], costs: Costs, source: Source = "steady", rival: float = 1
) -> Offer:
    """The count that gives most tokens a second if every row does the same.

    `chances` has each further token's chance, given that those before it were accepted. The count
    is 0 unless it beats both plain decoding and the gain of a `rival`.
    """
    rows = costs.rows
    each, plain = costs.per_token * rows, costs.fixed + costs.per_token * rows
    seconds = plain + costs.stall * {"sporadic": rows, "drafts": 0}.get(source, 1)
    if source in ("drafts", "masked drafts"):
        trip = costs.stall * (source == "masked drafts")
        seconds += (costs.draft_fixed + trip) * costs.drafts_at_once
        each += (costs.draft_fixed + trip) * (not costs.drafts_at_once)
        each += costs.draft_per_token * rows
    best, reached, tokens = Offer(0, max(_MARGIN, rival)), 1.0, 1.0
    for count, chance in enumerate(chances, 1):
        reached *= chance
        tokens, seconds = tokens + reached, seconds + each
        if reached / each < tokens / seconds:
            break  # each later token adds even less
        if (gain := tokens * plain / seconds) > best.gain:
            best = Offer(count, gain)
    return best if best.tokens else NO_OFFER
