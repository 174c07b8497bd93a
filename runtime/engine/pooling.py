"""Gives the pooler the states of the rows that ask for a vector, and reads its results."""

from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from stepfuse.runtime.engine.input_batch import Span
from stepfuse.runtime.engine.rows import Logits, Row, Work
from stepfuse.runtime.models.pooler import PooledPart, Pooler


class PooledStates(NamedTuple):
    others: mx.array | None
    """The states that are left for the output head."""
    vectors: dict[Row, Logits]
    """For the rows whose last token is in the forward."""
    arrays: list[mx.array]


def pool(pooler: Pooler, states: mx.array, work: list[Work], spans: list[Span]) -> PooledStates:
    """The sequences must still have the lengths from before the forward."""
    parts: dict[Work, PooledPart] = {}
    others: list[int] = []
    at = 0
    for item, span in zip(work, spans, strict=True):
        row, sequence = item.row, span.sequence
        if not row.open.pooling:
            others += range(at, at + span.wanted)
        elif span.wanted:
            position, pooled = sequence.length + span.size - span.wanted, row.open.pooling
            parts[item] = PooledPart(
                at, position, span.wanted, pooled.start, len(sequence.tokens), row.pooled
            )
        at += span.wanted
    if not parts:
        return PooledStates(states, {}, [])
    reduced = pooler.reduce(states, list(parts.values()))
    finished, vectors = pooler.finish(reduced), {}
    for index, item in enumerate(parts):
        if item.completes:
            vectors[item.row] = Logits(finished, index, 1, True)
        else:
            item.row.pooled = reduced[index]
    arrays = [finished if vectors else reduced]
    return PooledStates(states[mx.array(others)] if others else None, vectors, arrays)


def vectors_of(rows: list[Row]) -> Iterator[tuple[Row, bytes | None]]:
    """Waits for the device. A vector that isn't finite is None."""
    read: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for row, part in [(row, row.logits) for row in rows if row.logits]:
        if id(part.batch) not in read:
            values = np.array(part.batch, np.float32)
            read[id(part.batch)] = values, np.asarray(np.isfinite(values).all(axis=1))
        values, finite = read[id(part.batch)]
        yield row, values[part.first].tobytes() if finite[part.first] else None
