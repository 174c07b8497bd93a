"""The CPU backends: our C kernels where they fit, and sampling in NumPy."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import mlx.core as mx

from stepfuse.runtime.backends.attention import AttentionBackend
from stepfuse.runtime.backends.cpu import blas, layers, rows, stock
from stepfuse.runtime.backends.cpu.attention import CpuAttentionBackend, obstacle
from stepfuse.runtime.backends.cpu.encoder import CpuEncoderOps
from stepfuse.runtime.backends.cpu.experts import PanelExperts
from stepfuse.runtime.backends.cpu.mixers import CpuMixerBackend
from stepfuse.runtime.backends.cpu.panels import Panels, Rounding, can_pack, panel_bytes
from stepfuse.runtime.backends.cpu.tensors import LazyPoolTensors
from stepfuse.runtime.backends.devices import Device
from stepfuse.runtime.backends.memory import FreeMemory, host_memory
from stepfuse.runtime.backends.mixers import MixerBackend
from stepfuse.runtime.backends.portable.activations import Activation
from stepfuse.runtime.backends.portable.attention import PortableAttentionBackend
from stepfuse.runtime.backends.portable.backend import AddNorm, Backend
from stepfuse.runtime.backends.portable.encoder import EncoderOps
from stepfuse.runtime.backends.portable.experts import Experts, ExpertWeights
from stepfuse.runtime.backends.portable.layers import LayerCall, LayerParts, RankSum
from stepfuse.runtime.backends.portable.linear import Product, Projection
from stepfuse.runtime.cache.spec import AttentionSpec, PooledSpec
from stepfuse.runtime.cache.tensors import PoolTensors
from stepfuse.runtime.sampling.arrays import OnHost


class CpuBackend(Backend):
    arrays = OnHost()
    spare_bytes = 2**25
    tolerance = 1e-3
    direct_on_slabs = True

    def __init__(self, device: Device, rounding: Rounding | None = None) -> None:
        super().__init__(device)
        self._rounding = rounding or Rounding()

    def default_dtype(self, stored_as_float16: bool) -> mx.Dtype:
        return mx.float32

    def product(
        self, layers: list[Any], dtype: mx.Dtype, activation: Activation | None
    ) -> Product | None:
        fits = all(can_pack(layer, dtype) for layer in layers)
        return Panels(layers, self._rounding, activation) if fits else None

    def embedding(self, layer: Any, dtype: mx.Dtype, tied: Projection | None) -> Projection:
        return tied.look_up if isinstance(tied, Panels) else super().embedding(layer, dtype, tied)

    def experts(self, weights: ExpertWeights, dtype: mx.Dtype) -> Experts:
        fits = can_pack(weights.gate, dtype) and can_pack(weights.down, dtype)
        return PanelExperts(weights, self._rounding) if fits else super().experts(weights, dtype)

    def speed_up(self, model: Any, dtype: mx.Dtype) -> list[Any]:
        return stock.pack_layers(model, dtype, self._rounding)

    def probing(self, model: Any, dtype: mx.Dtype) -> AbstractContextManager[None]:
        return stock.packing_briefly(model, dtype)

    def packed_bytes(self, layer: Any, dtype: mx.Dtype) -> int:
        return panel_bytes(layer) if stock.is_packable(layer, dtype) else 0

    def int8_obstacle(self, model: Any, dtype: mx.Dtype) -> str | None:
        if reason := _why_no_kernels(dtype):
            return reason
        if not any("scales" in each and stock.is_packable(each, dtype) for each in model.modules()):
            return "it needs weights in MLX's affine or mxfp4 format, such as model.quantize makes"
        return None

    def round_activations(self) -> None:
        mx.synchronize()
        self._rounding.flag[0] = True

    def activated(self, both: mx.array, activation: Activation) -> mx.array:
        return (rows.activated if rows.fits(both, 32) else super().activated)(both, activation)

    def softmax(self, scores: mx.array) -> mx.array:
        return rows.softmax(scores) if rows.fits(scores, 16) else super().softmax(scores)

    def attention(self) -> AttentionBackend:
        return PortableAttentionBackend(self.device, self.softmax, LazyPoolTensors)

    def hidden_tensors(self) -> type[PoolTensors]:
        return LazyPoolTensors

    def mixers(self, dtype: mx.Dtype) -> MixerBackend:
        return CpuMixerBackend() if rows.has_kernels(dtype) else super().mixers(dtype)

    def encoder_ops(self, dtype: mx.Dtype) -> EncoderOps:
        return CpuEncoderOps() if rows.has_kernels(dtype) else super().encoder_ops(dtype)

    def direct_obstacle(self, layers: list[PooledSpec]) -> str | None:
        reasons = [_why_no_kernels(spec.dtype) for spec in layers]
        reasons += [obstacle(spec) for spec in layers if isinstance(spec, AttentionSpec)]
        return next(filter(None, reasons), None)

    def direct(self) -> Backend:
        return DirectCpuBackend(self.device, self._rounding)

    def free_memory(self) -> FreeMemory:
        return host_memory(for_loading=True)

    def default_budget(self) -> int:
        """Swap doesn't count."""
        return int(host_memory(for_loading=False).size * self.kv_share)

    @contextmanager
    def serving(self) -> Iterator[None]:
        yield


class DirectCpuBackend(CpuBackend):
    """It takes float32 alone."""

    def add_norm(self, width: int) -> AddNorm:
        return rows.add_norm

    def norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        """It gives the bits of the norms inside whole layers, wherever the layers are cut."""
        return rows.add_norm(x, mx.zeros_like(x), weight, eps, None)[1]

    def attention(self) -> AttentionBackend:
        return CpuAttentionBackend()

    def whole_layer(self, parts: LayerParts) -> Any:
        return layers.whole_layer(parts)

    def run_layers(
        self, calls: Sequence[LayerCall], h: mx.array, x: mx.array
    ) -> tuple[mx.array, mx.array]:
        return layers.run_layers(calls, h, x)

    def run_shards(
        self, calls: Sequence[LayerCall], norms: list[mx.array], h: mx.array, summed: RankSum
    ) -> mx.array:
        return layers.run_shards(calls, norms, h, summed)


def _why_no_kernels(dtype: mx.Dtype) -> str | None:
    if blas.library is None:
        return "the CPU's kernels aren't loaded, and they need Linux and a C compiler"
    return None if dtype == mx.float32 else 'on a CPU it needs model.dtype = "float32" or "auto"'
