"""KV pools whose memory is taken only as it is written.

`mx.zeros` writes every page, about a second's work for each gigabyte, and all rows wait for it.
"""

import math
from collections.abc import Sequence

import mlx.core as mx

from stepfuse.runtime.backends.cpu import blas
from stepfuse.runtime.backends.cpu.calls import Job, call
from stepfuse.runtime.backends.portable.backend import trim_heap
from stepfuse.runtime.cache.block_pool import Block
from stepfuse.runtime.cache.codecs import Parts
from stepfuse.runtime.cache.tensors import PoolTensors

_LEAST_BYTES = 2**18
_BYTES_BETWEEN_TRIMS = 2**26


class LazyPoolTensors(PoolTensors):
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

    @staticmethod
    def zeros(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        """MLX has no array that it leaves unwritten, except for the result of a BLAS call."""
        rows, row_bytes = shape[0], math.prod(shape[1:]) * dtype.size
        if blas.library is None or rows * row_bytes < _LEAST_BYTES or row_bytes % 4:
            return mx.zeros(shape, dtype)
        return (
            call(Job.ZEROS, [], mx.zeros((rows, 4)), [], row_bytes // 4).view(dtype).reshape(shape)
        )
