"""The backend made of MLX's own operations. Apple Silicon runs it, and the others build on it."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import mlx.core as mx
from mlx_lm.models.gemma3_text import clip_residual

from stepfuse.runtime.backends.attention import AttentionBackend
from stepfuse.runtime.backends.devices import Device
from stepfuse.runtime.backends.memory import FreeMemory
from stepfuse.runtime.backends.mixers import MixerBackend
from stepfuse.runtime.backends.portable.activations import Activation, activated
from stepfuse.runtime.backends.portable.attention import PortableAttentionBackend
from stepfuse.runtime.backends.portable.encoder import EncoderOps
from stepfuse.runtime.backends.portable.experts import Experts, ExpertWeights, GatheredExperts
from stepfuse.runtime.backends.portable.gated_delta import DeltaSteps, DeltaWeights
from stepfuse.runtime.backends.portable.layers import LayerCall, LayerParts, RankSum
from stepfuse.runtime.backends.portable.linear import Product, Projection
from stepfuse.runtime.backends.portable.mixers import PortableMixerBackend
from stepfuse.runtime.backends.replay import Graphs
from stepfuse.runtime.cache.spec import PooledSpec
from stepfuse.runtime.cache.tensors import PoolTensors
from stepfuse.runtime.sampling.arrays import OnDevice
from stepfuse.runtime.sampling.sampler import Sampler

# Fewer pairs of a token and an expert are not worth sorting on any device. It is mlx-lm's figure.
_FEWEST_SORTED = 64

AddNorm = Callable[
    [mx.array, mx.array, mx.array, float, mx.array | None], tuple[mx.array, mx.array]
]
"""Takes a residual, a delta, a weight and an epsilon. Returns their sum, and its RMS norm.

