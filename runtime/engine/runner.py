"""Runs one model's forwards. It returns hidden states, for the output head or a pooler."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from stepfuse.runtime.cache import handover
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.hidden import HiddenStore
from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.cache.spec import MAX_UNCOMMITTED, AttentionSpec, OwnSpec, StateSpec
from stepfuse.runtime.cache.store import Store
from stepfuse.runtime.engine.input_batch import InputBatch, Span
from stepfuse.runtime.engine.messages import MAX_PROPOSED, Open
from stepfuse.runtime.models.adapters import Adapters
from stepfuse.runtime.models.forward import Forward, ForwardBatch, ForwardOutput
from stepfuse.runtime.models.pooler import Pooler
from stepfuse.runtime.models.replayed import ReplayedForward, ReplayedStates
from stepfuse.runtime.sampling.arrays import NextTokens

# A row with sliding windows brings at most this many known tokens to a forward.
WINDOW_CHUNK = 256


class ModelRunner:
    def __init__(
        self,
        forward: Forward,
        head: Callable[[mx.array], mx.array],
        loras: Adapters | None,
        stores: list[Store],
        budget: Budget,
        vocabularies: tuple[int, int],
    ) -> None:
        """`vocabularies` are the model's own and the target's, which may be padded differently."""
        self.forward, self.loras, self.stores = forward, loras, stores
        self.pooler: Pooler | None = None
        self.replayed: ReplayedForward | None = None
        groups = list(enumerate(forward.groups))
        self.packed = not any(isinstance(spec, OwnSpec) for _, spec in groups)
        self.rings = [at for at, spec in groups if isinstance(spec, AttentionSpec) and spec.window]
        """The groups of layers that have sliding windows."""
        recurrent = [at for at, spec in groups if isinstance(spec, StateSpec)]
        self.most_proposed = MAX_UNCOMMITTED if recurrent else MAX_PROPOSED
        self._records = isinstance(stores[-1], HiddenStore)
        tables = (len(groups) + self._records) * self.packed
        self.batch = InputBatch(tables, budget, recurrent)
        self._stateful = recurrent if self.packed else [0]
        self.exact = any(stores[at].forgets for at in self._stateful)
        """Some of its state is right at one length alone."""
        has_own_state = self.exact and not self.packed
        self.row_chunk = WINDOW_CHUNK if self.rings or has_own_state else None
        """The most known tokens that one row may bring to a forward, if there is a limit."""
        self._head, (self._own, self.vocabulary) = head, vocabularies

    def sequence(self, opening: Open, caching: bool) -> Sequence:
        # A repeat of the whole prompt must still feed its last token.
        ends = dict.fromkeys((*opening.prefix_ends, opening.prompt_length - 1))
        return Sequence(
            self.stores,
            opening.scope,
            may_persist=opening.may_persist,
            snapshot_lengths=tuple(ends) if self.exact and caching else (),
            exact=self.exact,
            block_length=opening.block_length,
        )

    def rewind(self, sequence: Sequence) -> None:
        """Drops whatever state lies past the sequence's length. That may shorten it further."""
        for group in self._stateful if sequence.entries else ():
            entry: Any = sequence.entries[group]
            sequence.length = entry.rewind(sequence.length)

    def forward_batch(self, spans: list[Span], turns: int = 1, **more: Any) -> ForwardBatch:
        """Describes a forward, and tells the rows' windows how far all its `turns` may write."""
        batch = self.batch.forward_batch(spans)._replace(**more)
        if self._records:
            batch = batch._replace(groups=batch.groups[:-1], writes=batch.groups[-1])
        shift = len(batch.follows.shifts(turns)) - 1 if batch.follows else 0
        for group in self.rings:
            for span in spans:
                span.sequence.block_tables[group].wrote(span.sequence.length + span.size + shift)
        return batch

    def run(self, spans: list[Span], tokens: NextTokens | mx.array, **more: Any) -> ForwardOutput:
        """Builds a forward of sequences that are in `batch`. The caller advances their lengths.

        Given an array of tokens, it is never replayed, and its states are MLX's arrays. `more` are
        a draft head's fields of the `ForwardBatch`.
        """
        batch = self.forward_batch(spans, **more)
        if isinstance(tokens, NextTokens):
            if self.replayed and (output := self.replayed.build(batch, tokens)):
                return output
            tokens = tokens.array()
        if batch.follows:
            raise RuntimeError("a forward that follows unread samples couldn't be replayed")
        if self.replayed:
            handover.return_to_mlx()
        if self._own < self.vocabulary:
            tokens = mx.minimum(tokens, self._own - 1)
        return self.forward.build(batch, tokens)

    def logits(self, hidden: mx.array | ReplayedStates) -> Any:
        """Those of replayed states keep the model's own vocabulary, which its sampler knows."""
        if isinstance(hidden, ReplayedStates):
            assert self.replayed
            return self.replayed.logits(hidden)
        logits = self._head(hidden)
        if (missing := self.vocabulary - self._own) > 0:
            return mx.pad(logits, [(0, 0), (0, missing)], constant_values=-1e4)
        return logits[:, : self.vocabulary] if missing else logits
