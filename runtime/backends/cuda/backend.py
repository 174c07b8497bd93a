"""The CUDA backends: one with our sampling kernel alone, and one with all of our kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import psutil

from stepfuse.runtime.backends.attention import AttentionBackend
from stepfuse.runtime.backends.cuda import kernels
from stepfuse.runtime.backends.cuda.attention import DirectAttentionBackend, obstacle
from stepfuse.runtime.backends.cuda.linear import Streamed, can_stream
from stepfuse.runtime.backends.cuda.sampling import KernelSampler
from stepfuse.runtime.backends.memory import FreeMemory, host_memory
from stepfuse.runtime.backends.portable.backend import (
    AddNorm,
    Backend,
    Product,
    stacked_weights,
    trim_heap,
)
from stepfuse.runtime.cache.spec import CacheSpec
from stepfuse.runtime.sampling.sampler import Sampler


class CudaBackend(Backend):
    spare_bytes = 2**31

    def direct_obstacle(self, layers: list[CacheSpec], has_sinks: bool) -> str | None:
        return obstacle(layers, has_sinks)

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
        """Returns most of the free memory, since a discrete GPU's is ours."""
        return int(int(mx.device_info()["free_memory"]) * 0.8)

    def give_back_memory(self) -> None:
        trim_heap()

    @contextmanager
    def serving(self) -> Iterator[None]:
        yield


class DirectBackend(CudaBackend):
    def product(self, layers: list[Any], dtype: mx.Dtype, gated: bool) -> Product | None:
        if not can_stream(first := layers[0], dtype):
            return None
        bits, group = getattr(first, "bits", 16), getattr(first, "group_size", 1)
        return Streamed(stacked_weights(layers, dtype), bits, group, gated)

    def add_norm(self, width: int) -> AddNorm:
        return kernels.add_norm if width % 8 == 0 else super().add_norm(width)

    def attention(self) -> AttentionBackend:
        return DirectAttentionBackend()
