"""The mixer backend whose C kernels change each row's state in place."""

import ctypes

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.attention import Inputs, PoolRows
from stepfuse.runtime.backends.cpu.calls import Job, call
from stepfuse.runtime.backends.cpu.tensors import LazyPoolTensors
from stepfuse.runtime.backends.mixers import RowTable, row_table
from stepfuse.runtime.cache.segments import SegmentedTensors
from stepfuse.runtime.cache.spec import LOG_SIZE
from stepfuse.runtime.cache.tensors import PoolTensors


class HostSegments(SegmentedTensors):
    zeros = staticmethod(LazyPoolTensors.zeros)

    @staticmethod
    def address_of(memory: mx.array) -> int:
        return int(np.asarray(memory).ctypes.data)

    @staticmethod
    def copy_out(addresses: np.ndarray, size: int) -> mx.array:
        mx.synchronize()
        return mx.concatenate([mx.array(_bytes_at(each, size))[None] for each in addresses])

    @staticmethod
    def copy_in(addresses: np.ndarray, content: mx.array) -> None:
        mx.eval(content)
        mx.synchronize()
        blocks = np.broadcast_to(np.asarray(content), (len(addresses), content.shape[1]))
        for address, block in zip(addresses, blocks, strict=True):
            _bytes_at(address, len(block))[:] = block


def _bytes_at(address: int, size: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))


class CpuMixerBackend:
    """It takes float32 alone."""

    tensors: type[PoolTensors] = HostSegments

    def plan(self, rows: PoolRows, progress: np.ndarray, inputs: Inputs) -> RowTable:
        return row_table(rows, progress, inputs)

    def mixer(self, plan: RowTable, ints: mx.array, pools: list[list[mx.array]]) -> "CpuMixer":
        return CpuMixer(plan, plan.rows.of(ints))


class CpuMixer:
    def __init__(self, plan: RowTable, table: mx.array) -> None:
        self._spec, self._table = plan.spec, table

    def convolve(
        self, layer: int, x: mx.array, weight: mx.array, bias: mx.array | None, silu: bool
    ) -> mx.array:
        spec, parts = self._spec, [weight.T, *([] if bias is None else [bias])]
        sizes = [len(self._table), layer, spec.taps, spec.ring, bias is not None, silu]
        tables = [
            self._table,
            *(part.astype(mx.float32).flatten().view(mx.int32) for part in parts),
        ]
        return call(Job.CONVOLVE, sizes, x, tables, spec.channels)

    def recur(self, layer: int, inputs: list[mx.array]) -> mx.array:
        spec, x = self._spec, mx.concatenate([each.flatten(1) for each in inputs], axis=1)
        sizes = [len(self._table), layer, spec.heads, spec.key_heads, spec.key_dim, LOG_SIZE]
        sizes += [spec.delta, spec.channel_decay]
        out = call(Job.RECUR, sizes, x, [self._table], spec.heads * spec.value_dim)
        return out.reshape(len(x), spec.heads, -1)
