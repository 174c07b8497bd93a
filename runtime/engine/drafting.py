"""The drafter's side of a row: a twin that follows the row's tokens, and runs on ahead of them."""

from array import array
from collections.abc import Callable

from msgspec.structs import replace

from stepfuse.runtime.cache.manager import Sequence
from stepfuse.runtime.cache.prefixes import Tokens, common_length
from stepfuse.runtime.cache.store import Store
from stepfuse.runtime.engine.messages import Draft, Drafted, Step
from stepfuse.runtime.engine.scheduler import Row

SCOPE = "drafter "
"""Begins the scope of all its KV."""


class DraftState:
    def __init__(
        self, of: Row, stores: list[Store], greedy: bool, rewind: Callable[[Sequence], None]
    ) -> None:
        sampling = replace(of.open.sampling, logprobs=None)
        opening = replace(
            of.open, sampling=replace(sampling, temperature=0) if greedy else sampling
        )
        # It has the row's seed and positions, and so its noise.
        self.row = Row(of.id, opening, Sequence(stores, f"{SCOPE}{of.open.scope}"))
        self._of, self._rewind = of, rewind
        self.failed = False
        self._wanted = 0
        self._drafted: list[int] = []

    def begin(self, draft: Draft) -> Step:
        """Its first step catches up with whatever the row did meanwhile."""
        tokens = self._of.sequence.tokens + array("i", draft.known)
        self._keep(tokens[:-1])
        self.row.sequence.unsettled_from = len(self._of.sequence.tokens) + 1
        self._wanted, self._drafted = draft.count, []
        known = tuple(tokens[len(self.row.sequence.tokens) :])
        return Step(known=known, masks=(draft.mask,) if draft.mask else (), ahead=draft.count > 1)

    def after(self, token: int) -> Step | Drafted:
        self._drafted.append(token)
        left = self._wanted - len(self._drafted)
        return Step(known=(token,), ahead=left > 1) if left else self.end()

    def end(self) -> Drafted:
        self.row.step = None
        return Drafted(tuple(self._drafted))

    def roll_back(self) -> int:
        """Drop the drafts that the row didn't keep. Returns the length of the KV."""
        self._keep(self._of.sequence.tokens)
        return self.row.sequence.length

    def _keep(self, tokens: Tokens) -> None:
        sequence = self.row.sequence
        shared = common_length(sequence.tokens, tokens)
        del sequence.tokens[shared:]
        sequence.length, self.row.ahead = min(sequence.length, shared), None
        self._rewind(sequence)
