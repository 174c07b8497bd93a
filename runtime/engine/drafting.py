"""Keeps the draft model's copy of a row in step with the row's tokens, and drafts ahead of them."""

import sys
from array import array

from msgspec.structs import replace

from stepfuse.runtime.cache.prefixes import Tokens, common_length
from stepfuse.runtime.engine.messages import Draft, Drafted, Step
from stepfuse.runtime.engine.rows import Row
from stepfuse.runtime.engine.runner import ModelRunner

SCOPE = "drafter "
"""Begins the scope of all the draft model's KV."""


class DraftState:
    def __init__(self, of: Row, runner: ModelRunner, greedy: bool, caching: bool) -> None:
        sampling = replace(of.open.sampling, logprobs=None)
        sampling = replace(sampling, temperature=0) if greedy else sampling
        # It has the row's seed and positions, and so its noise.
        opening = replace(of.open, sampling=sampling, adapter="", images=(), max_tokens=sys.maxsize)
        opening = replace(opening, scope=f"{SCOPE}{of.open.scope}", may_persist=False)
        self.row = Row(of.id, opening, runner.sequence(opening, caching))
        self.failed = False
        self._of, self._rewind = of, runner.rewind
        self._wanted = 0
        self._tokens: list[int] = []

    @property
    def drafted(self) -> Drafted:
        return Drafted(tuple(self._tokens))

    def begin(self, draft: Draft) -> Step:
        """Returns the first step, which catches up with whatever the row did meanwhile."""
        tokens = self._of.sequence.tokens + array("i", draft.known)
        self._keep(tokens[:-1])
        self.row.sequence.unsettled_from = len(self._of.sequence.tokens) + 1
        self._wanted, self._tokens = draft.count, []
        known = tuple(tokens[len(self.row.sequence.tokens) :])
        return Step(known=known, masks=(draft.mask,) if draft.mask else (), ahead=draft.count > 1)

    def after(self, token: int) -> Step | None:
        """Takes a drafted token. Returns the next step, unless that token was the last."""
        self._tokens.append(token)
        left = self._wanted - len(self._tokens)
        return Step(known=(token,), ahead=left > 1) if left else None

    def roll_back(self) -> int:
        """Drops the drafts that the row didn't keep. Returns the length of the KV."""
        self._keep(self._of.sequence.tokens)
        return self.row.sequence.length

    def _keep(self, tokens: Tokens) -> None:
        sequence = self.row.sequence
        shared = common_length(sequence.tokens, tokens)
        del sequence.tokens[shared:]
        sequence.length, self.row.logits = min(sequence.length, shared), None
        self._rewind(sequence)
