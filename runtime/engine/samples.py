"""Samples some rows' logits, and works out which of each row's proposals were right."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from msgspec import Struct

from stepfuse.runtime.engine.input_batch import Draw, InputBatch
from stepfuse.runtime.engine.messages import Outcome
from stepfuse.runtime.engine.revealing import revealed
from stepfuse.runtime.engine.rows import Row
from stepfuse.runtime.sampling.arrays import Verification
from stepfuse.runtime.sampling.sampler import Sampler, SamplingJob
from stepfuse.runtime.sampling.types import NO_LOGPROBS, Logprob

# With the token before it, a jump then fits the graphs that are for decoding.
_LONGEST_JUMP = 15


class Sampled(Struct, frozen=True, gc=False):
    row: Row
    tokens: list[int]
    """One for each sampled position. There are none while a prompt is only being scored."""
    logprobs: list[Logprob]
    """Those of the scored tokens, and then those of the sampled ones."""
    is_nan: bool


class Samples:
    """Starts on the samples and logprobs of rows that have logits, and later collects them.

    A row's logits are those of its known tokens that are scored, then those that are sampled.
    """

    def __init__(self, sampler: Sampler, batch: InputBatch, rows: list[Row]) -> None:
        self.places: dict[Row, int] = {}
        """Where each row's first sample lies in `tokens`."""
        self._ends: list[tuple[Row, int, int]] = []
        """Where each row's logits begin and end."""
        runs: list[Any] = []
        draws: list[Draw] = []
        scored: dict[int, int] = {}
        """The known tokens whose logprobs are wanted, by the index of the logits before them."""
        tops: dict[int, int] = {}
        end = 0
        for row in rows:
            part = row.logits
            assert part
            if runs and part.batch is runs[-1][0] and part.first == runs[-1][2]:
                runs[-1][2] += part.size
            else:
                runs.append([part.batch, part.first, part.first + part.size])
            own, first, end = _draws(row) if part.completes else [], end, end + part.size
            self.places[row] = end - len(own)
            self._ends.append((row, first, end))
            draws += own
            if (top := row.open.sampling.logprobs) is not None:
                start = row.first_wanted + 1
                known = row.sequence.tokens[start : start + part.size - len(own)]
                scored.update(enumerate(known, first))
                tops.update(dict.fromkeys(range(first, end), top))
        sampled = [at for at in range(end) if at not in scored]
        settings = batch.sampling_batch(draws) if draws else None
        job = SamplingJob(runs, sampled, settings, scored, tops)
        self.tokens, self._collect = sampler.start(job)

    def verification(self, rows: list[Row]) -> Verification:
        proposed = np.full((len(rows), max(len(row.proposed) for row in rows)), -1)
        for own, row in zip(proposed, rows, strict=True):
            own[: len(row.proposed)] = row.proposed
        return Verification(self.tokens, np.array([self.places[row] for row in rows]), proposed)

    def collect(self) -> Iterator[Sampled]:
        """Waits for the device."""
        (tokens, is_nan, logprobs), logged = self._collect(), 0
        for row, first, end in self._ends:
            own = 0 if row.open.sampling.logprobs is None else end - first
            samples, has_nan = tokens[self.places[row] : end], True in is_nan[first:end]
            yield Sampled(row, samples, logprobs[logged : logged + own], has_nan)
            logged += own


def verify(row: Row, samples: list[int], logprobs: list[Logprob]) -> Outcome:
    """Adds the proposals that equal the model's own samples to the row's sequence."""
    sequence, proposed, masked_span = row.sequence, row.proposed, row.masked_span
    accepted = 0
    while accepted < len(proposed) and proposed[accepted] == samples[accepted]:
        sequence.tokens.append(proposed[accepted])
        accepted += 1
    sequence.length += accepted
    places: Sequence[int] = ()
    if masked_span:
        kept = revealed(masked_span, [each.logprob for each in logprobs])
        samples, logprobs = [samples[at] for at in kept], [logprobs[at] for at in kept]
        places = [masked_span.masked[at] for at in kept]
    else:
        samples, logprobs = samples[: accepted + 1], logprobs[: accepted + 1]
    step = row.step
    assert step
    room = row.end - len(sequence.tokens) - 2  # between this sample and one more
    forced: Sequence[int] | None = None
    if row.given < row.granted and room >= 0 and samples[-1] not in step.until:
        source, room = step.next_masks, min(room, _LONGEST_JUMP)
        forced = source.advance(samples[-1], room, step.until) if source else ()
    return Outcome(
        tokens=tuple(samples),
        logprobs=tuple(logprobs),
        revealed=tuple(places),
        known_logprobs=row.scored or NO_LOGPROBS,
        rejected_at=accepted,
        drafted=len(row.drafted),
        draft_catchup_token=proposed[-1] if 0 < accepted == len(proposed) else None,
        target_length=sequence.length,
        cached=row.cached or 0,
        continues=forced is not None,
        forced=forced or (),
    )


def _draws(row: Row) -> list[Draw]:
    step = row.step
    assert step
    if not (step.proposed or step.masked_span):
        mask, drafted = step.masks[0] if step.masks else None, row.drafted
        return [Draw(row.sequence, drafted[:at], mask) for at in range(1 + len(drafted))]
    places = step.masked_span.masked if step.masked_span else range(1 + len(step.proposed))
    return [
        Draw(row.sequence, row.uncommitted[:at], mask)
        for at, mask in zip_longest(places, step.masks[: len(places)])
    ]
