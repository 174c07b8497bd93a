"""KV pools whose memory is taken only as it is written.

`mx.zeros` writes every page, about a second's work for each gigabyte, and all rows wait for it.
"""

import ctypes
import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.cpu import blas
from stepfuse.runtime.backends.cpu.calls import Job, address_of, call
from stepfuse.runtime.backends.portable.backend import trim_heap
from stepfuse.runtime.cache.block_pool import Block
from stepfuse.runtime.cache.codecs import Parts
from stepfuse.runtime.cache.segments import SegmentedTensors
from stepfuse.runtime.cache.tensors import PoolTensors

_LEAST_BYTES = 2**18
_BYTES_BETWEEN_TRIMS = 2**26


def lazy_zeros(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """MLX has no array that it leaves unwritten, except for the result of a BLAS call."""
    rows, row_bytes = shape[0], math.prod(shape[1:]) * dtype.size
    if blas.library is None or rows * row_bytes < _LEAST_BYTES or row_bytes % 4:
        return mx.zeros(shape, dtype)
    return call(Job.ZEROS, b"", mx.zeros((rows, 4)), row_bytes // 4).view(dtype).reshape(shape)


class LazyPoolTensors(PoolTensors):
    zeros = staticmethod(lazy_zeros)
    _read_since_trim = 0

    def resize(self, keep: Sequence[int], blocks: int, width: int) -> None:
        trim_heap()  # prefixes may have been evicted to make room, and a pool can't reuse theirs
        super().resize(keep, blocks, width)

    def read(self, blocks: Sequence[Block], length: int) -> Parts:
        """Copies differ in size, so the heap can seldom put one where an evicted one was."""
        if self._read_since_trim > _BYTES_BETWEEN_TRIMS:
            trim_heap()
            self._read_since_trim = 0
        copies = super().read(blocks, length)
        self._read_since_trim += sum(copy.nbytes for copy in copies)
        return copies


class HostSegments(LazyPoolTensors, SegmentedTensors):
    """NumPy copies just the tokens that are in use, so the rest of a block stays unwritten."""

    @staticmethod
    def address_of(memory: mx.array) -> int:
        return address_of(memory)

    def move(self, sources: np.ndarray, targets: np.ndarray) -> None:
        mx.synchronize()
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            ctypes.memmove(target, source, self._block_bytes)

    def stacked(self, blocks: Sequence[Block], length: int) -> Parts:
        length, shape = min(length, len(blocks) * self._width), (len(self.arrays), self.heads)
        layout = self.spec.layout
        parts = [lazy_zeros((*shape, length, dim * dtype.size), mx.uint8) for dim, dtype in layout]
        mx.eval(parts)
        for first, views in self._views(blocks, length):
            for part, view in zip(parts, views, strict=True):
                np.asarray(part)[:, :, first : first + self._width] = view
        return [part.view(dtype) for part, (_, dtype) in zip(parts, layout, strict=True)]

    def write(self, blocks: Sequence[Block], copy: Parts, length: int) -> None:
        mx.eval(sources := [part[0].view(mx.uint8) for part in copy])
        for first, views in self._views(blocks, length):
            for at, source in enumerate(sources):
                layer, part = divmod(at, len(views))
                views[part][layer] = np.asarray(source)[:, first : min(first + self._width, length)]

    def copy(self, source: Block, target: Block, length: int) -> None:
        pairs = zip(self._views([source], length), self._views([target], length), strict=True)
        for (_, sources), (_, targets) in pairs:
            for content, view in zip(sources, targets, strict=True):
                view[:] = content

    def zero(self, indices: Sequence[int]) -> None:
        mx.synchronize()
        for address in self.addresses[list(indices)].tolist():
            ctypes.memset(address, 0, self._block_bytes)

    def _views(self, blocks: Sequence[Block], length: int) -> list[tuple[int, list[np.ndarray]]]:
        """Waits for the kernels. Returns each block's first position, and its parts up to `length`.

        A part is `[layers, kv_heads, tokens, bytes]`.
        """
        mx.synchronize()
        sizes = [self.heads * self._width * dim * dtype.size for dim, dtype in self.spec.layout]
        layers, found = len(self.arrays), []
        for block, first in zip(blocks, range(0, length, self._width), strict=False):
            memory = (ctypes.c_uint8 * self._block_bytes).from_address(
                int(self.addresses[block.index])
            )
            parts = np.split(np.asarray(memory).reshape(layers, -1), np.cumsum(sizes[:-1]), axis=1)
            shape = layers, self.heads, self._width, -1
            found.append((first, [part.reshape(shape)[:, :, : length - first] for part in parts]))
        return found
