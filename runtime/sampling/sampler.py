"""Keyed sampling: a token is the argmax of the processed logits plus Gumbel noise.

The noise is a hash of (seed, choice, position, token id). So a row's tokens don't depend on its
neighbours, on how its positions were grouped into steps, or on any global state.
"""

from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from stepfuse.runtime.sampling.arrays import OnDevice, Verification
from stepfuse.runtime.sampling.penalties import Adjustments
from stepfuse.runtime.sampling.types import Logprob, Sampling


class SamplingBatch(NamedTuple):
    """The settings for each position that one call samples."""

    dials: np.ndarray
    """`[positions, 4]`, each as `dials_of` gives it."""
    keys: np.ndarray
    """`[positions, 2]`, as `noise_keys` gives them."""
    masks: Sequence[bytes | None]
    adjustments: dict[int, Adjustments]
    """For the positions that have any, by their index."""
    follows: Verification | None = None
    """It has a row for each position. `keys` is then `[positions, shifts, 2]`."""


class SamplingJob(NamedTuple):
    """Some rows of logits, and what is wanted of each. Indices count those rows."""

    runs: list[tuple[Any, int, int]]
    """Each is a forward's logits, and the start and the end of some rows in them."""
    sampled: list[int]
    batch: SamplingBatch | None
    """For the `sampled` ones, if there are any."""
    scored: dict[int, int]
    """Each of the others has a known token."""
    tops: dict[int, int]
    """For those whose token's logprob is wanted, in order, the number of alternatives."""


class Drawn(NamedTuple):
    tokens: list[int]
    is_nan: list[bool]
    """Both have an entry for each row of logits."""
    logprobs: list[Logprob]


class Started(NamedTuple):
    tokens: Any
    """On the device, for `NextTokens`."""
    collect: Callable[[], Drawn]
    """Waits for the device."""


def dials_of(sampling: Sampling) -> tuple[float, float, float, float]:
    """Returns the temperature, top_k, top_p, and how far below the top logit min_p cuts."""
    # Below this the noise is lost in rounding anyway, and a quotient could overflow.
    temperature = sampling.temperature and max(sampling.temperature, 1e-6)
    gap = sampling.temperature * np.log(sampling.min_p) if sampling.min_p else -np.inf
    return temperature, min(sampling.top_k, 2**30), sampling.top_p, gap


def noise_name(seed: int, choice: int) -> bytes:
    return f"{seed} {choice} ".encode()


def noise_keys(names: Iterable[bytes], positions: Iterable[int]) -> np.ndarray:
    """Returns two uint32 for each position. Stored checkpoints rely on this very hash."""
    texts = (b"%b%d" % pair for pair in zip(names, positions, strict=True))
    digests = b"".join([blake2b(text, digest_size=8).digest() for text in texts])
    return np.frombuffer(digests, "<u4").reshape(-1, 2)


