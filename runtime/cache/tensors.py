"""The MLX arrays that hold a `BlockPool`'s keys and values, or its recurrent states."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from stepfuse.runtime.cache.block_pool import Block, Storage, StorageSpec
from stepfuse.runtime.cache.codecs import Parts
from stepfuse.runtime.cache.spec import (
    LOG_SIZE,
    AttentionSpec,
    ConvSpec,
    PooledSpec,
    RecurrentSpec,
    pool_heads,
)

Recurrence = Callable[[list[mx.array], mx.array, bool], tuple[mx.array, mx.array]]
"""Takes q, k, v, decay and beta as `[rows, tokens, ...]`, the rows' states, and whether the delta
rule holds. Returns the outputs and the new states."""


class StatePlace(NamedTuple):
    """Which of a slot's states is meant."""

    length: int
    logged: int
    """The last of those tokens are still in the log, and have to be folded in."""
    log_start: int


class PoolTensors:
    """`arrays` has each layer's parts in turn, all `[blocks, kv_heads, width, dim]`."""

    fixed = False
    """Its blocks never move, and kernels change them in place."""

    def __init__(self, spec: PooledSpec, layers: int, paged: bool) -> None:
        self.arrays: list[mx.array] = []
        self.spec, self.layers, self.paged, self.heads = spec, layers, paged, pool_heads(spec)
        self._layout = spec.layout * layers

    @staticmethod
    def zeros(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        return mx.zeros(shape, dtype)

    def resize(self, keep: Sequence[int], blocks: int, width: int) -> None:
        old, self.arrays = self.arrays[::-1], []
        index = mx.array(list(keep), mx.int32)
        for dim, dtype in self._layout if blocks else ():
            array = self.zeros((blocks, self.heads, width, dim), dtype)
            if keep:
                kept = old.pop()[:, :, :width]
                kept = kept[: len(keep)] if keep[-1] == len(keep) - 1 else kept[index]
                if kept.shape == array.shape:
                    array = kept * 1  # assigning would give the slice, which keeps the old array
                else:
                    array[: len(keep), :, : kept.shape[2]] = kept
                del kept
                mx.eval(array)  # one at a time, so that two whole pools never exist at once
            self.arrays.append(array)
        mx.async_eval(self.arrays)

    def read(self, blocks: Sequence[Block], length: int) -> Parts:
        """Each is `[1, kv_heads, length, dim]`."""
        # A slice alone would keep the whole pool alive, and see later writes.
        if self.paged:
            index = mx.array([block.index for block in blocks])
            copies = [array[:, :, :length][index] for array in self.arrays]
        else:  # a product copies a slot six times as fast as a gather does on a CPU
            slot = blocks[0].index
            copies = [array[slot : slot + 1, :, :length] * 1 for array in self.arrays]
        if len(blocks) > 1:
            copies = [copy.swapaxes(0, 1).flatten(1, 2)[None, :, :length] for copy in copies]
        mx.async_eval(copies)
        return copies

    def stacked(self, blocks: Sequence[Block], length: int) -> Parts:
        """Returns each part as `[layers, kv_heads, length, dim]`, to be evaluated at once."""
        count, parts = len(self.spec.layout), self.read(blocks, length)
        return [mx.concatenate(parts[at::count]) for at in range(count)]

    def write(self, blocks: Sequence[Block], copy: Parts, length: int) -> None:
        # MLX updates an array in place only if no view or unfinished operation shares its memory.
        mx.synchronize()
        *whole, last = (block.index for block in blocks)
        for array, part in zip(self.arrays, copy, strict=True):
            _, heads, width, dim = array.shape
            start = len(whole) * width
            if whole:
                array[mx.array(whole)] = (
                    part[0, :, :start].reshape(heads, -1, width, dim).swapaxes(0, 1)
                )
            array[last : last + 1, :, : length - start] = part[:, :, start:length]
        mx.async_eval(self.arrays)

    def copy(self, source: Block, target: Block, length: int) -> None:
        self.write([target], self.read([source], length), length)

    def zero(self, indices: Sequence[int]) -> None:
        mx.synchronize()
        for array in self.arrays:
            array[mx.array(list(indices))] = 0
        mx.async_eval(self.arrays)

    def read_state(self, block: Block, place: StatePlace, recurrence: Recurrence) -> Parts:
        """This and the next are for a pool of states. Returns one array with each layer's."""
        spec, layers = self.spec, self.layers
        state, *logs = self.stacked([block], 1)
        if isinstance(spec, ConvSpec):
            state = state.reshape(layers, spec.ring, -1)[:, _last_inputs(spec, place.length)]
        elif place.logged > 0:
            assert isinstance(spec, RecurrentSpec)
            places = mx.array((place.log_start + np.arange(place.logged)) % LOG_SIZE)
            inputs = [
                log.reshape(layers, LOG_SIZE, *shape)[:, places]
                for log, (shape, _) in zip(logs, spec.logged, strict=True)
            ]
            state = state.reshape(layers, *spec.state_shape)
            _, state = recurrence([inputs[0], *inputs], state, spec.delta)
        # With one layer, the state may still be a view of the whole slot.
        mx.async_eval(state := state.reshape(layers, -1) * 1)
        return [state]

    def write_state(self, block: Block, copy: Parts, length: int) -> None:
        spec, layers, (state,) = self.spec, self.layers, copy
        if isinstance(spec, ConvSpec):
            ring = mx.zeros((layers, spec.ring, spec.channels), spec.dtype)
            ring[:, _last_inputs(spec, length)] = state.reshape(layers, -1, spec.channels)
            state = ring
        logs = [mx.zeros((1, 1, 1, size), dtype) for size, dtype in spec.layout[1:]]
        self.write(
            [block], [part for own in state for part in (own.reshape(1, 1, 1, -1), *logs)], 1
        )

    def read_tokens(self, blocks: np.ndarray, offsets: np.ndarray) -> mx.array:
        """This and the next are for a pool of hidden states. Returns `[tokens, dim]`."""
        # It must have ended before the next write is begun, or that would copy the pool.
        mx.eval(found := self.arrays[0][mx.array(blocks), 0, mx.array(offsets)])
        mx.synchronize()
        return found

    def write_tokens(self, blocks: np.ndarray, offsets: np.ndarray, states: mx.array) -> Parts:
        """Returns what must be evaluated for them to be written."""
        self.arrays[0][mx.array(blocks), 0, mx.array(offsets)] = states
        return self.arrays

    def encoded(self, copy: Parts) -> Parts:
        spec = self.spec
        assert isinstance(spec, AttentionSpec)
        layers = zip(*[iter(copy)] * (1 if spec.latent else 2), strict=True)
        return [part for own in layers for part in spec.encode(own[0], own[-1])]


def _last_inputs(spec: ConvSpec, length: int) -> mx.array:
    return mx.array(np.arange(length - spec.taps + 1, length) % spec.ring)


class TensorsKind(Protocol):
    """A class of `PoolTensors`, or what makes a stand-in for them."""

    @property
    def fixed(self) -> bool: ...

    def __call__(self, spec: PooledSpec, layers: int, paged: bool) -> Storage: ...


def storage_spec(spec: PooledSpec, layers: int, paged: bool, tensors: TensorsKind) -> StorageSpec:
    head_bytes = sum(dim * dtype.size for dim, dtype in spec.layout)
    return StorageSpec(layers * pool_heads(spec) * head_bytes, lambda: tensors(spec, layers, paged))
