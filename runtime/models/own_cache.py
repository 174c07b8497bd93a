"""The forward of a model that keeps its own caches: decode rows together, the others alone."""

from functools import cache
from itertools import accumulate
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from stepfuse.runtime.cache.manager import Sequence
from stepfuse.runtime.cache.own import Batch, OwnCaches, leaves
from stepfuse.runtime.cache.slabs import length_class
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.packed import ForwardOutput, Span
from stepfuse.runtime.models.seam import widened

# Up to this many settled tokens ride with a step's last ones, and are fed again after a rollback.
_RIDERS = 8
# Rows in a batch are padded to the longest, so they are grouped as slabs' rows are.
_SHORT = 1024


class OwnCacheForward:
    runs_ahead = False

    def __init__(self, model: Any, loras: LoraWeights, own: int, vocabulary: int) -> None:
        """The model has `own` logits, and must give `vocabulary`."""
        self.grouping: int | None = 4
        """The axes of the mask that a batch of decode rows needs, or None if they can't be one."""
        self._model, self._loras, self._own, self._vocabulary = model, loras, own, vocabulary

    def build(self, spans: list[Span], tokens: mx.array) -> ForwardOutput:
        starts = accumulate((span.size for span in spans), initial=0)
        groups: dict[int, list[tuple[Span, int]]] = {}
        for at, (span, start) in enumerate(zip(spans, starts, strict=False)):
            decodes = self.grouping and span.size == span.wanted == 1 and span.sequence.length
            kind = length_class(span.sequence.length, _SHORT) if decodes else -1 - at
            groups.setdefault(kind, []).append((span, start))
        found: dict[int, mx.array] = {}
        states: list[Any] = []
        for group in groups.values():
            if len(group) > 1:
                found |= self._together(group, tokens, states)
            else:
                (span, start), *_ = group
                found[start] = self._alone(span, tokens[start : start + span.size], states)
        wanted = [part for _, part in sorted(found.items()) if len(part)]
        if not wanted:
            return ForwardOutput(None, tokens, states, False)
        logits = widened(mx.concatenate(wanted), self._vocabulary)
        return ForwardOutput(logits, tokens, [logits, states], False)

    def rewind(self, sequence: Sequence) -> None:
        """After a rejection. The tokens since the last snapshot become known ones again."""
        if sequence.entries:
            sequence.length = _own(sequence).rewind(sequence.length)

    def _alone(self, span: Span, tokens: mx.array, states: list[Any]) -> mx.array:
        sequence, own = span.sequence, _own(span.sequence)
        # A call of their own spares these tokens the output head, and any later rollback.
        settled = min(span.size - span.wanted, sequence.settled - own.length)
        if _RIDERS < settled < span.size:
            self._call(tokens[None, :settled], own.caches, [sequence], states)
            own.length, tokens = own.length + settled, tokens[settled:]
        _mark(sequence, len(tokens))
        logits = self._call(tokens[None], own.caches, [sequence], states)[0]
        own.length += len(tokens)
        return logits[len(tokens) - span.wanted :]

    def _together(
        self, group: list[tuple[Span, int]], tokens: mx.array, states: list[Any]
    ) -> dict[int, mx.array]:
        starts = {span.sequence: start for span, start in group}
        for sequence in starts:
            _mark(sequence, 1)
        members = {_own(sequence): sequence for sequence in starts}
        batch = next(iter(members)).batch
        if not batch or set(batch.members) != set(members):
            batch = Batch(list(members))
            for leaf in leaves(batch.caches) if self.grouping == 5 else ():
                leaf.__class__ = _with_deeper_mask(leaf.__class__)
        rows = [members[member] for member in batch.members]
        own = tokens[mx.array([starts[row] for row in rows])]
        logits = self._call(own[:, None], batch.caches, rows, states)
        for member in members:
            member.length += 1
        return {starts[row]: logits[at] for at, row in enumerate(rows)}

    def _call(
        self, tokens: mx.array, caches: list[Any], rows: list[Sequence], states: list[Any]
    ) -> mx.array:
        slots = [self._loras.slot(row.adapter) for row in rows for _ in range(tokens.shape[1])]
        with self._loras.applying(mx.array(slots) if max(slots) >= 0 else None):
            logits: mx.array = self._model(mx.minimum(tokens, self._own - 1), cache=caches)
        held: Any = tree_flatten([getattr(each, "state", None) for each in caches])
        states += [array for _, array in held if isinstance(array, mx.array)]
        return logits


@cache
def _with_deeper_mask(stock: Any) -> type:
    """For models whose scores have an axis for the heads that share a KV head."""

    def make_mask(self: Any, *args: Any, **kwargs: Any) -> Any:
        mask = stock.make_mask(self, *args, **kwargs)
        return mask[:, None] if isinstance(mask, mx.array) and mask.ndim == 4 else mask

    return type(stock.__name__, (stock,), {"make_mask": make_mask})


def _own(sequence: Sequence) -> OwnCaches:
    (table,) = sequence.entries
    assert isinstance(table, OwnCaches)
    return table


def _mark(sequence: Sequence, size: int) -> None:
    """Keep a snapshot from before the first token that may be taken back."""
    own = _own(sequence)
    if own.length + size <= sequence.settled:
        own.mark = None
    elif own.length <= sequence.settled:
        own.set_mark()
