"""The Llama and Qwen decoder in as few operations as it takes. It is optional, and probed."""

from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from stepfuse.config.progress import Advance
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.projections import Projection, Projector
from stepfuse.runtime.models.seam import Layer, NetworkInputs

_FAMILY = {f"mlx_lm.models.{name}" for name in ("llama", "qwen2", "qwen3")}
_LINEAR = {
    nn.Linear: {"weight", "bias"},
    nn.QuantizedLinear: {"weight", "bias", "scales", "biases"},
}


def can_fuse(model: Any) -> bool:
    if type(model).__module__ not in _FAMILY or getattr(model.args, "rope_traditional", False):
        return False
    projections = [module for name, module in model.named_modules() if name.endswith("_proj")]
    return all(set(module) <= _LINEAR.get(type(module), set()) for module in projections)


class DecoderLayer(NamedTuple):
    qkv: Projection
    head_norm: mx.array | None
    """The weights of the query heads' norm and then the key heads', `[heads, dim]`."""
    scale: float
    output: Projection
    mlp_norm: mx.array
    hidden: Projection
    down: Projection
    next_norm: mx.array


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
        """`axes` says which of a token's three positions turns each of RoPE's frequencies.

        `advance` is told of each layer that is done.
        """
        dtype, backend = projector
        self._axes = axes
        trunk, args = model.model, model.args
        first = trunk.layers[0].self_attn
        self._dtype, self._eps, self._rope = dtype, float(args.rms_norm_eps), first.rope
        self._head_dim = first.q_proj.weight.shape[0] // first.n_heads
        self._add_norm = backend.add_norm(args.hidden_size)
        norms = [layer.input_layernorm for layer in trunk.layers] + [trunk.norm]
        self._first_norm, *next_norms = (norm.weight.astype(dtype) for norm in norms)
        self._blocks: list[DecoderLayer] = []
        for at, norm in enumerate(next_norms):
            self._blocks.append(_decoder_layer(trunk.layers.pop(0), at, norm, projector, loras))
            advance(1)
        self._embedding = trunk.embed_tokens
        self._head = projector.joined([model.get("lm_head", trunk.embed_tokens)])
        if "scales" in self._embedding:
            self._embedding.set_dtype(dtype)
        # Rotating this gives the cosines and sines, however the model scales its frequencies.
        self._unit = (mx.arange(self._head_dim) < self._head_dim // 2).astype(mx.float32)
        mx.eval(self._first_norm, self._unit, self._embedding, self._rope)

    def __call__(self, inputs: NetworkInputs, layers: list[Layer]) -> list[mx.array]:
        count, eps = len(inputs.tokens), self._eps
        rotary = Rotation(self._rope, inputs.rope_positions, self._unit, self._axes, eps)
        h = self._embedding(inputs.tokens).astype(self._dtype)
        extras: list[mx.array] = []
        if inputs.images:
            where, features = inputs.images
            h[where], *extras = (features[:, at] for at in range(features.shape[1]))
        x, states = mx.fast.rms_norm(h, self._first_norm, eps), []
        for block, layer in zip(self._blocks, layers, strict=True):
            qkv = block.qkv(x).reshape(count, -1, self._head_dim)
            layer.output = layer.attention.fused(
                layer.index, qkv, rotary, block.head_norm, block.scale
            )
            h, x = self._add_norm(h, block.output(layer.output.flatten(1)), block.mlp_norm, eps)
            delta = block.down(block.hidden(x))
            if extras:
                delta = delta.at[where].add(extras.pop(0))
            h, x = self._add_norm(h, delta, block.next_norm, eps)
            states.append(h)
        return [inputs.keep(state) for state in (*(states[at] for at in inputs.chosen_layers), x)]

    def head(self, hidden: mx.array) -> mx.array:
        return self._head(hidden)


class Rotation:
    def __init__(
        self, rope: Any, positions: mx.array, unit: mx.array, axes: list[int] | None, eps: float
    ) -> None:
        self._rope, self._positions, self.eps = rope, positions, eps
        units = mx.contiguous(mx.broadcast_to(unit, (positions.size, 1, 1, len(unit))))
        self.tables: mx.array = rope(units, offset=positions.flatten()).flatten(1)
        if axes and positions.ndim == 2:
            tables = self.tables.reshape(3, -1, len(unit))
            self.tables = mx.take_along_axis(tables, mx.array([[axes * 2]]), axis=0)[0]

    def __call__(self, heads: mx.array, norm: mx.array | None) -> mx.array:
        if norm is not None:
            heads = mx.fast.rms_norm(heads, None, self.eps) * norm
        if self._positions.ndim == 1:
            turned: mx.array = self._rope(heads[:, :, None], offset=self._positions)
            return turned.squeeze(2)
        (low, high), (cos, sin) = mx.split(heads, 2, -1), mx.split(self.tables[:, None], 2, -1)
        return mx.concatenate([low * cos - high * sin, low * sin + high * cos], -1).astype(
            heads.dtype
        )


def _decoder_layer(
    layer: Any, index: int, next_norm: mx.array, projector: Projector, loras: LoraWeights
) -> DecoderLayer:
    def adapted(owner: str, *names: str) -> Projection:
        site = loras.site(*(f"layers.{index}.{owner}.{name}" for name in names))
        product = projector.joined([layer[owner][name] for name in names])
        return lambda x: loras.added(site, x, product(x))

    def hidden(x: mx.array) -> mx.array:
        if loras.changes(halves):
            return projector.backend.activated(loras.added(halves, x, both(x)))
        return gated(x)

    halves = loras.site(f"layers.{index}.mlp.gate_proj", f"layers.{index}.mlp.up_proj")
    gated, both = projector.gated(layer.mlp.gate_proj, layer.mlp.up_proj)
    attention, dtype = layer.self_attn, projector.dtype
    head_norm = None
    if "q_norm" in attention:
        weights = [attention.q_norm.weight] * attention.n_heads
        weights += [attention.k_norm.weight] * attention.n_kv_heads
        head_norm = mx.stack(weights).astype(dtype)
    block = DecoderLayer(
        adapted("self_attn", "q_proj", "k_proj", "v_proj"),
        head_norm,
        attention.scale,
        adapted("self_attn", "o_proj"),
        layer.post_attention_layernorm.weight.astype(dtype),
        hidden,
        adapted("mlp", "down_proj"),
        next_norm,
    )
    mx.eval([part for part in block if isinstance(part, mx.array)])
    return block
