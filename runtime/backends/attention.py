"""The interface of an attention backend, which writes a forward's KV and attends over it.

Planning is host work, and gives hashable metadata plus one array of integers. Attention builds the
graph from the metadata alone, so forwards with equal metadata share a compiled step.
"""

from collections.abc import Hashable
from math import prod
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np
from numpy.typing import ArrayLike

from stepfuse.runtime.cache.tensors import PoolTensors


class PoolRows(NamedTuple):
    """The rows of a forward whose KV lies in one pool. Each array has an entry for each row."""

    tensors: PoolTensors
    width: int
    """Tokens in a block."""
    firsts: np.ndarray
    """The index of the row's first token in the forward."""
    starts: np.ndarray
    """The position of that token."""
    sizes: np.ndarray
    tables: np.ndarray
    """`[rows, blocks]`: the block tables. Entries past a row's count mean nothing."""
    counts: np.ndarray

    def places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each token's index in the forward, and the block and offset of its KV."""
        rows, within = spread(self.sizes)
        block, offset = np.divmod(self.starts[rows] + within, self.width)
        return self.firsts[rows] + within, self.tables[rows, block % self.counts[rows]], offset

    def used_blocks(self) -> np.ndarray:
        """Returns the rows' block tables one after the other, without their unused entries."""
        used: np.ndarray = self.tables[np.arange(self.tables.shape[1]) < self.counts[:, None]]
        return used


def spread(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these sizes laid end to end, returns each element's run and its index there."""
    if sizes.tolist() == [1] * len(sizes):  # as when all rows decode
        return np.arange(len(sizes)), np.zeros(len(sizes), int)
    rows = np.arange(len(sizes)).repeat(sizes)
    return rows, np.arange(len(rows)) - (sizes.cumsum() - sizes)[rows]


class Ints(NamedTuple):
    """A place in the forward's integers."""

    offset: int
    shape: tuple[int, ...]

    def of(self, ints: mx.array) -> mx.array:
        return ints[self.offset : self.offset + prod(self.shape)].reshape(self.shape)


Selection = range | Ints


def select(x: mx.array, selection: Selection, ints: mx.array) -> mx.array:
    if isinstance(selection, Ints):
        return x[selection.of(ints)]
    return x if len(selection) == len(x) else x[selection.start : selection.stop]


class Inputs:
    """Collects what a forward takes: its integers, which travel as one array, and its pools."""

    def __init__(self, padded_size: int | None = None, short_rows: bool = False) -> None:
        self.padded_size = padded_size
        """If set, the tokens are padded to this many, and the metadata depends on it alone."""
        self.short_rows = short_rows
        """Each row has only a few tokens. The metadata may depend on this too."""
        self.pools: list[PoolTensors] = []
        self._parts: list[np.ndarray] = []
        self._ragged: dict[int, np.ndarray] = {}
        self._position_runs: list[Ints] = []
        self._ragged_positions: dict[int, np.ndarray] = {}
        self._size = 0

    def ints(self, values: ArrayLike) -> Ints:
        part = np.asarray(values, np.int32)
        self._parts.append(part.ravel())
        self._size += part.size
        return Ints(self._size - part.size, part.shape)

    def padded(self, values: np.ndarray, filler: int = 0) -> Ints:
        """Adds one integer for each token."""
        spare = (self.padded_size or len(values)) - len(values)
        return self.ints(np.append(values, [filler] * spare) if spare else values)

    def positions(self, values: np.ndarray) -> Ints:
        """As `padded`, for integers that `position_places` is to find."""
        self._position_runs.append(self.padded(values))
        return self._position_runs[-1]

    def ragged(self, values: np.ndarray, positions: np.ndarray | None = None) -> int:
        """Adds integers whose number varies between forwards with equal metadata. They go after all
        others, and the integer at the place that is returned says where they begin.

        `positions` has for each token the index of a value that goes up with its position.
        """
        self._ragged[place := self.ints([0]).offset] = values
        if positions is not None:
            self._ragged_positions[place] = positions
        return place

    def selection(self, indices: np.ndarray) -> Selection:
        """Returns a range where that will do, since a slice costs no operation."""
        first, count = int(indices[0]), len(indices)
        is_run = count == 1 or (indices == np.arange(first, first + count)).all()
        return range(first, first + count) if is_run else self.ints(indices)

    def pool(self, rows: PoolRows) -> int:
        """Adds a pool to `pools`, and returns its index there."""
        self.pools.append(rows.tensors)
        return len(self.pools) - 1

    def joined(self) -> np.ndarray:
        ints, start = np.concatenate([*self._parts, *self._ragged.values()]), self._size
        for place, values in self._ragged.items():
            ints[place], start = start, start + len(values)
        return ints

    def position_places(self, joined: np.ndarray, tokens: int) -> list[np.ndarray]:
        """Returns the places in `joined` of all that goes up with each token's position."""
        places = [run.offset + np.arange(tokens) for run in self._position_runs]
        return places + [joined[at] + own[:tokens] for at, own in self._ragged_positions.items()]

    def array(self) -> mx.array:
        ints = self.joined()
        if self._ragged:  # a compiled step is for one length
            ints = np.pad(ints, (0, max(1 << len(ints).bit_length(), 2**14) - len(ints)))
        return mx.array(ints)


KV = tuple[mx.array, mx.array]


class HeadWeights(NamedTuple):
    norm: mx.array | None
    """The weights of the query heads' norm and then the key heads', `[heads, dim]`."""
    sinks: mx.array | None
    gated: bool
    """Each query head is followed by a gate, whose sigmoid multiplies that head's output."""


class Rotary(Protocol):
    """What a fused layer does to its query and key heads before they meet the KV."""

    tables: mx.array
    """In float32, each token's cosines and then its sines. Any further dimensions don't turn."""
    eps: float

    def __call__(self, heads: mx.array, norm: mx.array | None) -> mx.array: ...


class Attention(Protocol):
    """One group's attention in one forward. `layer` counts within the group."""

    def __call__(
        self, layer: int, q: mx.array, kv: KV | None, scale: float, sinks: mx.array | None = None
    ) -> mx.array:
        """Each tensor, and the result, is `[tokens, heads, dim]`.

        Without `kv`, it reads what an earlier call for that layer wrote.
        """

    def fused(
        self, layer: int, qkv: mx.array, rotary: Rotary, heads: HeadWeights, scale: float
    ) -> mx.array:
        """`qkv` has the query, key and value heads side by side, not yet normed or rotated."""

    def store(self, layer: int, qkv: mx.array, rotary: Rotary, heads: HeadWeights) -> mx.array:
        """Writes the KV as `fused` does, and doesn't attend. The result is only to be evaluated."""


class AttentionBackend(Protocol):
    in_place: bool
    """Kernels write into the pools."""
    pads: bool
    """A forward may be padded to one of a few sizes."""
    tensors: type[PoolTensors]
    """The kind of pool that it reads."""

    def plan(self, pools: list[PoolRows], reach: np.ndarray | None, inputs: Inputs) -> Hashable:
        """Returns the metadata for one group of layers.

        `reach` has the last position that each token sees, unless that is always its own.
        """

    def attention(
        self, plan: Any, ints: mx.array, positions: mx.array, pools: list[list[mx.array]]
    ) -> Attention: ...
