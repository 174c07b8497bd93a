"""The interface of a backend that captures a function's kernels once, and replays them as a graph.

Such a function takes one array of integers and nothing else. Whatever changes between calls, such
as where a row's KV or logits lie, is among those.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from stepfuse.runtime.sampling.arrays import NextTokens, Verification
from stepfuse.runtime.sampling.sampler import SamplingBatch, Started

# Up to each size, padded sizes are multiples of its step. Each is captured once.
_STEPS = ((8, 1), (64, 8), (128, 16), (512, 32), (2**31, 128))


def padded_size(size: int) -> int:
    step = next(step for most, step in _STEPS if size <= most)
    return -(-size // step) * step


def padded_sizes(most: int) -> list[int]:
    """The largest comes first, so that the others fit in its memory."""
    return sorted({padded_size(size) for size in range(1, most + 1)}, reverse=True)


@dataclass(frozen=True, eq=False, slots=True)
class DeviceArray:
    """A result of a replay. It is in memory of its own, which MLX knows nothing of."""

    owner: object
    address: int
    shape: tuple[int, ...]
    dtype: mx.Dtype

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return prod(self.shape[1:]) * self.dtype.size

    @property
    def nbytes(self) -> int:
        return len(self) * self.row_bytes


class Choices(NamedTuple):
    """Integers of a call that the device sets, once it knows how many proposals were accepted."""

    follows: Verification
    places: np.ndarray
    rows: np.ndarray
    """The row of `follows` that decides each."""
    values: np.ndarray
    """`[places, shifts]`. A call's later turns each shift by one more."""
    tokens: np.ndarray | None = None
    """For each row, the place of a token that is the sample which ends its run."""

    def joined(self, other: "Choices | None", offset: int) -> "Choices":
        """Adds the choices of the same rows in some integers that begin at `offset`."""
        if not other:
            return self
        pairs = zip(self[1:4], (other.places + offset, other.rows, other.values), strict=True)
        places, rows, values = map(np.concatenate, pairs)
        return Choices(self.follows, places, rows, values, self.tokens)


class Call(NamedTuple):
    key: Hashable
    """Calls with equal keys launch the same kernels, and share a graph."""
    function: Callable[[mx.array], list[mx.array]]
    """It is run only to be captured."""
    ints: list[np.ndarray]
    """It gets them joined."""
    rows: int
    """How much of each output isn't padding."""
    choices: Choices | None = None
    turns: int = 1
    """One that has `choices` and gives samples may be run again, with those for its tokens."""


class GraphSampler(Protocol):
    """A sampler whose work can be part of another function's graph."""

    def requests(self, batch: SamplingBatch | None, size: int) -> tuple[np.ndarray, Choices | None]:
        """Returns the integers for `size` rows of logits. Those past the batch's are padding."""

    def sample(self, logits: mx.array, ints: mx.array, place: int) -> mx.array:
        """For a captured function. The integer at `place` says where the requests begin."""

    def started(self, samples: DeviceArray) -> Started: ...


class Graphs(Protocol):
    """The graphs of one model and its drafter. They run in the order that they are started."""

    captures: int
    most_ints: int

    def capture(self, calls: Sequence[Call]) -> None:
        """Captures those that have no graph yet. Raises if one uses an operation that can't be."""

    def replay(self, calls: Sequence[Call], touches_kv: bool = False) -> list[DeviceArray]:
        """Starts the calls, and returns each output of theirs joined along its rows."""

    def forget(self, keys: Sequence[Hashable] | None = None) -> None:
        """Frees these graphs, or all."""

    def token_codes(self, tokens: NextTokens, size: int) -> np.ndarray:
        """Returns the integers for `tokens_of`, with the tokens padded to `size`."""

    def tokens_of(self, codes: mx.array) -> mx.array:
        """This and the next three are for use in a captured function."""

    def rows_at(self, addresses: mx.array, width: int, dtype: mx.Dtype) -> mx.array:
        """`addresses` has the two halves of each."""

    def write_rows(self, addresses: mx.array, rows: mx.array) -> None:
        """It skips those whose address is 0."""

    def look_up(self, table: mx.array, ids: mx.array) -> mx.array: ...

    def to_mlx(self, array: DeviceArray) -> mx.array: ...

    def give_back_memory(self) -> None: ...

    def close(self) -> None: ...
