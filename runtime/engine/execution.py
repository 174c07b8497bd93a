"""Carries out one scheduled forward: logits, then samples, then each row's verdict."""

from collections.abc import Callable, Sequence
from itertools import takewhile, zip_longest
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from stepfuse.runtime.engine.messages import Logprob, Outcome
from stepfuse.runtime.engine.revealing import revealed
from stepfuse.runtime.engine.scheduler import Row, Work
from stepfuse.runtime.models.packed import Span
from stepfuse.runtime.sampling.arrays import OnDevice
from stepfuse.runtime.sampling.sampler import Draw, Sampler


class Logits(NamedTuple):
    """Some consecutive rows of a forward's logits."""

    batch: mx.array
    rows: range


def span_of(work: Work) -> tuple[Span, list[int]]:
    row, sequence = work.row, work.row.sequence
    tokens = sequence.tokens[sequence.length : sequence.length + work.known].tolist()
    if tokens and min(tokens) < 0:  # a picture's, which have no embedding
        tokens = [max(token, 0) for token in tokens]
    tokens += row.uncommitted if work.completes else ()
    if row.masked_span and work.completes:
        return Span(sequence, len(tokens), len(row.masked_span.masked), row.masked_span), tokens
    wanted = min(max(sequence.length + len(tokens) - row.first_wanted, 0), len(tokens))
    return Span(sequence, len(tokens), wanted), tokens


class Samples:
    """Starts on the samples and logprobs that some rows' logits call for, and later collects them.

    A row's logits are those of its known tokens that are scored, then those that are sampled.
    """

    def __init__(
        self, sampler: Sampler, arrays: OnDevice, parts: list[tuple[Work, Logits]]
    ) -> None:
        self._parts, xp = parts, arrays.xp
        logits = arrays.view(_join([part for _, part in parts]))
        draws: list[Draw] = []
        sampled: list[int] = []
        given: list[int] = []
        tops: list[int] = []
        logged: list[int] = []
        for work, part in parts:
            row, first = work.row, len(given)
            scored = len(part.rows) - _sampled_count(work)
            given += row.sequence.tokens[row.first_wanted + 1 : row.first_wanted + 1 + scored]
            if work.completes:
                draws += _draws(row)
                sampled += range(len(given), first + len(part.rows))
                given += [0] * _sampled_count(work)
            if row.open.sampling.logprobs is not None:
                logged += range(first, len(given))
                tops += [row.open.sampling.logprobs] * len(part.rows)

        def pick(array: Any, indices: list[int]) -> Any:
            return array if len(indices) == len(array) else array[arrays.ints(indices)]

        self.tokens = (
            sampler.choose(pick(logits, sampled), draws) if draws else xp.zeros(0, xp.int32)
        )
        # A NaN anywhere in a row's last hidden state reaches every one of its logits.
        self._canary = logits[:, 0].astype(xp.float32)
        arrays.start(self.tokens, self._canary)
        self._logprobs: Callable[[], list[Logprob]] = list
        if logged:
            tokens = self.tokens
            if len(sampled) < len(given):
                tokens = arrays.ints(given)
                if sampled:
                    tokens[arrays.ints(sampled)] = self.tokens
            self._logprobs = sampler.logprobs(pick(logits, logged), pick(tokens, logged), tops)

    def collect(self) -> dict[Row, Outcome]:
        """Wait for the device, and commit each finished step's accepted proposals."""
        if np.isnan(self._canary.tolist()).any():
            raise FloatingPointError("the model's logits are NaN")
        tokens, logprobs = iter(self.tokens.tolist()), iter(self._logprobs())
        outcomes = {}
        for work, part in self._parts:
            row, count = work.row, _sampled_count(work)
            own = [] if row.open.sampling.logprobs is None else [next(logprobs) for _ in part.rows]
            row.scored += own[: len(part.rows) - count]
            if work.completes:
                outcomes[row] = _verdict(row, [next(tokens) for _ in range(count)], own[-count:])
        return outcomes


def _sampled_count(work: Work) -> int:
    if not work.completes:
        return 0
    return len(work.row.masked_span.masked) if work.row.masked_span else 1 + len(work.row.proposed)


def _draws(row: Row) -> list[Draw]:
    assert row.step
    places = row.masked_span.masked if row.masked_span else range(1 + len(row.proposed))
    return [
        Draw(row.open, row.sequence.tokens, row.uncommitted[:at], mask)
        for at, mask in zip_longest(places, row.step.masks[: len(places)])
    ]


def _verdict(row: Row, samples: list[int], logprobs: list[Logprob]) -> Outcome:
    sequence, proposed = row.sequence, row.proposed
    agreed = takewhile(lambda pair: pair[0] == pair[1], zip(proposed, samples, strict=False))
    accepted = len(list(agreed))
    sequence.tokens.extend(proposed[:accepted])
    sequence.length += accepted
    kept: Sequence[int] = range(accepted + 1)
    if row.masked_span:
        kept = revealed(row.masked_span, [each.logprob for each in logprobs])
    outcome = Outcome(
        tokens=tuple(samples[at] for at in kept),
        logprobs=tuple(logprobs[at] for at in kept) if logprobs else (),
        revealed=tuple(row.masked_span.masked[at] for at in kept) if row.masked_span else (),
        known_logprobs=tuple(row.scored),
        rejected=accepted < len(proposed),
        rejected_at=accepted,
        draft_catchup_token=proposed[-1] if 0 < accepted == len(proposed) else None,
        target_length=sequence.length,
        draft_length=0,
        cached=row.cached or 0,
    )
    row.step, row.scored, row.retry_alone = None, [], False
    return outcome


def _join(parts: list[Logits]) -> mx.array:
    merged = parts[:1]
    for batch, rows in parts[1:]:
        last = merged[-1]
        if batch is last.batch and rows.start == last.rows.stop:
            merged[-1] = Logits(batch, range(last.rows.start, rows.stop))
        else:
            merged.append(Logits(batch, rows))
    return mx.concatenate([b if len(r) == len(b) else b[r.start : r.stop] for b, r in merged])
