"""The seam between a forward and the KV: a reader writes a forward's tokens and attends over them.

Planning is host work, and gives a hashable plan plus one array of integers. Attention is graph
building, and depends on the plan alone, so that equal plans share a compiled step.
"""

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np
from numpy.typing import ArrayLike

from stepfuse.runtime.cache.store import BlockTable
from stepfuse.runtime.cache.tensors import PoolTensors


class Run(NamedTuple):
    """A row's tokens in one forward."""

    table: BlockTable
    first: int
    """The index of its first token in the forward."""
    start: int
    """The position of that token."""
    size: int
    reach: tuple[int, ...] = ()
    """The last position that each token sees, unless that is always its own."""

    @property
    def end(self) -> int:
        """Of the keys that it reads."""
        return self.reach[-1] + 1 if self.reach else self.start + self.size

    def last_seen(self, token: int) -> int:
        return self.reach[token] if self.reach else self.start + token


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

    def __init__(self, padded_size: int | None = None) -> None:
        self.padded_size = padded_size
        """If set, the runs' tokens are padded to this many, and plans depend on it alone."""
        self.pools: list[PoolTensors] = []
        self._parts: list[np.ndarray] = []
        self._size = 0

    def ints(self, values: ArrayLike) -> Ints:
        part = np.asarray(values, np.int32)
        self._parts.append(part.ravel())
        self._size += part.size
        return Ints(self._size - part.size, part.shape)

    def selection(self, indices: Sequence[int]) -> Selection:
        """A range where that will do, since a slice costs no operation."""
        run = range(indices[0], indices[0] + len(indices))
        return run if list(run) == list(indices) else self.ints(indices)

    def by_pool(self, runs: list[Run]) -> dict[int, list[Run]]:
        """The runs in each pool that they use, by its index in `pools`."""
        members: dict[Any, list[Run]] = {}
        for run in runs:
            members.setdefault(run.table.pool.storage, []).append(run)
        self.pools += members
        return dict(enumerate(members.values(), len(self.pools) - len(members)))

    def array(self) -> mx.array:
        return mx.array(np.concatenate(self._parts))


class Rotary(Protocol):
    """What a fused layer does to its query and key heads before they meet the KV."""

    tables: mx.array
    """`[tokens, dim]` in float32: the cosines, then the sines."""
    eps: float

    def __call__(self, heads: mx.array, norm: mx.array | None) -> mx.array: ...


class Attention(Protocol):
    """One group's attention in one forward. `layer` counts within the group."""

    def __call__(
        self, layer: int, q: mx.array, k: mx.array, v: mx.array, scale: float, sinks: Any = None
    ) -> mx.array:
        """Each tensor, and the result, is `[tokens, heads, dim]`."""

    def fused(
        self, layer: int, qkv: mx.array, rotary: Rotary, norm: mx.array | None, scale: float
    ) -> mx.array:
        """`qkv` has the query, key and value heads side by side, not yet normed or rotated."""


class AttentionBackend(Protocol):
    in_place: bool
    """Kernels write into the pools, and a forward may be padded."""

    def plan(self, runs: list[Run], inputs: Inputs) -> Hashable:
        """For one group of layers."""

    def attention(
        self, plan: Any, ints: mx.array, positions: mx.array, pools: list[list[mx.array]]
    ) -> Attention: ...
