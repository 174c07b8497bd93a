"""A run of fused decoder layers, as the fused decoders and the draft heads have them."""

from itertools import groupby
from typing import Any, NamedTuple

import mlx.core as mx

from stepfuse.config.progress import Advance
from stepfuse.runtime.backends.portable.layers import LayerCall, LayerParts
from stepfuse.runtime.backends.portable.linear import Projection, input_size
from stepfuse.runtime.models.fused_layers import (
    ForwardState,
    LayerBuilder,
    Mixing,
    has_local_rope,
    head_size,
)
from stepfuse.runtime.models.rotary import Rotation, tables_for, unit_vector
from stepfuse.runtime.models.seam import Layers, NetworkInputs
from stepfuse.runtime.models.shares import is_held

_POSITIONS_AT_ONCE = 2**14  # as in a large forward


class DecoderLayer(NamedTuple):
    mix: Mixing
    feed_forward: Projection
    norms: tuple[mx.array, mx.array]
    output_norms: tuple[mx.array | None, mx.array | None]
    """Both are as in `LayerParts`."""
    is_local: bool
    whole: Any
    """Set if the backend can run it in one piece. That may point into what the others hold."""


class FusedStack:
    """Takes the layers apart as it goes, so that the weights never exist twice."""

    def __init__(
        self,
        trunk: Any,
        args: Any,
        builder: LayerBuilder,
        axes: list[int] | None = None,
        advance: Advance = lambda _: None,
    ) -> None:
        """`trunk` has the `layers` and their final `norm`. `axes` are for `tables_for`. `advance`
        is told of each layer that is done."""
        self._axes, self._eps = axes, float(args.rms_norm_eps)
        layers = {at: layer for at, layer in enumerate(trunk.layers) if is_held(layer)}
        trunk.layers.clear()
        share = getattr(args, "partial_rotary_factor", 1)
        self._ropes, self._unit = _ropes(list(layers.values()), share)
        self._backend, self._loras = builder.projector.backend, builder.loras
        self._summed = builder.summed
        self._add_norm = self._backend.add_norm(args.hidden_size)
        self._residual_scale = getattr(args, "residual_multiplier", 1)
        norms = [layer.input_layernorm for layer in layers.values()] + [trunk.norm]
        self._first_norm, *next_norms = map(builder.norm, norms)
        self._blocks: list[DecoderLayer] = []
        for at, norm in zip(list(layers), next_norms, strict=True):
            self._blocks.append(_decoder_layer(layers.pop(at), at, norm, builder, args))
            advance(1)
        mx.eval(self._unit, self._ropes)

    def normed(self, h: mx.array) -> mx.array:
        """Returns what the first layer takes of this residual."""
        return self._backend.norm(h, self._first_norm, self._eps)

    def __call__(
        self,
        h: mx.array,
        x: mx.array,
        inputs: NetworkInputs,
        layers: Layers,
        extras: list[tuple[mx.array, mx.array]] | None = None,
    ) -> list[mx.array]:
        """Takes the residual and the first layer's input, and returns what a `Network` does.

        `extras` has, for the first few layers, images' tokens and more features to add to them.
        """
        state, states, extras = self._state(inputs, layers), {}, extras or []
        chosen = [at % len(self._blocks) for at in inputs.chosen_layers]

        def stretch(at: int) -> int | None:
            """Layers with equal numbers run in one piece. Those with none run part by part."""
            is_whole = self._blocks[at].whole is not None and not self._loras.in_use
            return sum(each < at for each in chosen) if is_whole and at >= len(extras) else None

        for number, indices in groupby(range(len(self._blocks) - inputs.fills), stretch):
            if number is not None:
                *_, last = own = list(indices)
                h, x = self._run_whole(own, h, x, state)
                states[last] = h
                continue
            for at in indices:
                extra = extras[at] if at < len(extras) else None
                h, x = self._run_parts(self._blocks[at], h, x, state, extra)
                states[at] = h
        if inputs.fills:
            self._blocks[-1].mix(x, state._replace(only_stores=True))
            return []
        return [inputs.keep(state) for state in (*(states[at] for at in chosen), x)]

    def store(self, x: mx.array, inputs: NetworkInputs, layers: Layers) -> None:
        """Has every layer write the KV of the same input."""
        state = self._state(inputs, layers)._replace(only_stores=True)
        for block in self._blocks:
            block.mix(x, state)

    def rotation_tables(self, length: int) -> dict[bool, mx.array]:
        """Returns each kind of RoPE's cosines and sines for this many positions."""
        starts = range(0, length, _POSITIONS_AT_ONCE)
        parts = [self._tables_for(mx.arange(at, min(at + starts.step, length))) for at in starts]
        tables = {kind: mx.concatenate([part[kind] for part in parts]) for kind in self._ropes}
        mx.eval(tables)
        return tables

    def _state(self, inputs: NetworkInputs, layers: Layers) -> ForwardState:
        positions = inputs.rope_positions
        tables = inputs.rope_tables or self._tables_for(positions)
        rotations = {
            is_local: Rotation(rope, positions, tables[is_local], self._eps)
            for is_local, rope in self._ropes.items()
        }
        return ForwardState(iter(layers.attention), layers.mixers, rotations)

    def _tables_for(self, positions: mx.array) -> dict[bool, mx.array]:
        return {
            is_local: tables_for(rope, positions, self._unit, self._axes)
            for is_local, rope in self._ropes.items()
        }

    def _run_whole(
        self, indices: list[int], h: mx.array, x: mx.array, state: ForwardState
    ) -> tuple[mx.array, mx.array]:
        blocks = [self._blocks[at] for at in indices]
        caches = [next(state.attention) for _ in blocks]
        calls = [
            LayerCall(block.whole, cache.attention, cache.index, state.rotations[block.is_local])
            for block, cache in zip(blocks, caches, strict=True)
        ]
        if self._summed:
            before = self._blocks[indices[0] - 1].norms[1] if indices[0] else self._first_norm
            *norms, last = before, *(norm for block in blocks for norm in block.norms)
            h = self._backend.run_shards(calls, norms, h, self._summed)
            x = self._backend.norm(h, last, self._eps)
        else:
            h, x = self._backend.run_layers(calls, h, x)
        for cache in caches:
            cache.output = x
        return h, x

    def _run_parts(
        self,
        block: DecoderLayer,
        h: mx.array,
        x: mx.array,
        state: ForwardState,
        extra: tuple[mx.array, mx.array] | None,
    ) -> tuple[mx.array, mx.array]:
        h, x = self._add(block, 0, h, block.mix(x, state), None)
        return self._add(block, 1, h, block.feed_forward(x), extra)

    def _add(
        self,
        block: DecoderLayer,
        half: int,
        h: mx.array,
        delta: mx.array,
        extra: tuple[mx.array, mx.array] | None,
    ) -> tuple[mx.array, mx.array]:
        """Adds half a layer's output to the residual. Returns that, and the next half's input."""
        summed, norm, delta = self._summed, block.norms[half], scaled(delta, self._residual_scale)
        if summed and block.whole is not None:
            # In the order of `run_shards`, or a row's bits would depend on others' adapters.
            h = summed.over_ranks(delta + h if summed.is_first else delta)
            return h, self._backend.norm(h, norm, self._eps)
        delta = summed.over_ranks(delta) if summed else delta
        if extra:
            delta = delta.at[extra[0]].add(extra[1])
        return self._add_norm(h, delta, norm, self._eps, block.output_norms[half])


