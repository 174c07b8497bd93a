"""The tensors behind a shelf."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx

from stepfuse.runtime.kv.shelf import Medium


class Geometry(NamedTuple):
    """Layers that agree on all of this form a group, and share one store."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: mx.Dtype
    window: int | None


def medium(geometry: Geometry, layers: int) -> Medium:
    elements = layers * geometry.kv_heads * (geometry.key_dim + geometry.value_dim)
    return Medium(elements * geometry.dtype.size, lambda: TensorPool(geometry, layers))


class TensorPool:
    """`arrays` has each layer's keys and then its values, all `[cells, kv_heads, width, dim]`."""

    def __init__(self, geometry: Geometry, layers: int) -> None:
        self.arrays: list[mx.array] = []
        self._geometry = geometry
        self._dims = [geometry.key_dim, geometry.value_dim] * layers

    @cached_property
    def addresses(self) -> list[mx.array]:
        """One element at the start of each array, for kernels that do their own addressing.

        Their shape stays the same as the pool grows, so a compiled step does too.
        """
        views = [array[0, 0, 0, :1] for array in self.arrays]
        mx.eval(views)
        return views

    def resize(self, keep: Sequence[int], cells: int, width: int) -> None:
        self.__dict__.pop("addresses", None)
        old, self.arrays = self.arrays[::-1], []
        geometry, index = self._geometry, mx.array(list(keep), mx.int32)
        for dim in self._dims if cells else ():
            array = mx.zeros((cells, geometry.kv_heads, width, dim), geometry.dtype)
            if keep:
                kept = old.pop()[:, :, :width]
                kept = kept[: len(keep)] if keep[-1] == len(keep) - 1 else kept[index]
                array[: len(keep), :, : kept.shape[2]] = kept
                del kept
                mx.eval(array)  # one at a time, so that two whole pools never exist at once
            self.arrays.append(array)
        mx.async_eval(self.arrays)

    def read(self, cell: int, length: int) -> list[mx.array]:
        # A gather copies. A slice would keep the whole pool alive, and see later writes.
        index = mx.array([cell])
        copies = [array[:, :, :length][index] for array in self.arrays]
        mx.async_eval(copies)
        return copies

    def write(self, cell: int, copy: list[mx.array], length: int) -> None:
        # MLX updates an array in place only if no view or unfinished operation shares its memory.
        self.__dict__.pop("addresses", None)
        mx.synchronize()
        for array, part in zip(self.arrays, copy, strict=True):
            array[cell : cell + 1, :, :length] = part[:, :, :length]
        mx.async_eval(self.arrays)
