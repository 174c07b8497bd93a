"""The CUDA backends: one with our sampling kernel alone, and one with all of our kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import mlx.core as mx
import psutil

from stepfuse.runtime.backends.attention import AttentionBackend
from stepfuse.runtime.backends.cuda import compiler, kernels, mixers, rope
from stepfuse.runtime.backends.cuda.attention import DirectAttentionBackend, obstacle
from stepfuse.runtime.backends.cuda.encoder import CudaEncoderOps
from stepfuse.runtime.backends.cuda.experts import KernelExperts, can_group
from stepfuse.runtime.backends.cuda.graphs import CudaGraphs
from stepfuse.runtime.backends.cuda.linear import Streamed, can_stream, can_widen, widened
from stepfuse.runtime.backends.cuda.sampling import KernelSampler, ReplayedSampler
from stepfuse.runtime.backends.cuda.tracing import Traced
from stepfuse.runtime.backends.devices import Device
from stepfuse.runtime.backends.memory import FreeMemory, host_memory
from stepfuse.runtime.backends.mixers import MixerBackend
from stepfuse.runtime.backends.portable.activations import Activation
from stepfuse.runtime.backends.portable.backend import AddNorm, Backend, trim_heap
from stepfuse.runtime.backends.portable.encoder import EncoderOps
from stepfuse.runtime.backends.portable.experts import Experts, ExpertWeights
from stepfuse.runtime.backends.portable.gated_delta import DeltaSteps, DeltaWeights
from stepfuse.runtime.backends.portable.linear import (
    Product,
    Projection,
    quantisation,
    replace_products,
)
from stepfuse.runtime.backends.replay import Graphs
from stepfuse.runtime.cache.spec import AttentionSpec, PooledSpec
from stepfuse.runtime.sampling.sampler import Sampler


def _runs_our_tiles() -> bool:
    """Older tensor cores lack the product that ptx.cu uses."""
    return int(mx.device_info().get("compute_capability_major", 0)) >= 8


class CudaBackend(Backend):
    spare_bytes = 2**31
    kv_share = 0.8  # a discrete GPU's memory is ours
    replays = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        rope.install()

    def encoder_ops(self, dtype: mx.Dtype) -> EncoderOps:
        return CudaEncoderOps() if _runs_our_tiles() else EncoderOps()

    def direct_obstacle(self, layers: list[PooledSpec]) -> str | None:
        if not _runs_our_tiles():
            return "it needs a GPU of compute capability 8.0 or later"
        found = (
            obstacle(spec) if isinstance(spec, AttentionSpec) else mixers.obstacle(spec)
            for spec in layers
        )
        return next(filter(None, found), None)

    def direct(self) -> Backend:
        return DirectBackend(self.device)

    def sampler(self, vector_greedy: bool) -> Sampler:
        return KernelSampler(self.arrays, vector_greedy)

    def free_memory(self) -> FreeMemory:
        info = mx.device_info()
        free = int(info["free_memory"]) + mx.get_cache_memory()
        # A GPU that shares the host's memory, as a GB10 does, counts cached files as taken.
        if int(info["total_memory"]) == psutil.virtual_memory().total:
            free = max(free, host_memory(for_loading=False).size)
        return FreeMemory(free, "the GPU's memory", "stop what else `nvidia-smi` shows on it")

    def default_budget(self) -> int:
        return int(int(mx.device_info()["free_memory"]) * self.kv_share)

    def give_back_memory(self) -> None:
        trim_heap()

    @contextmanager
    def serving(self) -> Iterator[None]:
        compiler.keep_mlx_kernels()
        yield


class DirectBackend(CudaBackend):
    def product(
        self, layers: list[Any], dtype: mx.Dtype, activation: Activation | None
    ) -> Product | None:
        if activation and len(layers[0].weight) % 8:
            return None
        if "scales" in layers[0] and not can_stream(layers[0], dtype):
            return None
        return Streamed(layers, dtype, activation)

    def embedding(self, layer: Any, dtype: mx.Dtype, tied: Projection | None) -> Projection:
        portable = super().embedding(layer, dtype, tied)
        if not can_widen(layer):
            return portable
        tensors = [layer[name] for name in ("weight", "scales", "biases") if name in layer]
        return lambda ids: widened(tensors, quantisation(layer), dtype, ids, ids)

    def experts(self, weights: ExpertWeights, dtype: mx.Dtype) -> Experts:
        if can_group(weights, dtype):
            return KernelExperts(weights, dtype)
        return super().experts(weights, dtype)

    def speed_up(self, model: Any, dtype: mx.Dtype) -> list[Any]:
        def product(layer: Any) -> Projection | None:
            if layer.weight.ndim != 2 or not can_stream(layer, dtype):
                return None
            flat = Streamed([layer], dtype, None)
            return lambda x: flat(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)

        return replace_products(model, product)

    def delta_steps(self, weights: DeltaWeights) -> DeltaSteps:
        return mixers.KernelDeltaSteps(weights)

    def mixers(self, dtype: mx.Dtype) -> MixerBackend:
        return mixers.DirectMixerBackend()

    def add_norm(self, width: int) -> AddNorm:
        return kernels.add_norm if width % 8 == 0 else super().add_norm(width)

    def norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        if len(weight) % 8:
            return super().norm(x, weight, eps)
        return kernels.add_norm(x, None, weight, eps)[1]

    def sigmoid(self, x: Any) -> Any:
        return x.sigmoid() if isinstance(x, Traced) else super().sigmoid(x)

    def activated(self, both: mx.array, activation: Activation) -> mx.array:
        if both.ndim != 2 or both.shape[1] % 16:
            return super().activated(both, activation)
        return kernels.gate(both, activation)

    def joined(self, parts: list[mx.array]) -> mx.array:
        return reduce(kernels.join, parts)

    def take_columns(self, x: mx.array, columns: mx.array, filler: float) -> mx.array:
        return kernels.take_columns(x, columns, filler)

    def graphs(self) -> Graphs:
        return CudaGraphs()

    def replayed_sampler(self, graphs: Graphs, dtype: mx.Dtype, sizes: tuple[int, int]) -> Sampler:
        assert isinstance(graphs, CudaGraphs)
        return ReplayedSampler(graphs, dtype, sizes)

    def attention(self) -> AttentionBackend:
        return DirectAttentionBackend()
