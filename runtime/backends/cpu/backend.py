"""The CPU backend: the vector kernels in sgemm.c where they fit, and sampling in NumPy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from stepfuse.runtime.backends.attention import AttentionBackend
from stepfuse.runtime.backends.cpu import rows
from stepfuse.runtime.backends.cpu.linear import Panels, can_pack, pack_layers, panel_bytes
from stepfuse.runtime.backends.cpu.tensors import LazyPoolTensors
from stepfuse.runtime.backends.memory import FreeMemory, host_memory
from stepfuse.runtime.backends.portable.attention import PortableAttentionBackend
from stepfuse.runtime.backends.portable.backend import Backend, Product
from stepfuse.runtime.sampling.arrays import OnHost


class CpuBackend(Backend):
    arrays = OnHost()
    spare_bytes = 2**25
    tolerance = 1e-3

    def default_dtype(self, stored_as_float16: bool) -> mx.Dtype:
        return mx.float32

    def product(self, layers: list[Any], dtype: mx.Dtype, gated: bool) -> Product | None:
        return Panels(layers, gated) if can_pack(layers[0], dtype) else None

    def speed_up(self, model: Any, dtype: mx.Dtype) -> list[Any]:
        return pack_layers(model, dtype)

    def packed_bytes(self, layer: Any, dtype: mx.Dtype) -> int:
        return panel_bytes(layer, dtype)

    def activated(self, both: mx.array) -> mx.array:
        return rows.activated(both) if rows.fits(both, 32) else super().activated(both)

    def softmax(self, scores: mx.array) -> mx.array:
        return rows.softmax(scores) if rows.fits(scores, 16) else super().softmax(scores)

    def attention(self) -> AttentionBackend:
        return PortableAttentionBackend(self.device, self.softmax, LazyPoolTensors)

    def free_memory(self) -> FreeMemory:
        return host_memory(for_loading=True)

    def default_budget(self) -> int:
        """Returns half of the free memory, since everything else that runs shares it."""
        return host_memory(for_loading=False).size // 2

    @contextmanager
    def serving(self) -> Iterator[None]:
        yield
