"""Builds the parts of a fused decoder layer from the modules of one of mlx-lm's."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.smollm3 import NoPE

from stepfuse.runtime.backends.attention import HeadWeights
from stepfuse.runtime.backends.portable.activations import Activation
from stepfuse.runtime.backends.portable.gated_delta import DeltaWeights
from stepfuse.runtime.backends.portable.layers import (
    AttentionParts,
    DenseParts,
    RankSum,
    RoutedParts,
)
from stepfuse.runtime.backends.portable.linear import Projection
from stepfuse.runtime.models.adapters import LoraWeights, Site
from stepfuse.runtime.models.projections import Projector
from stepfuse.runtime.models.rotary import Rotation
from stepfuse.runtime.models.seam import AttentionLayer, MixerLayer


class ForwardState(NamedTuple):
    """What the layers of one forward draw on, each in its turn."""

    attention: Iterator[AttentionLayer]
    mixers: Iterator[MixerLayer]
    rotations: dict[bool, Rotation]
    """By `has_local_rope`."""
    only_stores: bool = False
    """An attention layer writes its KV, and gives nothing of use."""


Mixing = Callable[[mx.array, ForwardState], mx.array]


def has_local_rope(attention: Any) -> bool:
    """Gemma's layers with a window turn at frequencies of their own, and some of SmolLM3's at 0."""
    return bool(getattr(attention, "is_sliding", False)) or isinstance(attention.rope, NoPE)


class _Adapted(NamedTuple):
    plain: Projection
    loras: LoraWeights
    site: Site

    def __call__(self, x: mx.array) -> mx.array:
        return self.loras.added(self.site, x, self.plain(x))


class LayerBuilder(NamedTuple):
    """Nothing that it returns holds on to a module, so the stock weights can be freed."""

    projector: Projector
    loras: LoraWeights
    is_gemma: bool
    summed: RankSum | None = None

    def norm(self, module: Any) -> mx.array:
        weight: mx.array = module.weight.astype(self.projector.dtype)
        mx.eval(weight := weight + 1 if self.is_gemma else weight)
        return weight

    def attention(self, path: str, module: Any) -> tuple[Mixing, AttentionParts]:
        inputs = self._joined(path, module, "q_proj", "k_proj", "v_proj")
        output, is_local = self._joined(path, module, "o_proj"), has_local_rope(module)
        count, size = head_count(module), head_size(module)
        norm = sinks = None
        if "q_norm" in module:
            kv_heads = len(module.k_proj.weight) // size
            norms = [self.norm(module.q_norm)] * count + [self.norm(module.k_norm)] * kv_heads
            norm = mx.stack(norms)
        if "sinks" in module:
            sinks = module.sinks.astype(self.projector.dtype)
        heads = HeadWeights(norm, sinks, gated=len(module.q_proj.weight) > count * size)
        mx.eval([norm, sinks])
        scale = module.sm_scale if "sinks" in module else module.scale

        def attend(x: mx.array, state: ForwardState) -> mx.array:
            layer, qkv = next(state.attention), inputs(x).reshape(len(x), -1, size)
            rotation = state.rotations[is_local]
            if state.only_stores:
                layer.output = layer.attention.store(layer.index, qkv, rotation, heads)
                return x
            layer.output = layer.attention.fused(layer.index, qkv, rotation, heads, scale)
            return output(layer.output.flatten(1))

        return attend, AttentionParts(inputs.plain, output.plain, heads, scale)

    def gated_delta(self, path: str, module: Any) -> Mixing:
        inputs = self._joined(path, module, *(f"in_proj_{name}" for name in ("qkv", "z", "b", "a")))
        output, dtype = self._joined(path, module, "out_proj"), self.projector.dtype
        taps = mx.contiguous(module.conv1d.weight.squeeze(2).astype(dtype))
        sizes = module.num_v_heads, module.num_k_heads, module.head_k_dim, module.head_v_dim
        log_rate, dt_bias = (module[name].astype(mx.float32) for name in ("A_log", "dt_bias"))
        weights = DeltaWeights(*sizes, log_rate, dt_bias, self.norm(module.norm), module.norm.eps)
        steps = self.projector.backend.delta_steps(weights)
        mx.eval(taps, log_rate, dt_bias)

        def mix(x: mx.array, state: ForwardState) -> mx.array:
            projected = inputs(x)
            convolved = next(state.mixers).convolve(projected, taps, silu=True)
            mixed = next(state.mixers).recur(steps.before(convolved, projected), delta=True)
            return output(steps.after(mixed, projected))

        return mix

    def feed_forward(
        self, path: str, module: Any
    ) -> tuple[Projection, DenseParts | RoutedParts | None]:
        """Returns no parts for one that has a shared expert."""
        if "gate_proj" in module:
            return self._dense(path, module)
        if "router" not in module:
            router, switch = self._joined(path, module, "gate"), module.switch_mlp
            count, normalised = module.top_k, module.norm_topk_prob
        elif "experts" in module:  # gpt-oss
            router, switch = self._joined(path, module, "router"), module.experts
            count, normalised = module.num_experts_per_tok, True
        else:  # Granite
            router = self._joined(f"{path}.router", module.router, "layer")
            switch, count, normalised = module["switch_mlp"], module.router.top_k, True
        experts = self.projector.experts(switch)

        def routed(x: mx.array) -> mx.array:
            return experts.routed(x, router(x), count, normalised)

        if "shared_expert" not in module:
            return routed, RoutedParts(router.plain, experts, count, normalised)
        shared, _ = self._dense(f"{path}.shared_expert", module.shared_expert)
        share = self._joined(path, module, "shared_expert_gate")
        sigmoid = self.projector.backend.sigmoid
        return lambda x: routed(x) + shared(x) * sigmoid(share(x)), None

    def _dense(self, path: str, module: Any) -> tuple[Projection, DenseParts]:
        activation: Activation = "gelu" if self.is_gemma else "silu"
        loras, backend = self.loras, self.projector.backend
        halves = loras.site(f"{path}.gate_proj", f"{path}.up_proj")
        gated, both = self.projector.gated(module.gate_proj, module.up_proj, activation)
        down = self._joined(path, module, "down_proj")

        def feed(x: mx.array) -> mx.array:
            if loras.changes(halves):
                return down(backend.activated(loras.added(halves, x, both(x)), activation))
            return down(gated(x))

        return feed, DenseParts(gated, down.plain)

    def _joined(self, path: str, module: Any, *names: str) -> _Adapted:
        site = self.loras.site(*(f"{path}.{name}" for name in names))
        return _Adapted(self.projector.joined([module[name] for name in names]), self.loras, site)


def head_count(attention: Any) -> int:
    return int(getattr(attention, "n_heads", None) or attention.num_attention_heads)


def head_size(attention: Any) -> int:
    size = getattr(attention, "head_dim", None)
    return int(size or len(attention.q_proj.weight) // head_count(attention))
