"""The array library that sampling runs on.

On a GPU that is MLX, so that only tokens leave the device. MLX's CPU build has no vector `exp`,
`log` or `sort`, and NumPy can read its memory without a copy, so there it is NumPy. The two agree
on all but what is wrapped here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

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

    def tokens(self, codes: list[int], sampled: Any) -> mx.array:
        """Returns the tokens that `NextTokens` stands for."""
        if min(codes) >= 0:
            return mx.array(codes, mx.int32)
        tokens, known = sampled, [code for code in codes if code >= 0]
        places = iter(range(len(sampled), len(sampled) + len(known)))
        indices = [~code if code < 0 else next(places) for code in codes]
        if known:
            tokens = self.xp.concatenate([tokens, self.ints(known)])
        if indices != list(range(len(tokens))):
            tokens = tokens[self.ints(indices)]
        return tokens if isinstance(tokens, mx.array) else mx.array(tokens)

    def joined(self, samples: list[Any]) -> Any:
        """Puts the tokens of several calls of a sampler one after the other."""
        return self.xp.concatenate(samples) if samples[1:] else samples[0]

    def copy_row(self, batch: Any, at: int) -> Any:
        """Starts on one row of a forward's logits, so that the rest can be freed."""
        mx.async_eval(row := batch[mx.array([at])])
        return row

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Join elementwise operations into one kernel."""
        return mx.compile(function, shapeless=True)

    def put(self, target: Any, index: Any, values: Any) -> Any:
        """Returns a copy of a flat array, with some of its elements replaced."""
        return mx.put_along_axis(target, index, values, axis=0)

    def start(self, *arrays: Any) -> None:
        mx.async_eval(*arrays)

    def wait(self, *arrays: Any) -> None:
        """Waits for a forward."""
        mx.eval(*arrays)


class NextTokens(NamedTuple):
    """A forward's tokens, of which some may be samples that the host hasn't read yet."""

    codes: list[int]
    """Each is a token, or `~i` for the ith of `sampled`."""
    sampled: Any = None
    arrays: OnDevice = OnDevice()

    def array(self) -> mx.array:
        return self.arrays.tokens(self.codes, self.sampled)


class Verification(NamedTuple):
    """Some rows' proposals, and their samples, which the host hasn't read yet.

    Work that follows it is described as if no proposal were accepted. The device then moves each
    row on by the number that were.
    """

    sampled: Any
    firsts: np.ndarray
    """Where each row's first sample lies in `sampled`."""
    proposed: np.ndarray
    """`[rows, most]`, padded with -1."""

    def shifts(self, turns: int = 1) -> np.ndarray:
        """Each number that a row may be moved on by, if each later turn moves it by one more."""
        return np.arange(self.proposed.shape[1] + turns)

    def of(self, rows: Any) -> "Verification":
        return Verification(self.sampled, self.firsts[rows], self.proposed[rows])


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
