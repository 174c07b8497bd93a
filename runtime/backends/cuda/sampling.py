"""The samplers whose masks, penalties, truncation, noise and logprobs are one kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.cuda.graphs import RECORD, CudaGraphs
from stepfuse.runtime.backends.cuda.kernels import addresses_of, launch
from stepfuse.runtime.backends.replay import Call, Choices, DeviceArray
from stepfuse.runtime.cache.block_pool import round_up
from stepfuse.runtime.sampling.arrays import OnDevice
from stepfuse.runtime.sampling.sampler import (
    Drawn,
    Sampler,
    SamplingBatch,
    SamplingJob,
    Started,
    joined_logits,
)
from stepfuse.runtime.sampling.types import Logprob

# The integers of sample.cu's Request, and where some of its fields lie.
_REQUEST, _KEYS, _MASK, _ADJUSTMENTS, _TOKEN, _TOPS = 13, 6, 8, 9, 11, 12
_SAMPLE, _PADDING = -1, -2
_MOST_ROWS = 256


class KernelSampler(Sampler):
    def start(self, job: SamplingJob) -> Started:
        logits = joined_logits(job.runs)
        count, size = logits.shape
        requests, extras = _requests(job, np.arange(count) * size * logits.dtype.size, size)
        ints = mx.array(np.concatenate(_ints(requests, extras, count)))
        records = _sample(logits, logits.dtype, size, size, count, ints)
        # A copy, since reading the records moves them while the next forward may need its tokens.
        mx.async_eval(records, tokens := records[:, 0] * 1)
        return Started(tokens, lambda: _drawn(np.array(records), job))


class OnGraphs(OnDevice):
    """A replayed step's samples and logits lie outside MLX. Other steps' logits are its arrays."""

    def __init__(self, graphs: CudaGraphs) -> None:
        self._graphs = graphs

    def tokens(self, codes: list[int], sampled: Any) -> mx.array:
        return super().tokens(codes, sampled and self._graphs.to_mlx(sampled)[:, 0])

    def joined(self, samples: list[Any]) -> Any:
        if not samples[1:]:
            return samples[0]
        stream = self._graphs.stream
        joined = stream.empty((sum(map(len, samples)), RECORD), mx.int32)
        address = joined.address
        for records in samples:
            stream.copy(address, records.address, records.nbytes)
            address += records.nbytes
        return joined

    def copy_row(self, batch: Any, at: int) -> Any:
        if not isinstance(batch, DeviceArray):
            return super().copy_row(batch, at)
        row = self._graphs.stream.empty((1, *batch.shape[1:]), batch.dtype)
        self._graphs.stream.copy(row.address, batch.address + at * row.nbytes, row.nbytes)
        return row

    def wait(self, *arrays: Any) -> None:
        super().wait(*arrays)
        self._graphs.stream.wait()


class ReplayedSampler(Sampler):
    """Reads each row of logits where it lies. It ignores any logits beyond the vocabulary."""

    def __init__(self, graphs: CudaGraphs, dtype: mx.Dtype, sizes: tuple[int, int]) -> None:
        """`sizes` are that of a row of logits, and the vocabulary's."""
        super().__init__(OnGraphs(graphs), vector_greedy=True)
        self._graphs, self._dtype, self._width, self._size = graphs, dtype, sizes[0], min(sizes)

    def prepare(self) -> None:
        counts = {round_up(count) for count in range(1, _MOST_ROWS + 1)}
        self._graphs.capture([self._call(np.zeros((count, _REQUEST)), {}) for count in counts])

    def start(self, job: SamplingJob) -> Started:
        places: list[int] = []
        held, step = [], self._width * self._dtype.size
        for batch, first, end in job.runs:
            if isinstance(batch, DeviceArray):
                address = batch.address
            else:
                held.append(self._as_replayed(batch[first:end]))
                address, first, end = addresses_of(held[-1:])[0], 0, end - first
            places += range(address + first * step, address + end * step, step)
        requests, extras = _requests(job, np.array(places), self._size)
        calls, first = [], 0
        while first < len(requests):
            end = self._end_of_call(first, len(requests), extras)
            own = {at - first: extras[at] for at in extras if first <= at < end}
            call = self._call(requests[first:end], own)
            calls.append(call._replace(choices=_key_choices(job, first, end)))
            first = end
        (records,) = self._graphs.replay(calls)
        finish = self._graphs.stream.download(records)
        if held:  # MLX may use their memory again as soon as they are dropped
            finish()
        return Started(records, partial(_downloaded, finish, job))

    def requests(self, batch: SamplingBatch | None, size: int) -> tuple[np.ndarray, Choices | None]:
        count = len(batch.dials) if batch else 0
        job, step = (
            SamplingJob([], list(range(count)), batch, {}, {}),
            self._width * self._dtype.size,
        )
        ints = _ints(*_requests(job, np.arange(count) * step, self._size), size)
        return np.concatenate(ints), _key_choices(job, 0, count)

    def sample(self, logits: mx.array, ints: mx.array, place: int) -> mx.array:
        return _sample(logits, self._dtype, self._width, self._size, len(logits), ints, place)

    def started(self, samples: DeviceArray) -> Started:
        finish = self._graphs.stream.download(samples)
        return Started(samples, partial(_downloaded, finish, SamplingJob([], [], None, {}, {})))

    def _as_replayed(self, logits: mx.array) -> mx.array:
        missing = [(0, 0), (0, max(self._width - logits.shape[1], 0))]
        return mx.contiguous(mx.pad(logits[:, : self._width], missing).astype(self._dtype))

    def _end_of_call(self, first: int, count: int, extras: "_Extras") -> int:
        room, end = self._graphs.most_ints // 2, min(first + _MOST_ROWS, count)
        for at, own in extras.items():
            if first <= at < end and (room := room - sum(map(len, own))) < 0:
                return max(at, first + 1)
        return end

    def _call(self, requests: np.ndarray, extras: "_Extras") -> Call:
        count = round_up(len(requests))
        sample = partial(_sample, None, self._dtype, self._width, self._size, count)
        ints = _ints(requests, extras, count)
        return Call((self, count), lambda ints: [sample(ints)], ints, len(requests))


