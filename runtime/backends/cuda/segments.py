"""Reaches the blocks of a segmented pool on the GPU."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.cuda.kernels import addresses_of, launch
from stepfuse.runtime.cache import handover
from stepfuse.runtime.cache.block_pool import Block
from stepfuse.runtime.cache.codecs import Parts
from stepfuse.runtime.cache.segments import SegmentedTensors


class DeviceSegments(SegmentedTensors):
    @staticmethod
    def address_of(memory: mx.array) -> int:
        return addresses_of([memory])[0]

    def move(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self.copy_in(targets, self.copy_out(sources, self._block_bytes))

    def stacked(self, blocks: Sequence[Block], length: int) -> Parts:
        addresses, layers = self.addresses[[block.index for block in blocks]], len(self.arrays)
        content = self.copy_out(addresses, self._block_bytes).reshape(len(blocks), layers, -1)
        heads, parts, first = self.heads, [], 0
        for dim, dtype in self.spec.layout:
            end = first + heads * self._width * dim * dtype.size
            part = content[..., first:end].view(dtype).reshape(len(blocks), layers, heads, -1, dim)
            part = part.transpose(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :length]
            parts.append(mx.contiguous(part))
            first = end
        return parts

    def write(self, blocks: Sequence[Block], copy: Parts, length: int) -> None:
        count, layers, parts = len(self.spec.layout), len(self.arrays), []
        for at in range(count):
            part = mx.concatenate(copy[at::count])[:, :, :length]
            part = mx.pad(part, [(0, 0), (0, 0), (0, len(blocks) * self._width - length), (0, 0)])
            part = part.reshape(layers, self.heads, len(blocks), -1).transpose(2, 0, 1, 3)
            parts.append(part.flatten(2).view(mx.uint8))
        content = mx.concatenate(parts, axis=2).flatten(1)
        self.copy_in(self.addresses[[block.index for block in blocks]], content)

    def copy(self, source: Block, target: Block, length: int) -> None:
        self.move(self.addresses[[source.index]], self.addresses[[target.index]])

    def zero(self, indices: Sequence[int]) -> None:
        self.copy_in(self.addresses[list(indices)], mx.zeros((1, self._block_bytes), mx.uint8))

    def read_tokens(self, blocks: np.ndarray, offsets: np.ndarray) -> mx.array:
        content = self.copy_out(self.token_addresses(blocks, offsets), self._bytes_of(1))
        return content.view(self.spec.dtype)

    def write_tokens(self, blocks: np.ndarray, offsets: np.ndarray, states: mx.array) -> Parts:
        self.copy_in(self.token_addresses(blocks, offsets), states.view(mx.uint8))
        return []

    @staticmethod
    def copy_out(addresses: np.ndarray, size: int) -> mx.array:
        """Returns `[blocks, size]` bytes. It starts at once, since only order makes that safe."""
        handover.return_to_mlx()
        out = read_at(_halves(addresses), size, mx.uint8)
        mx.async_eval(out)
        return out

    @staticmethod
    def copy_in(addresses: np.ndarray, content: mx.array) -> None:
        """`content` has each block's bytes, or one block's for all of them."""
        handover.return_to_mlx()
        mx.async_eval(write_at(_halves(addresses), content))


def read_at(addresses: mx.array, width: int, dtype: mx.Dtype) -> mx.array:
    """Returns the `width` elements at each address, which is given as its two halves."""
    count, size = len(addresses) // 2, width * dtype.size
    outputs = [((count, width), dtype)]
    return launch("copy_out", [addresses], outputs, _blocks(count, size), 256, (size // 16,))[0]


def write_at(addresses: mx.array, content: mx.array) -> mx.array:
    """Writes each row of `content` to its address, which is given as for `read_at`."""
    size = content.shape[1] * content.dtype.size
    blocks, sizes = (
        _blocks(len(addresses) // 2, size),
        (size // 16, size // 16 * (len(content) > 1)),
    )
    return launch("copy_in", [content, addresses], [((1,), mx.int32)], blocks, 256, sizes)[0]


def _halves(addresses: np.ndarray) -> mx.array:
    return mx.array(addresses.view(np.int32))


def _blocks(count: int, size: int) -> tuple[int, int]:
    """Many thread blocks share the copy of one large block."""
    return count, min(-(-size // 2**14), 1024)
