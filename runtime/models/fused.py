"""The most used decoders in as few operations as it takes. It is optional, and probed."""

from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchGLU

from stepfuse.config.progress import Advance
from stepfuse.runtime.backends.portable.linear import Projection
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.fused_layers import (
    ForwardState,
    LayerBuilder,
    Mixing,
    has_local_rope,
    head_size,
)
from stepfuse.runtime.models.projections import Projector, has_plain_experts
from stepfuse.runtime.models.rotary import Rotation, unit_vector
from stepfuse.runtime.models.seam import Layers, NetworkInputs

_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "gpt_oss", "gemma3_text")
_LINEAR = {
    nn.Linear: {"weight", "bias"},
    nn.QuantizedLinear: {"weight", "bias", "scales", "biases"},
}


def can_fuse(model: Any) -> bool:
    text = _text_model(model)
    if _family(text) not in _FAMILIES or getattr(text.args, "rope_traditional", False):
        return False
    switches = {name: each for name, each in text.named_modules() if isinstance(each, SwitchGLU)}
    projections = (
        module
        for name, module in text.named_modules()
        if "_proj" in (parts := name.rpartition("."))[2] and parts[0] not in switches
    )
    plain = all(set(module) <= _LINEAR.get(type(module), set()) for module in projections)
    return plain and all(map(has_plain_experts, switches.values()))


def _text_model(model: Any) -> Any:
    return model.get("language_model", model)


def _family(model: Any) -> str:
    return type(model).__module__.removeprefix("mlx_lm.models.")


class DecoderLayer(NamedTuple):
    mix: Mixing
    feed_forward: Projection
    norms: tuple[mx.array, mx.array]
    """The weights for the input of `feed_forward`, and then for that of whatever comes next."""
    output_norms: tuple[mx.array | None, mx.array | None]
    """Gemma also norms what each of the two adds to the residual."""


class FusedNetwork:
    """Takes the model's layers apart as it goes, so that the weights never exist twice."""

    def __init__(
        self,
        model: Any,
        projector: Projector,
        loras: LoraWeights,
        axes: list[int] | None,
        advance: Advance,
    ) -> None:
        """`axes` are for `Rotation`. `advance` is told of each layer that is done."""
        model, (dtype, backend) = _text_model(model), projector
        trunk, args = model.model, model.args
        builder = LayerBuilder(projector, loras, is_gemma=_family(model) == "gemma3_text")
        self._axes, self._dtype, self._eps = axes, dtype, float(args.rms_norm_eps)
        self._ropes, self._unit = _ropes(trunk.layers, getattr(args, "partial_rotary_factor", 1))
        self._add_norm = backend.add_norm(args.hidden_size)
        norms = [layer.input_layernorm for layer in trunk.layers] + [trunk.norm]
        self._first_norm, *next_norms = map(builder.norm, norms)
        self._blocks: list[DecoderLayer] = []
        for at, norm in enumerate(next_norms):
            self._blocks.append(_decoder_layer(trunk.layers.pop(0), f"layers.{at}", norm, builder))
            advance(1)
        self._embedding, self._embedding_scale = trunk.embed_tokens, None
        if builder.is_gemma:  # rounded as it was in training
            self._embedding_scale = mx.array(args.hidden_size**0.5, mx.bfloat16).item()
        self._head = projector.joined([model.get("lm_head", trunk.embed_tokens)])
        if "scales" in self._embedding:
            self._embedding.set_dtype(dtype)
        mx.eval(self._unit, self._embedding, self._ropes)

    def __call__(self, inputs: NetworkInputs, layers: Layers) -> list[mx.array]:
        eps = self._eps
        rotations = {
            is_local: Rotation(rope, inputs.rope_positions, self._unit, self._axes, eps)
            for is_local, rope in self._ropes.items()
        }
        state = ForwardState(iter(layers.attention), layers.mixers, rotations)
        h = self._embedding(inputs.tokens).astype(self._dtype)
        h = h * self._embedding_scale if self._embedding_scale else h
        extras: list[mx.array] = []
        if inputs.images:
            where, features = inputs.images
            h[where], *extras = (features[:, at] for at in range(features.shape[1]))
        x, states = mx.fast.rms_norm(h, self._first_norm, eps), []
        for mix, feed_forward, norms, output_norms in self._blocks:
            h, x = self._add_norm(h, mix(x, state), norms[0], eps, output_norms[0])
            delta = feed_forward(x)
            if extras:
                delta = delta.at[where].add(extras.pop(0))
            h, x = self._add_norm(h, delta, norms[1], eps, output_norms[1])
            states.append(h)
        return [inputs.keep(state) for state in (*(states[at] for at in inputs.chosen_layers), x)]

    def head(self, hidden: mx.array) -> mx.array:
        return self._head(hidden)


def _ropes(layers: list[Any], share: float) -> tuple[dict[bool, Any], mx.array]:
    """Returns each kind of RoPE, and the unit vector for the `share` of a head that they turn."""
    attention = [layer.self_attn for layer in layers if "self_attn" in layer]
    ropes = {has_local_rope(each): each.rope for each in attention}
    return ropes, unit_vector(int(head_size(attention[0]) * share))


def _decoder_layer(
    layer: Any, path: str, next_norm: mx.array, builder: LayerBuilder
) -> DecoderLayer:
    if "linear_attn" in layer:
        mix = builder.gated_delta(f"{path}.linear_attn", layer.linear_attn)
    else:
        mix = builder.attention(f"{path}.self_attn", layer.self_attn)
    feed_forward = builder.feed_forward(f"{path}.mlp", layer.mlp)
    between = builder.norm(layer.post_attention_layernorm)
    if not builder.is_gemma:
        return DecoderLayer(mix, feed_forward, (between, next_norm), (None, None))
    before, after = (builder.norm(layer[f"{at}_feedforward_layernorm"]) for at in ("pre", "post"))
    return DecoderLayer(mix, feed_forward, (before, next_norm), (between, after))