def _key_choices(job: SamplingJob, first: int, end: int) -> Choices | None:
    """For the requests from `first` to `end`, if their positions aren't known yet."""
    if not (job.batch and job.batch.follows and job.batch.dials[:, 0].any()):
        return None
    rows, keys = np.arange(end - first).repeat(2), job.batch.keys[first:end].view(np.int32)
    places = rows * _REQUEST + _KEYS + np.arange(len(rows)) % 2
    values = keys.swapaxes(1, 2).reshape(len(rows), -1)
    return Choices(job.batch.follows.of(slice(first, end)), places, rows, values)


_Extras = dict[int, tuple[np.ndarray, np.ndarray]]
"""By request, in order: its mask and its adjustments as integers. Either may be empty."""


def _requests(job: SamplingJob, places: np.ndarray, size: int) -> tuple[np.ndarray, _Extras]:
    requests = np.zeros((len(places), _REQUEST), np.int32)
    extras: _Extras = {}
    requests[:, :2], requests[:, _TOKEN:] = places.view(np.int32).reshape(-1, 2), _SAMPLE
    if job.scored:
        requests[list(job.scored), _TOKEN] = list(job.scored.values())
    if job.tops:
        requests[list(job.tops), _TOPS] = np.minimum(list(job.tops.values()), size - 1)
    if not (batch := job.batch):
        return requests, extras
    dials, own = batch.dials.astype(np.float32), job.sampled if job.scored else slice(None)
    dials[dials[:, 1] >= size, 1] = 0
    requests[own, 2:_KEYS] = dials.view(np.int32)
    if not batch.follows:
        requests[own, _KEYS:_MASK] = batch.keys.view(np.int32)
    mask_bytes, nothing = -(-size // 32) * 4, np.zeros(0, np.int32)
    for nth, mask in enumerate(batch.masks if batch.adjustments or any(batch.masks) else ()):
        bits = (
            np.frombuffer(mask.ljust(mask_bytes, b"\0"), np.int32, mask_bytes // 4)
            if mask
            else nothing
        )
        changed = nothing
        if found := batch.adjustments.get(nth):
            changed = np.concatenate([found.ids, found.changes.view(np.int32).ravel()])
        extras[job.sampled[nth]] = bits, changed
    return requests, extras


def _ints(requests: np.ndarray, extras: _Extras, count: int) -> list[np.ndarray]:
    table = np.full((count, _REQUEST), _PADDING, np.int32)
    table[: len(requests)], parts = requests, [part for own in extras.values() for part in own]
    if extras:
        sizes, own = np.array(list(map(len, parts))), list(extras)
        starts = table.size + sizes.cumsum() - sizes
        table[own, _MASK] = starts[::2] * (sizes[::2] > 0)
        table[own, _ADJUSTMENTS], table[own, _ADJUSTMENTS + 1] = starts[1::2], sizes[1::2] // 3
    # NumPy would let go of the interpreter for each mask that it copies, and wait to get it back.
    return [table.ravel(), np.frombuffer(b"".join(part.data for part in parts), np.int32)]


def _sample(
    logits: mx.array | None,
    dtype: mx.Dtype,
    width: int,
    size: int,
    count: int,
    ints: mx.array,
    place: int = -1,
) -> mx.array:
    """Rows of logits are `width` apart. Without `logits`, the requests have their addresses."""
    return launch(
        "sample",
        [ints if logits is None else logits, ints],
        [((count, RECORD), mx.int32)],
        blocks=(count, 1),
        threads=1024,
        scalars=(place,),
        shared_bytes=-(-size // 32) * 4,
        T=dtype,
        V=size,
        RUN=1 if width % 8 or size % 8 else 16 // dtype.size,
        RECORD=RECORD,
        RELATIVE=logits is not None,
    )[0]


def _downloaded(finish: Callable[[], np.ndarray], job: SamplingJob) -> Drawn:
    return _drawn(finish().view(np.int32).reshape(-1, RECORD), job)


def _drawn(records: np.ndarray, job: SamplingJob) -> Drawn:
    logprobs = []
    if job.tops:
        own = records[list(job.tops), 2 : 4 + 2 * max(job.tops.values())]
        columns = job.tops.values(), own[:, ::2].tolist(), own[:, 1::2].view(np.float32).tolist()
        for top, ids, values in zip(*columns, strict=True):
            others = zip(ids[1 : top + 1], values[1 : top + 1], strict=True)
            logprobs.append(Logprob(ids[0], values[0], tuple(others)))
    return Drawn(records[:, 0].tolist(), records[:, 1].astype(bool).tolist(), logprobs)
