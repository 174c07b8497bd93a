"""The CPU backend: the vector kernels in sgemm.c where they fit, and sampling in NumPy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from stepfuse.runtime.backends.attention import AttentionBackend
from stepfuse.runtime.backends.cpu import blas, rows
from stepfuse.runtime.backends.cpu.linear import (
    PanelExperts,
    Panels,
    can_pack,
    pack_layers,
    panel_bytes,
)
from stepfuse.runtime.backends.cpu.mixers import CpuMixerBackend
from stepfuse.runtime.backends.cpu.tensors import LazyPoolTensors
from stepfuse.runtime.backends.memory import FreeMemory, host_memory
from stepfuse.runtime.backends.mixers import MixerBackend
from stepfuse.runtime.backends.portable.activations import Activation
from stepfuse.runtime.backends.portable.attention import PortableAttentionBackend
from stepfuse.runtime.backends.portable.backend import Backend, Product
from stepfuse.runtime.backends.portable.experts import Experts, ExpertWeights
from stepfuse.runtime.sampling.arrays import OnHost


class CpuBackend(Backend):
    arrays = OnHost()
    spare_bytes = 2**25
    tolerance = 1e-3

    def default_dtype(self, stored_as_float16: bool) -> mx.Dtype:
        return mx.float32

    def product(
        self, layers: list[Any], dtype: mx.Dtype, activation: Activation | None
    ) -> Product | None:
        fits = activation in rows.GATES and can_pack(layers[0], dtype)
        return Panels(layers, activation) if fits else None

    def experts(self, weights: ExpertWeights, dtype: mx.Dtype) -> Experts:
        fits = can_pack(weights.gate, dtype) and can_pack(weights.down, dtype)
        return PanelExperts(weights) if fits else super().experts(weights, dtype)

    def speed_up(self, model: Any, dtype: mx.Dtype) -> list[Any]:
        return pack_layers(model, dtype)

    def packed_bytes(self, layer: Any, dtype: mx.Dtype) -> int:
        return panel_bytes(layer, dtype)

    def activated(self, both: mx.array, activation: Activation) -> mx.array:
        fits = activation in rows.GATES and rows.fits(both, 32)
        return (rows.activated if fits else super().activated)(both, activation)

    def softmax(self, scores: mx.array) -> mx.array:
        return rows.softmax(scores) if rows.fits(scores, 16) else super().softmax(scores)

    def attention(self) -> AttentionBackend:
        return PortableAttentionBackend(self.device, self.softmax, LazyPoolTensors)

    def mixers(self, dtype: mx.Dtype) -> MixerBackend:
        return CpuMixerBackend() if blas.library and dtype == mx.float32 else super().mixers(dtype)

    def free_memory(self) -> FreeMemory:
        return host_memory(for_loading=True)

    def default_budget(self) -> int:
        """Returns half of the free memory, since everything else that runs shares it."""
        return host_memory(for_loading=False).size // 2

    @contextmanager
    def serving(self) -> Iterator[None]:
        yield