With a second weight, the delta is normed first, and the sum kept finite in float16, as in Gemma.
"""


class Backend:
    """Supplies products, attention, sampling and memory, so that no other code asks the device."""

    arrays = OnDevice()
    spare_bytes = 2**29
    """The freed buffers that MLX may keep for reuse. By default that is nearly all memory."""
    kv_share = 0.5
    """The share of the free memory that KV may take by default. A pool that grows is copied."""
    tolerance = 0.1
    """How far two orders of the same float32 forward may differ, as a share of the logits."""
    direct_on_slabs = False
    """Its `direct` backend is also the one for unpaged KV."""
    replays = False
    """Its `direct` backend can capture steps as graphs."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def default_dtype(self, stored_as_float16: bool) -> mx.Dtype:
        return mx.float16 if stored_as_float16 else mx.bfloat16

    def product(
        self, layers: list[Any], dtype: mx.Dtype, activation: Activation | None
    ) -> Product | None:
        """Returns None where MLX's own product is the one to use.

        With an `activation`, the layers are a gate and an up projection.
        """
        return None

    def embedding(self, layer: Any, dtype: mx.Dtype, tied: Projection | None) -> Projection:
        """Returns what looks tokens up. `tied` is the output head, if it has the same weights."""
        if "scales" in layer:
            layer.set_dtype(dtype)
        mx.eval(layer)
        return lambda tokens: layer(tokens).astype(dtype)

    def experts(self, weights: ExpertWeights, dtype: mx.Dtype) -> Experts:
        pairs = self.device.tokens_to_sort * len(weights.gate.weight)
        return GatheredExperts(weights, dtype, max(pairs, _FEWEST_SORTED))

    def speed_up(self, model: Any, dtype: mx.Dtype) -> list[Any]:
        """Gives a stock model faster products. Returns the layers whose weights then go unused."""
        return []

    def probing(self, model: Any, dtype: mx.Dtype) -> AbstractContextManager[None]:
        """Meanwhile a stock model runs once, and its products may read its weights as stored."""
        return nullcontext()

    def packed_bytes(self, layer: Any, dtype: mx.Dtype) -> int:
        """Returns the size of the packed form that replaces a module's weights, if any."""
        return 0

    def int8_obstacle(self, model: Any, dtype: mx.Dtype) -> str | None:
        """Says why this model's products can't round their inputs to int8, if they can't."""
        return f"it is for a CPU, and the device is {self.device.kind}"

    def round_activations(self) -> None:
        """From now on, products with quantised weights round their inputs to int8."""
        raise NotImplementedError("there is an int8_obstacle")

    def whole_layer(self, parts: LayerParts) -> Any:
        """Returns what `run_layers` takes, or None if the layer must run part by part."""
        return None

    def run_layers(
        self, calls: Sequence[LayerCall], h: mx.array, x: mx.array
    ) -> tuple[mx.array, mx.array]:
        """Takes the residual and its norm through consecutive layers."""
        raise NotImplementedError("it has no whole layers")

    def run_shards(
        self, calls: Sequence[LayerCall], norms: list[mx.array], h: mx.array, summed: RankSum
    ) -> mx.array:
        """Takes the residual through one rank's shards of layers that have no `output_norms`.

        `norms` has two weights for each: those of its attention's input and of its MLP's.
        """
        raise NotImplementedError("it has no whole layers")

    def add_norm(self, width: int) -> AddNorm:
        return _add_norm

    def norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        return mx.fast.rms_norm(x, weight, eps)

    def sigmoid(self, x: mx.array) -> mx.array:
        return mx.sigmoid(x)

    def activated(self, both: mx.array, activation: Activation) -> mx.array:
        """Takes the gate and the up projection side by side."""
        return activated(both, activation)

    def joined(self, parts: list[mx.array]) -> mx.array:
        """Puts matrices of one type side by side."""
        return mx.concatenate(parts, axis=1)

    def take_columns(self, x: mx.array, columns: mx.array, filler: float) -> mx.array:
        """The index just past the last column stands for `filler`."""
        return mx.pad(x, [(0, 0), (0, 1)], constant_values=filler)[:, columns]

    def delta_steps(self, weights: DeltaWeights) -> DeltaSteps:
        return DeltaSteps(weights)

    def softmax(self, scores: mx.array) -> mx.array:
        return mx.softmax(scores, -1, precise=True)

    def attention(self) -> AttentionBackend:
        return PortableAttentionBackend(self.device, self.softmax)

    def hidden_tensors(self) -> type[PoolTensors]:
        """Returns the kind of pool for the hidden states that a draft head reads."""
        return self.attention().tensors

    def mixers(self, dtype: mx.Dtype) -> MixerBackend:
        return PortableMixerBackend()

    def encoder_ops(self, dtype: mx.Dtype) -> EncoderOps:
        return EncoderOps()

    def direct_obstacle(self, layers: list[PooledSpec]) -> str | None:
        """Says why its kernels can't read this model's pages in place, if it has such kernels."""
        return None

    def direct(self) -> "Backend":
        """Returns the backend for `composition.paged_kv.direct`."""
        raise NotImplementedError("settings allow paged_kv.direct only on CUDA and a CPU")

    def sampler(self, vector_greedy: bool) -> Sampler:
        return Sampler(self.arrays, vector_greedy)

    def graphs(self) -> Graphs:
        raise NotImplementedError("it doesn't set `replays`")

    def replayed_sampler(self, graphs: Graphs, dtype: mx.Dtype, sizes: tuple[int, int]) -> Sampler:
        """`sizes` are that of a row of replayed logits, and the vocabulary's."""
        raise NotImplementedError("it doesn't set `replays`")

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
        return int(self.free_memory().size * self.kv_share)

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


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _working_set() -> int:
    return int(mx.device_info()["max_recommended_working_set_size"])


def _add_norm(
    x: mx.array, delta: mx.array, weight: mx.array, eps: float, delta_weight: mx.array | None
) -> tuple[mx.array, mx.array]:
    if delta_weight is None:
        total = x + delta
    else:
        total = clip_residual(x, mx.fast.rms_norm(delta, delta_weight, eps))
    return total, mx.fast.rms_norm(total, weight, eps)