def scaled(x: mx.array, factor: Any) -> mx.array:
    return x if factor == 1 else x * factor


def _ropes(layers: list[Any], share: float) -> tuple[dict[bool, Any], mx.array]:
    """Returns each kind of RoPE, and the unit vector for the `share` of a head that they turn."""
    attention = [layer.self_attn for layer in layers if "self_attn" in layer]
    ropes = {has_local_rope(each): each.rope for each in attention}
    return ropes, unit_vector(int(head_size(attention[0]) * share) if attention else 2)


def _decoder_layer(
    layer: Any, index: int, next_norm: mx.array, builder: LayerBuilder, args: Any
) -> DecoderLayer:
    path, attention, is_local, whole = f"layers.{index}", None, False, None
    # The first layer of an EAGLE head attends over something wider than its residual.
    is_wider = "self_attn" in layer and input_size(layer.self_attn.q_proj) > args.hidden_size
    if "linear_attn" in layer:
        mix = builder.gated_delta(f"{path}.linear_attn", layer.linear_attn)
    else:
        mix, attention = builder.attention(f"{path}.self_attn", layer.self_attn)
        is_local = has_local_rope(layer.self_attn)
    name = "mlp" if "mlp" in layer else "block_sparse_moe"
    feed_forward, feed = builder.feed_forward(f"{path}.{name}", layer[name])
    norms = builder.norm(layer.post_attention_layernorm), next_norm
    output_norms: tuple[mx.array | None, mx.array | None] = None, None
    if builder.is_gemma:
        output_norms = norms[0], builder.norm(layer.post_feedforward_layernorm)
        norms = builder.norm(layer.pre_feedforward_layernorm), next_norm
    if attention and feed and not is_wider and not (builder.summed and builder.is_gemma):
        factors = getattr(args, "residual_multiplier", 1), args.rms_norm_eps
        parts = LayerParts(attention, feed, norms, output_norms, *factors)
        whole = builder.projector.backend.whole_layer(parts)
    return DecoderLayer(mix, feed_forward, norms, output_norms, is_local, whole)
