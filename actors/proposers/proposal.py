"""The interface between a request actor and its proposers."""

from collections.abc import Sequence
from typing import Protocol

from stepfuse.actors.batch import RowChannel
from stepfuse.actors.grammar.masks import Mask, allows
from stepfuse.actors.grammar.state import GrammarState
from stepfuse.runtime.engine.messages import Costs


class Proposal:
    """One step's proposals, as they are gathered. Each has passed the mask of its position."""

    def __init__(
        self,
        row: RowChannel,
        grammar: GrammarState,
        tokens: Sequence[int],
        mask: Mask,
        room: int,
    ) -> None:
        self.row, self.grammar, self.room = row, grammar, room
        self.tokens = tokens
        """The prompt and the output so far."""
        self.proposed: list[int] = []
        self.masks = [mask]
        self.rival = 1.0
        """The gain that the drafter promises for this step. A proposer that knows its own offers
        nothing unless that is more."""
        self.drafts = 0
        """Set in place of any tokens, to have the engine draft and verify this many itself."""

    async def offer(self, token: int) -> bool:
        """Add a token, unless it can't come next or there is no room."""
        if (
            len(self.proposed) >= self.room
            or self.grammar.ends(token)
            or not allows(self.masks[-1], token)
        ):
            return False
        self.grammar.advance(token)
        self.proposed.append(token)
        self.masks.append(await self.grammar.mask())
        return True

    async def offer_all(self, tokens: Sequence[int]) -> bool:
        for token in tokens:
            if not await self.offer(token):
                return False
        return True

    async def add_forced(self) -> None:
        """These are right whenever the proposals before them are."""
        while (token := await self.grammar.forced()) is not None and await self.offer(token):
            pass


class Proposer(Protocol):
    name: str

    def may_propose(self, tokens: Sequence[int], costs: Costs, rival: float) -> bool:
        """Whether it might offer anything after these tokens.

        A row takes a burst only for as long as none of its proposers might.
        """

    async def propose(self, proposal: Proposal) -> None:
        """Offer tokens, or none to let the next proposer try."""

    def settle(self, proposed: int, accepted: int) -> None:
        """How its last proposals fared."""
