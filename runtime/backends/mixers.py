"""The interface of a mixer backend, which runs convolutions and recurrences over packed tokens.

As with attention, planning gives hashable metadata and integers, and the graph is built from those.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol, cast

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.attention import Inputs, Ints, PoolRows
from stepfuse.runtime.cache.segments import SegmentedTensors
from stepfuse.runtime.cache.tensors import PoolTensors


class Mixer(Protocol):
    """One group's mixers in one forward. `layer` counts within the group."""

    def convolve(
        self, layer: int, x: mx.array, weight: mx.array, bias: mx.array | None, silu: bool
    ) -> mx.array:
        """`weight` is `[channels, taps]`, oldest first. Columns of `x` past those are ignored."""

    def recur(self, layer: int, inputs: list[mx.array]) -> mx.array:
        """Takes q and then what `RecurrentSpec.logged` lists, each `[tokens, ...]`."""


class MixerBackend(Protocol):
    tensors: type[PoolTensors]
    """The kind of pool that it reads."""

    def plan(self, rows: PoolRows, progress: np.ndarray, inputs: Inputs) -> Hashable:
        """`progress` has each row's `Progress`."""

    def mixer(self, plan: Any, ints: mx.array, pools: list[list[mx.array]]) -> Mixer: ...


class RowTable(NamedTuple):
    """The metadata of kernels that reach rows' slots by address, and change them in place."""

    spec: Any
    pool: int
    rows: Ints
    """Each has the two halves of its slot's address, the index and position of its first token, its
    size, and its `Progress`. Padding has a size of 0."""


def row_table(rows: PoolRows, progress: np.ndarray, inputs: Inputs) -> RowTable:
    addresses = cast(SegmentedTensors, rows.tensors).addresses.view(np.int32).reshape(-1, 2)
    table = np.zeros((inputs.padded_size or len(progress), 8), np.int32)
    own = table[: len(progress)]
    own[:, :2], own[:, 5:] = addresses[rows.tables[:, 0]], progress
    own[:, 2], own[:, 3], own[:, 4] = rows.firsts, rows.starts, rows.sizes
    return RowTable(rows.tensors.spec, inputs.pool(rows), inputs.ints(table))