def mask_bytes(masks: Sequence[bytes | None], vocabulary: int) -> np.ndarray:
    size = -(-vocabulary // 8)
    everything = b"\xff" * size
    joined = b"".join([memoryview(mask or everything)[:size] for mask in masks])
    return np.frombuffer(joined, np.uint8).reshape(len(masks), size)


def joined_logits(runs: list[tuple[Any, int, int]]) -> mx.array:
    if len(runs) > 2 and all(batch is runs[0][0] for batch, _, _ in runs):
        index = np.concatenate([np.arange(start, end) for _, start, end in runs])
        gathered: mx.array = runs[0][0][mx.array(index)]
        return gathered
    return mx.concatenate([b if end - start == len(b) else b[start:end] for b, start, end in runs])


class Sampler:
    def __init__(self, arrays: OnDevice, vector_greedy: bool) -> None:
        self.arrays, self._xp, self._vector_greedy = arrays, arrays.xp, vector_greedy
        self._perturb = arrays.fuse(self._perturbed)
        self._allow = arrays.fuse(self._allowed)

    def prepare(self) -> None:
        """Builds now whatever it would otherwise build when it first meets a number of rows."""

    def start(self, job: SamplingJob) -> Started:
        xp, arrays = self._xp, self.arrays
        logits = arrays.view(joined_logits(job.runs))

        def pick(array: Any, indices: list[int]) -> Any:
            return array if len(indices) == len(array) else array[arrays.ints(indices)]

        samples: Any = self._choose(pick(logits, job.sampled), job.batch) if job.batch else None
        tokens = samples
        if job.scored:
            tokens = arrays.ints([job.scored.get(at, 0) for at in range(len(logits))])
            if job.sampled:
                tokens[arrays.ints(job.sampled)] = samples
        # A NaN anywhere in a row's last hidden state reaches every one of its logits.
        arrays.start(tokens, is_nan := xp.isnan(logits[:, 0]))
        logged, size = list(job.tops), max(arrays.slice_elements // logits.shape[1], 1)
        slices = [
            self._logprobs(pick(logits, some), pick(tokens, some), [job.tops[at] for at in some])
            for some in (logged[at : at + size] for at in range(0, len(logged), size))
        ]

        def collect() -> Drawn:
            return Drawn(tokens.tolist(), is_nan.tolist(), [e for own in slices for e in own()])

        return Started(tokens, collect)

    def _choose(self, logits: Any, batch: SamplingBatch) -> Any:
        """Returns a token for each row of `logits`, as int32."""
        xp = self._xp
        if batch.adjustments:
            logits = self._adjusted(logits.astype(xp.float32), batch.adjustments)
        if any(batch.masks):
            logits = self._masked(logits, batch.masks)
        if not self._vector_greedy or batch.dials[:, 0].any():
            logits = self._noisy(logits, batch)
        return xp.argmax(logits, axis=1).astype(xp.int32)

    def _logprobs(self, logits: Any, tokens: Any, tops: list[int]) -> Callable[[], list[Logprob]]:
        """Start on the model's own logprobs of `tokens`. The function returned waits for them."""
        xp, most = self._xp, min(max(tops), logits.shape[1] - 1)
        logits = logits.astype(xp.float32)
        shifted = logits - xp.max(logits, axis=1, keepdims=True)
        ids = tokens[:, None]
        if most:
            best = xp.argpartition(-shifted, most, axis=1)[:, :most]
            ids = xp.concatenate([ids, best.astype(xp.int32)], axis=1)
        total = xp.log(xp.sum(xp.exp(shifted), axis=1, keepdims=True))
        values = xp.maximum(xp.take_along_axis(shifted, ids, axis=1) - total, -9999.0)
        self.arrays.start(ids, values)

        def finish() -> list[Logprob]:
            found = []
            for top, row_ids, row_values in zip(tops, ids.tolist(), values.tolist(), strict=True):
                own, *others = zip(row_ids, row_values, strict=True)
                others.sort(key=lambda pair: (-pair[1], pair[0]))
                found.append(Logprob(*own, tuple(others[:top])))
            return found

        return finish

    def _adjusted(self, logits: Any, adjustments: dict[int, Adjustments]) -> Any:
        xp, vocabulary = self._xp, logits.shape[1]
        places = [own.ids + row * vocabulary for row, own in adjustments.items()]
        if not len(index := np.concatenate(places)):
            return logits
        factor, shift = xp.array(np.concatenate([own.changes for own in adjustments.values()]).T)
        flat, index = logits.reshape(-1), xp.array(index)
        old = flat[index]
        new = xp.where(old > 0, old / factor, old * factor) + shift
        return self.arrays.put(flat, index, new).reshape(logits.shape)

    def _masked(self, logits: Any, masks: Sequence[bytes | None]) -> Any:
        xp, (rows, vocabulary) = self._xp, logits.shape
        octets = xp.array(mask_bytes(masks, vocabulary)[:, :, None])
        bits = (octets & xp.array(1 << np.arange(8, dtype=np.uint8))).reshape(rows, -1)
        return self._allow(logits, bits[:, :vocabulary])

    def _allowed(self, logits: Any, bits: Any) -> Any:
        return self._xp.where(bits != 0, logits, -np.inf)

    def _noisy(self, logits: Any, batch: SamplingBatch) -> Any:
        xp, (temperature, top_k, top_p, gaps) = self._xp, batch.dials.T
        heat, floor = self._column(temperature), self._column(np.full(len(gaps), -np.inf))
        if ((temperature > 0) & ((top_k > 0) | (top_p < 1))).any():
            floor = self._nucleus_floor(logits, top_k, top_p, heat)
        if np.isfinite(gaps).any():
            floor = xp.maximum(floor, xp.max(logits, axis=1, keepdims=True) + self._column(gaps))
        keys = xp.array(batch.keys)
        ids = xp.arange(logits.shape[1], dtype=xp.uint32)
        return self._perturb(logits, floor, heat, ids, keys[:, :1], keys[:, 1:])

    def _nucleus_floor(self, logits: Any, top_k: np.ndarray, top_p: np.ndarray, heat: Any) -> Any:
        """Returns the lowest logit that top_k and then top_p keep. Ties with it are kept too."""
        xp, vocabulary = self._xp, logits.shape[1]
        ranked = -xp.sort(-logits, axis=1).astype(xp.float32)
        last = np.where(top_k > 0, np.minimum(top_k, vocabulary), vocabulary) - 1
        last_kept = self.arrays.ints(last)[:, None]
        mass = xp.cumsum(xp.exp((ranked - ranked[:, :1]) / xp.maximum(heat, 1e-6)), axis=1)
        share = self._column(np.where(top_p < 1, top_p, 2))
        enough = share * xp.take_along_axis(mass, last_kept, axis=1)
        needed = xp.sum(mass < enough, axis=1, keepdims=True)
        return xp.take_along_axis(ranked, xp.minimum(needed, last_kept), axis=1)

    def _perturbed(
        self, logits: Any, floor: Any, heat: Any, ids: Any, first: Any, second: Any
    ) -> Any:
        xp = self._xp
        bits = ids
        for key in (first, second):
            bits = bits + key
            bits = (bits ^ (bits >> 16)) * 0x7FEB352D
            bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
        uniform = ((bits >> 9).astype(xp.float32) + 0.5) * 2.0**-23
        return xp.where(logits >= floor, logits - heat * xp.log(-xp.log(uniform)), -np.inf)

    def _column(self, values: np.ndarray) -> Any:
        return self._xp.array(values.astype(np.float32)[:, None])
