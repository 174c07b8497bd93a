"""Reaches the blocks of a segmented pool on the GPU."""

from typing import cast

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.cuda.kernels import launch
from stepfuse.runtime.cache.segments import SegmentedTensors


class DeviceSegments(SegmentedTensors):
    @staticmethod
    def address_of(memory: mx.array) -> int:
        return cast(int, launch("address", [memory], [((1,), mx.uint64)], (1, 1), 1)[0].item())

    @staticmethod
    def copy_out(addresses: np.ndarray, size: int) -> mx.array:
        inputs, shape = [mx.array(addresses), mx.array([size // 16])], (len(addresses), size)
        (out,) = launch("copy_out", inputs, [(shape, mx.uint8)], _blocks(addresses, size), 256)
        mx.async_eval(out)
        return out

    @staticmethod
    def copy_in(addresses: np.ndarray, content: mx.array) -> None:
        vectors = content.shape[1] // 16
        inputs = [content, mx.array(addresses), mx.array([vectors, vectors * (len(content) > 1)])]
        blocks = _blocks(addresses, content.shape[1])
        mx.async_eval(launch("copy_in", inputs, [((1,), mx.int32)], blocks, 256))


def _blocks(addresses: np.ndarray, size: int) -> tuple[int, int]:
    """Many thread blocks share the copy of one large block."""
    return len(addresses), min(max(size >> 16, 32), 1024)
