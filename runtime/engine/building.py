"""Builds the forward that the scheduler has planned, and says whose logits it will give."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.engine.drafting.rounds import DraftRounds
from stepfuse.runtime.engine.input_batch import Span
from stepfuse.runtime.engine.pooling import pool
from stepfuse.runtime.engine.rows import Logits, Row, Work
from stepfuse.runtime.engine.runner import ModelRunner
from stepfuse.runtime.engine.samples import Samples
from stepfuse.runtime.sampling.arrays import NextTokens, OnDevice


class Launch(NamedTuple):
    """A forward that has been built, and that the device may not have begun."""

    arrays: list[object]
    logits: dict[Row, Logits]
    tokens: int
    prefills: bool
    compiled: bool
    snapshots: list[Sequence]
    """Those that it brings to a length where their state is to be saved."""
    slices: deque[mx.array] | None
    """What is left to compute in later rounds, before the rest is launched."""
    drafted_at: float | None
    """When its drafts were read, if it has any. Until then the time was the drafter's."""
    arrival: Callable[[], mx.array | None] | None
    """In a pipeline, it waits for the final states. Until then `logits` have no batch."""


def build(
    runner: ModelRunner,
    work: list[Work],
    samples: Samples | None,
    drafting: DraftRounds | None,
    arrays: OnDevice,
) -> Launch:
    """Advances the rows' lengths. Rows that run ahead take their token from `samples`."""
    if runner.forward.slices_slots:
        work.sort(key=lambda item: (item.known, item.row.sequence.slot_order))
    spans: list[Span] = []
    codes: list[int] = []
    places, sampled = (samples.places, samples.tokens) if samples else ({}, None)
    drafts: dict[Row, list[int]] = {}
    if drafting:
        drafts, sampled = drafting.start(work, sampled)
    for item in work:
        row = item.row
        if item.ahead:
            spans.append(Span(row.sequence, 1, 1))
            codes.append(~places[row])
            continue
        if row.sequence not in runner.batch:
            runner.batch.add(row.sequence, row.open)
        span, own = _span_of(item, drafts.get(row))
        spans.append(span)
        codes += own
    output = runner.run(spans, NextTokens(codes, sampled, arrays))
    states = output.states
    logits: dict[Row, Logits] = {}
    pooled: list[mx.array] = []
    if runner.pooler and states is not None:
        states, logits, pooled = pool(runner.pooler, states, work, spans)
    batch = None if states is None else runner.logits(states)
    at, snapshots = 0, []
    for item, span in zip(work, spans, strict=True):
        if not item.ahead:
            span.sequence.length += item.known
            if span.sequence.length in span.sequence.snapshot_lengths:
                snapshots.append(span.sequence)
        if span.wanted and not item.row.open.pooling:
            logits[item.row] = Logits(batch, at, span.wanted, item.completes)
            at += span.wanted
    if drafting and drafts:
        drafting.finish(logits)
    return Launch(
        arrays=[output.early, output.effects, pooled, batch],
        logits=logits,
        tokens=len(codes),
        prefills=any(item.prefilling for item in work),
        compiled=output.compiled,
        snapshots=snapshots,
        slices=output.slices,
        drafted_at=time.perf_counter() if drafts else None,
        arrival=output.arrival,
    )


def _span_of(work: Work, drafts: list[int] | None) -> tuple[Span, list[int]]:
    row, sequence = work.row, work.row.sequence
    tokens = sequence.tokens[sequence.length : sequence.length + work.known].tolist()
    if tokens and min(tokens) < 0:  # an image's, which have no embedding
        tokens = [max(token, 0) for token in tokens]
    tokens += drafts or row.uncommitted if work.completes else ()
    masked_span = row.masked_span if work.completes else None
    return Span(sequence, len(tokens), work.wanted, masked_span), tokens
