"""The array library that sampling runs on.

On a GPU that is MLX, so that only tokens leave the device. MLX's CPU build has no vector `exp`,
`log` or `sort`, and NumPy can read its memory without a copy, so there it is NumPy. The two agree
on all but what is wrapped here.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

_CACHED_ELEMENTS = 2**14


class OnDevice:
    xp: Any = mx
    slice_elements = 2**25
    """How many logits to rank at once. That takes about 30 bytes for each."""

    def view(self, array: mx.array) -> Any:
        return array

    def ints(self, values: Any) -> Any:
        return self.xp.array(np.array(values, np.int32))

    def to_device(self, array: Any) -> mx.array:
        return array if isinstance(array, mx.array) else mx.array(array)

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Join elementwise operations into one kernel."""
        return mx.compile(function, shapeless=True)

    def put(self, target: Any, index: Any, values: Any) -> Any:
        """Returns a copy of a flat array, with some of its elements replaced."""
        return mx.put_along_axis(target, index, values, axis=0)

    def start(self, *arrays: Any) -> None:
        mx.async_eval(*arrays)


class OnHost(OnDevice):
    xp: Any = np
    slice_elements = 2**19

    def view(self, array: mx.array) -> Any:
        wide = array.astype(mx.float32)
        mx.eval(wide)  # releases the GIL while it waits, which the conversion would not
        return np.asarray(wide)

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Takes a few rows at a time, so that each operation's result stays in the CPU's cache."""

        def in_blocks(logits: Any, *others: Any) -> Any:
            rows = max(_CACHED_ELEMENTS // logits.shape[1], 1)
            if len(logits) <= rows:
                return function(logits, *others)
            out = np.empty_like(logits)
            for at in range(0, len(logits), rows):
                own = [x[at : at + rows] if x.ndim == 2 else x for x in (logits, *others)]
                out[at : at + rows] = function(*own)
            return out

        return in_blocks

    def put(self, target: Any, index: Any, values: Any) -> Any:
        target = target.copy()
        target[index] = values
        return target

    def start(self, *arrays: Any) -> None:
        pass
