"""Pools that grow and shrink by whole segments, so that nothing is copied as they grow.

A segment is one allocation, and holds some blocks. A block has each layer's parts one after the
other, all `[kv_heads, width, dim]`. Kernels are given the blocks' addresses.
"""

from collections.abc import Sequence
from copy import copy as shallow_copy
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from stepfuse.runtime.cache import handover
from stepfuse.runtime.cache.block_pool import Block
from stepfuse.runtime.cache.codecs import Parts
from stepfuse.runtime.cache.spec import PooledSpec
from stepfuse.runtime.cache.tensors import PoolTensors

# Shrinking may replace one segment by a smaller one, and so needs this much beyond the budget.
SEGMENT_BYTES = 2**29
# For a smaller array, MLX is likelier to reuse a buffer that shares its page with the host.
_DEVICE_INTS = 2**14


class _Segment(NamedTuple):
    memory: mx.array
    """No MLX operation may change it or bring it to the host, since that would move it."""
    addresses: list[int]


class SegmentedTensors(PoolTensors):
    """`arrays` has just each layer's number, which is all that a compiled step needs of a pool.

    A backend supplies what reaches memory by its address: the next two functions, and `stacked`,
    `write`, `copy` and `zero`.
    """

    fixed = True

    @staticmethod
    def address_of(memory: mx.array) -> int:
        raise NotImplementedError

    def move(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Copies whole blocks, from and to these addresses."""
        raise NotImplementedError

    def __init__(self, spec: PooledSpec, layers: int, paged: bool) -> None:
        super().__init__(spec, layers, paged)
        self.addresses = np.zeros(0, np.uint64)
        """Of each block, by its index."""
        # MLX keeps arrays of up to 8 bytes in main memory, where every warp would read them over
        # the bus. These are slices of one that is large enough for the device.
        numbers = mx.arange(max(layers, _DEVICE_INTS), dtype=mx.int32)
        self.arrays = [numbers[layer : layer + 1] for layer in range(layers)]
        mx.eval(self.arrays)
        self._segments: list[_Segment] = []
        self._width = 0

    def resize(self, keep: Sequence[int], blocks: int, width: int) -> None:
        old = shallow_copy(self)
        segments, size = list(old._segments) if width == old._width else [], self._bytes_of(width)
        while (missing := blocks - sum(len(each.addresses) for each in segments)) < 0:
            segments.pop()
        most = max(SEGMENT_BYTES // max(size, 1), 1)
        for at in range(0, missing, most):
            segments.append(self._allocate(min(most, missing - at), size))
        self._segments, self._width = segments, width  # only now, since allocating may fail
        kept = old.addresses[list(keep)].tolist()
        usable = {address: None for each in self._segments for address in each.addresses}
        staying = {address for address in kept if address in usable}
        free = (address for address in usable if address not in staying)
        placed = [address if address in staying else next(free) for address in kept]
        self.addresses = np.array([*placed, *free], np.uint64)
        moved = [at for at, address in enumerate(kept) if address not in staying]
        if width != old._width:
            length = min(width, old._width)
            for at in moved:
                self.write([Block(at, 0)], old.read([Block(keep[at], 0)], length), length)
        else:
            for first in range(0, len(moved), most):
                some = moved[first : first + most]
                self.move(np.array(kept, np.uint64)[some], self.addresses[some])
        if any(each.addresses[0] not in usable for each in old._segments):
            handover.synchronize()  # those segments are about to be freed

    def read(self, blocks: Sequence[Block], length: int) -> Parts:
        mx.async_eval(parts := self.stacked(blocks, length))
        return [part[layer : layer + 1] for layer in range(len(self.arrays)) for part in parts]

    def token_addresses(self, blocks: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """For a pool of hidden states."""
        found: np.ndarray = self.addresses[blocks] + offsets.astype(np.uint64) * self._bytes_of(1)
        return found

    @property
    def _block_bytes(self) -> int:
        return self._bytes_of(self._width)

    def _bytes_of(self, width: int) -> int:
        head_bytes = sum(dim * dtype.size for dim, dtype in self.spec.layout)
        return len(self.arrays) * self.heads * width * head_bytes

    def _allocate(self, blocks: int, size: int) -> _Segment:
        memory = self.zeros((blocks, size), mx.uint8)
        first = self.address_of(memory)
        return _Segment(memory, list(range(first, first + blocks * size, size)))
