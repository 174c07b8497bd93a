"""The backend made of MLX's own operations. Apple Silicon runs it, and the others build on it."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn

from stepfuse.runtime.backends.attention import AttentionBackend
from stepfuse.runtime.backends.devices import Device
from stepfuse.runtime.backends.memory import FreeMemory
from stepfuse.runtime.backends.portable.attention import PortableAttentionBackend
from stepfuse.runtime.cache.spec import CacheSpec
from stepfuse.runtime.sampling.arrays import OnDevice
from stepfuse.runtime.sampling.sampler import Sampler

AddNorm = Callable[[mx.array, mx.array, mx.array, float], tuple[mx.array, mx.array]]
"""Takes a residual, a delta, a weight and an epsilon. Returns their sum, and its RMS norm."""


class Product(Protocol):
    """A backend's own kernel for linear layers that read one input."""

    def __call__(self, x: mx.array) -> mx.array: ...

    def both(self, x: mx.array) -> mx.array:
        """For a gated product, returns the gate's and the up projection's outputs side by side."""


class Backend:
    """Supplies products, attention, sampling and memory, so that no other code asks the device."""

    arrays = OnDevice()
    spare_bytes = 2**29
    """The freed buffers that MLX may keep for reuse. By default that is nearly all memory."""
    tolerance = 0.1
    """How far two orders of the same float32 forward may differ, as a share of the logits."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def default_dtype(self, stored_as_float16: bool) -> mx.Dtype:
        return mx.float16 if stored_as_float16 else mx.bfloat16

    def product(self, layers: list[Any], dtype: mx.Dtype, gated: bool) -> Product | None:
        """Returns None where MLX's own product is the one to use."""
        return None

    def speed_up(self, model: Any, dtype: mx.Dtype) -> list[Any]:
        """Gives a stock model faster products. Returns the layers whose weights then go unused."""
        return []

    def packed_bytes(self, layer: Any, dtype: mx.Dtype) -> int:
        """Returns the size of the copy that its products make of a module's weights, if any."""
        return 0

    def add_norm(self, width: int) -> AddNorm:
        return _add_norm

    def activated(self, both: mx.array) -> mx.array:
        """Returns `silu(gate) * up`, from the two side by side."""
        gate, up = mx.split(both, 2, axis=-1)
        out: mx.array = nn.silu(gate) * up
        return out

    def softmax(self, scores: mx.array) -> mx.array:
        return mx.softmax(scores, -1, precise=True)

    def attention(self) -> AttentionBackend:
        return PortableAttentionBackend(self.device, self.softmax)

    def direct_obstacle(self, layers: list[CacheSpec], has_sinks: bool) -> str | None:
        """Says why its kernels can't read this model's pages in place, if it has such kernels."""
        return None

    def direct(self) -> "Backend":
        """Returns the backend for `composition.paged_kv.direct`."""
        raise NotImplementedError("settings allow paged_kv.direct only on CUDA")

    def sampler(self, vector_greedy: bool) -> Sampler:
        return Sampler(self.arrays, vector_greedy)

    def free_memory(self) -> FreeMemory:
        """Returns what is left of the working set that Metal recommends.

        What macOS calls available is no guide: it leaves out all that could be compressed.
        """
        return FreeMemory(
            max(_working_set() - mx.get_active_memory(), 0),
            "the GPU's recommended working set",
            "let the GPU have more of the memory with `sudo sysctl iogpu.wired_limit_mb=N`",
        )

    def default_budget(self) -> int:
        """Returns half of the free memory, since a pool that grows is copied."""
        return self.free_memory().size // 2

    def give_back_memory(self) -> None:
        """Returns to the system what MLX and the C library have freed and still keep."""
        mx.clear_cache()
        trim_heap()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Keeps macOS from paging the weights out, as mlx-lm does while it generates."""
        before = mx.set_wired_limit(_working_set())
        try:
            yield
        finally:
            mx.synchronize()
            mx.set_wired_limit(before)


def stacked(layers: list[Any], name: str, dtype: mx.Dtype) -> mx.array:
    """Joins one tensor of each layer along its outputs."""
    stack = mx.concatenate([layer[name] for layer in layers])
    stack = stack.astype(dtype) if mx.issubdtype(stack.dtype, mx.floating) else stack
    mx.eval(stack)
    return stack


def stacked_weights(layers: list[Any], dtype: mx.Dtype) -> list[Any]:
    """Returns the joined weight, with its scales and biases if it is quantised."""
    names = [name for name in ("weight", "scales", "biases") if name in layers[0]]
    return [stacked(layers, name, dtype) for name in names]


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _working_set() -> int:
    return int(mx.device_info()["max_recommended_working_set_size"])


def _add_norm(
    x: mx.array, delta: mx.array, weight: mx.array, eps: float
) -> tuple[mx.array, mx.array]:
    total = x + delta
    return total, mx.fast.rms_norm(total, weight, eps)
