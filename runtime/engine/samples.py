"""Samples some rows' logits, and works out which of each row's proposals were right."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import mlx.core as mx
import numpy as np
from msgspec import Struct

from stepfuse.runtime.engine.input_batch import Draw, InputBatch
from stepfuse.runtime.engine.messages import Outcome
from stepfuse.runtime.engine.revealing import revealed
from stepfuse.runtime.engine.rows import Logits, Row
from stepfuse.runtime.sampling.arrays import OnDevice
from stepfuse.runtime.sampling.sampler import Sampler
from stepfuse.runtime.sampling.types import NO_LOGPROBS, Logprob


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

    def __init__(
        self, sampler: Sampler, arrays: OnDevice, batch: InputBatch, rows: list[Row]
    ) -> None:
        self.places: dict[Row, int] = {}
        """Where each row's first sample lies in `tokens`."""
        self._parts: list[tuple[Row, int, int]] = []
        xp, parts = arrays.xp, [row.logits for row in rows if row.logits]
        logits = arrays.view(_join(parts))
        draws: list[Draw] = []
        scored: dict[int, int] = {}
        """The known tokens whose logprobs are wanted, by the index of the logits before them."""
        tops: list[int] = []
        logged: list[int] = []
        first = 0
        for row, part in zip(rows, parts, strict=True):
            own = _draws(row) if part.completes else []
            self.places[row] = len(draws)
            self._parts.append((row, part.size, len(own)))
            draws += own
            if (top := row.open.sampling.logprobs) is not None:
                start = row.first_wanted + 1
                known = row.sequence.tokens[start : start + part.size - len(own)]
                scored.update(enumerate(known, first))
                logged += range(first, first + part.size)
                tops += [top] * part.size
            first += part.size
        sampled = [at for at in range(first) if at not in scored]

        def pick(array: Any, indices: list[int]) -> Any:
            return array if len(indices) == len(array) else array[arrays.ints(indices)]

        self.tokens = xp.zeros(0, xp.int32)
        if draws:
            self.tokens = sampler.choose(pick(logits, sampled), batch.sampling_batch(draws))
        # A NaN anywhere in a row's last hidden state reaches every one of its logits.
        self._is_nan = xp.isnan(logits[:, 0])
        arrays.start(self.tokens, self._is_nan)
        self._logprobs: list[Callable[[], list[Logprob]]] = []
        if logged:
            tokens = self.tokens
            if scored:
                tokens = arrays.ints([scored.get(at, 0) for at in range(first)])
                if sampled:
                    tokens[arrays.ints(sampled)] = self.tokens
            size = max(arrays.slice_elements // logits.shape[1], 1)
            for at in range(0, len(logged), size):
                some, own_tops = logged[at : at + size], tops[at : at + size]
                started = sampler.logprobs(pick(logits, some), pick(tokens, some), own_tops)
                self._logprobs.append(started)

    def collect(self) -> Iterator[Sampled]:
        """Waits for the device."""
        is_nan, tokens = self._is_nan.tolist(), self.tokens.tolist()
        logprobs = [logprob for finish in self._logprobs for logprob in finish()]
        at = sampled = logged = 0
        for row, count, draws in self._parts:
            own = 0 if row.open.sampling.logprobs is None else count
            yield Sampled(
                row,
                tokens[sampled : sampled + draws],
                logprobs[logged : logged + own],
                True in is_nan[at : at + count],
            )
            at, sampled, logged = at + count, sampled + draws, logged + own


def verify(row: Row, samples: list[int], logprobs: list[Logprob], continues: bool) -> Outcome:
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
    return Outcome(
        tokens=tuple(samples),
        logprobs=tuple(logprobs),
        revealed=tuple(places),
        known_logprobs=row.scored or NO_LOGPROBS,
        rejected=accepted < len(proposed),
        rejected_at=accepted,
        draft_catchup_token=proposed[-1] if 0 < accepted == len(proposed) else None,
        target_length=sequence.length,
        draft_length=0,
        cached=row.cached or 0,
        continues=continues,
    )


def _draws(row: Row) -> list[Draw]:
    step = row.step
    assert step
    if not (step.proposed or step.masked_span):
        return [Draw(row.sequence, (), step.masks[0] if step.masks else None)]
    places = step.masked_span.masked if step.masked_span else range(1 + len(step.proposed))
    return [
        Draw(row.sequence, row.uncommitted[:at], mask)
        for at, mask in zip_longest(places, step.masks[: len(places)])
    ]


def _join(parts: list[Logits]) -> mx.array:
    runs: list[list[Any]] = []
    for part in parts:
        if runs and part.batch is runs[-1][0] and part.first == runs[-1][2]:
            runs[-1][2] += part.size
        else:
            runs.append([part.batch, part.first, part.first + part.size])
    if len(runs) > 2 and all(batch is runs[0][0] for batch, _, _ in runs):
        index = np.concatenate([np.arange(start, end) for _, start, end in runs])
        gathered: mx.array = runs[0][0][mx.array(index)]
        return gathered
    return mx.concatenate([b if end - start == len(b) else b[start:end] for b, start, end in runs])
