"""The mixer backend whose C kernels change each row's state in place."""

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.attention import Inputs, PoolRows
from stepfuse.runtime.backends.cpu.calls import Job, Tables, call, words
from stepfuse.runtime.backends.cpu.tensors import HostSegments
from stepfuse.runtime.backends.mixers import RowTable, row_table
from stepfuse.runtime.cache.spec import LOG_SIZE
from stepfuse.runtime.cache.tensors import PoolTensors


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
        tables = Tables(self._table, *(part.astype(mx.float32) for part in parts))
        return call(Job.CONVOLVE, words(*sizes), x, spec.channels, tables)

    def recur(self, layer: int, inputs: list[mx.array]) -> mx.array:
        spec, x = self._spec, mx.concatenate([each.flatten(1) for each in inputs], axis=1)
        sizes = [len(self._table), layer, spec.heads, spec.key_heads, spec.key_dim, LOG_SIZE]
        sizes += [spec.delta, spec.channel_decay]
        out = call(Job.RECUR, words(*sizes), x, spec.heads * spec.value_dim, Tables(self._table))
        return out.reshape(len(x), spec.heads, -1)
