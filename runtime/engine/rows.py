"""The engine's state for one row, and a row's part in a forward. No MLX here."""

import sys
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.engine.messages import MaskedSpan, Open, Share, Step
from stepfuse.runtime.sampling.types import Logprobs

DECODE_SPAN = 64
"""A row this close to caught up, past its prompt, counts as decoding."""


class Logits(Struct, frozen=True, gc=False):
    """One row's part of a forward's logits or vectors, which the device may still be computing."""

    batch: Any
    first: int
    size: int
    completes: bool
    """They end with the positions that the step samples. Otherwise they only score a prompt."""


@dataclass(eq=False, slots=True)
class Row:
    id: int
    open: Open
    sequence: Sequence
    step: Step | None = None
    """None while the row waits for its actor."""
    granted: int = 0
    given: int = 0
    """How many outcomes its step may give, and how many it has given."""
    end: int = sys.maxsize
    """How many tokens it may have after those."""
    draft: int = 0
    """The most drafts for each of its forwards."""
    drafter_rests: bool = False
    """The drafter has failed for it, or has no memory for it now."""
    drafted: tuple[int, ...] = ()
    """Those of its next forward. Until that is built, they only hold places."""
    placeholder: int = 0
    """The token that its images took the place of."""
    logits: Logits | None = None
    """They wait to be sampled. Without a step, they are those that follow `guess`."""
    guess: int = 0
    scored: Logprobs = field(default_factory=Logprobs)
    pooled: Any = None
    """What the pooler has made of its earlier chunks."""
    cached: int | None = None
    began: float | None = None
    """When the engine first worked on it."""
    passed_over: int = 0
    """For how many forwards in a row its step of several tokens found no room."""
    last_forward: int = 0
    """In a pipeline, the number of the last forward that it was in."""
    answered: bool = False
    retry_alone: bool = False
    """It was in a forward that failed, and runs alone until it is answered."""
    retry_uncached: bool = False
    """Its logits were NaN. It computes all of its KV again, in case another row's was at fault."""

    @property
    def proposed(self) -> tuple[int, ...]:
        return self.step.proposed or self.drafted if self.step else ()

    @property
    def masked_span(self) -> MaskedSpan | None:
        return self.step.masked_span if self.step else None

    @property
    def uncommitted(self) -> tuple[int, ...]:
        """The tokens that follow the step's known ones in its last forward."""
        if not (step := self.step):
            return ()
        return step.masked_span.tokens if step.masked_span else step.proposed or self.drafted

    @property
    def first_wanted(self) -> int:
        """The first position whose hidden state is still needed."""
        if self.open.pooling:
            return self.open.pooling.start
        if self.masked_span:
            return len(self.sequence.tokens)
        unscored = self.step.score - len(self.scored) if self.step else 0
        return len(self.sequence.tokens) - 1 - unscored

    @property
    def reusable(self) -> int:
        """How many of its tokens a cached prefix may supply."""
        is_one_block = self.open.pooling and self.open.block_length > 1
        return 0 if self.retry_uncached or is_one_block else self.first_wanted

    @property
    def prefilling(self) -> bool:
        sequence = self.sequence
        if self.masked_span:
            return sequence.behind > max(DECODE_SPAN, sequence.block_length)
        return sequence.length < self.open.prompt_length - 1 or sequence.behind > DECODE_SPAN

    @property
    def ends_with_sample(self) -> bool:
        """The token that it samples next is the last that it may have."""
        return len(self.sequence.tokens) + 1 - self.open.prompt_length >= self.open.max_tokens

    @property
    def expects_plain_step(self) -> bool:
        """The token that it samples next will probably be all that its next step brings."""
        if not (step := self.step) or self.retry_alone or self.retry_uncached:
            return False
        if step.proposed or self.drafted or self.wants_drafts:
            return False
        return self.given + 1 < self.granted or (step.ahead and self.granted > 0)

    @property
    def wants_drafts(self) -> bool:
        return bool(self.draft) and not self.drafter_rests

    def room_for_drafts(self, border: int) -> int:
        """The first token doesn't wait for the drafter, and no forward may cross `border`."""
        if not (self.wants_drafts and self.answered) or self.retry_alone or self.prefilling:
            return 0
        length = len(self.sequence.tokens)
        room = min(self.draft, self.end - length - 1)
        return min(room, border - length) if border >= length else room


class Work(Struct, frozen=True, gc=False):
    row: Row
    known: int
    completes: bool
    """These are the step's last known tokens, so its uncommitted ones follow and it is sampled."""
    prefilling: bool = False
    ahead: bool = False
    """Its one token is the sample that the row is still waiting for."""

    @property
    def size(self) -> int:
        return self.known + (len(self.row.uncommitted) if self.completes and not self.ahead else 0)

    @property
    def wanted(self) -> int:
        """How many of its positions need logits. It holds until its forward is built."""
        row = self.row
        if row.masked_span and self.completes:
            return len(row.masked_span.masked)
        return min(max(row.sequence.length + self.size - row.first_wanted, 0), self.size)

    @property
    def share(self) -> Share:
        return Share(self.row.id, self.known, self.size - self.known, self.prefilling)
