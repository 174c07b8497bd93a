"""Proposes what a function of the embedding application returns."""

import inspect
import operator
from collections.abc import Sequence

from stepfuse.actors.proposers.proposal import Proposal
from stepfuse.actors.types import Propose
from stepfuse.config.errors import GenerationError
from stepfuse.runtime.engine.messages import Costs


class CustomProposer:
    name = "custom"

    def __init__(self, propose: Propose, vocabulary: int) -> None:
        self._propose, self._vocabulary = propose, vocabulary

    def may_propose(self, tokens: Sequence[int], costs: Costs, rival: float) -> bool:
        return True

    async def propose(self, proposal: Proposal) -> None:
        given = self._propose(proposal.tokens[:], proposal.room)
        tokens = [operator.index(t) for t in (await given if inspect.isawaitable(given) else given)]
        for token in tokens:
            if not 0 <= token < self._vocabulary:
                last = self._vocabulary - 1
                raise GenerationError(f"propose: {token} is not a token id from 0 to {last}")
        await proposal.offer_all(tokens)

    def settle(self, proposed: int, accepted: int) -> None:
        pass
