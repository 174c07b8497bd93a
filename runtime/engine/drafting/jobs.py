"""What a drafter is asked, what it keeps for a row, and what it gives back. No MLX here."""

import time
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepfuse.runtime.cache.prefixes import Tokens, common_length
from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.engine.input_batch import Draw
from stepfuse.runtime.engine.rows import Logits, Row
from stepfuse.runtime.sampling.sampler import Started

UNREAD = -1
"""Stands for a token that the device is still sampling."""


class DraftRequest(NamedTuple):
    row: Row
    most: int
    known: tuple[int, ...] = ()
    """Tokens that follow those of the row's sequence."""
    masks: tuple[bytes | None, bytes | None] = (None, None)
    """For the first draft, and for each later one."""


@dataclass(eq=False)
class DraftState:
    """The drafter's copy of one row. Its KV goes on past the sequence's tokens, into `guesses`."""

    sequence: Sequence
    guesses: list[int] = field(default_factory=list)
    agreed: int = 0
    """This many of the sequence's tokens are the row's for good."""
    failed: bool = False
    first: int = -1
    """For a head, the position of the first of the row's hidden states that it reads."""
    source: object = None
    """For a head, the entry that held those states when it last drafted."""
    ran_ahead: bool = False
    """It drafted before the outcome of the row's step was known."""
    block: Logits | None = None
    """For a head that drafts blocks, the logits of this round's."""

    def align(self, tokens: Tokens, guesses: list[int]) -> None:
        """Takes the tokens that now follow the agreed ones, and drops the KV of any others."""
        sequence, agreed = self.sequence, self.agreed
        had = sequence.tokens[agreed:] + array("i", self.guesses)
        same = agreed + common_length(had, tokens + array("i", guesses))
        sequence.tokens[agreed:], self.guesses = tokens, guesses
        sequence.length = min(sequence.length, same)


@dataclass(eq=False)
class Job:
    """One row's part in a round of drafting."""

    request: DraftRequest
    state: DraftState
    count: int
    """How many drafts it is to get."""
    read: list[int] = field(default_factory=list)
    """Those that the host has read."""
    places: list[int] = field(default_factory=list)
    """Where each that has been started lies among the round's samples."""

    def draw(self, nth: int) -> Draw:
        """A draft has the row's own settings and position, and so the noise of its own sample."""
        row, _, known, masks = self.request
        seen = (*known, *self.read) if UNREAD not in known else ()
        return Draw(row.sequence, seen, masks[nth > 0], len(known) + nth - len(seen))

    def codes(self, tokens: Iterable[int]) -> list[int]:
        """A drafter sees no image, only the token that holds its place."""
        placeholder = self.request.row.placeholder
        return [token if token >= 0 else placeholder for token in tokens]


@dataclass(eq=False)
class Drafts:
    """One round's drafts, which the device may still be working on."""

    jobs: dict[Row, Job] = field(default_factory=dict)
    waiting: set[Row] = field(default_factory=set)
    """The rows that got none, because the drafter has yet to catch up with them."""
    samples: list[Started] = field(default_factory=list)
    size: int = 0
    """How many tokens those have in all."""
    began: float | None = field(default_factory=time.perf_counter)
    """None if the round's time says nothing of what drafting costs."""
    forwards: int = 0

    @property
    def tokens(self) -> list[Any]:
        return [started.tokens for started in self.samples]
