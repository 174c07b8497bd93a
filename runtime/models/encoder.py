"""Runs whole texts through a bidirectional encoder, packed with no padding and with no KV."""

from collections import Counter, deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from stepfuse.config.errors import ModelError
from stepfuse.config.progress import stage
from stepfuse.runtime.backends.portable.encoder import ACTIVATIONS, AfterAttention, Norm, Queries
from stepfuse.runtime.backends.portable.linear import Projection
from stepfuse.runtime.models.forward import Forward, ForwardBatch, ForwardOutput
from stepfuse.runtime.models.projections import Projector


class EncoderLayerParts(NamedTuple):
    """A layer's modules. Each norm follows the sum of the residual with a half of the layer."""

    qkv: list[Any]
    output: Any
    up: Any
    down: Any
    norms: tuple[Any, Any]
    band: int | None = None
    """How far a token sees to either side."""
    rope_base: float | None = None


class EncoderParts(NamedTuple):
    tokens: Any
    norm: Any
    layers: list[EncoderLayerParts]
    heads: int
    activation: str
    max_tokens: int
    positions: Any = None
    first_position: int = 0
    token_types: Any = None
    gated: bool = False
    """The up projection gives what is activated, and then what that is multiplied by."""
    norms_residual: bool = True
    """As in BERT. Otherwise the residual goes around each norm."""


class _Layer(NamedTuple):
    qkv: Projection
    after_attention: AfterAttention
    last_norm: Norm
    band: int | None
    rope_base: float | None


class EncoderForward(Forward):
    def __init__(self, parts: EncoderParts, projector: Projector) -> None:
        """Empties `parts.layers` as it goes, so that the weights never exist twice."""
        if parts.activation not in ACTIVATIONS:
            raise ModelError(f"the activation {parts.activation} is not supported")
        dtype, backend = projector
        self.groups = Counter()
        self._parts, self._ops = parts, backend.encoder_ops(dtype)
        self._piece = backend.device.encoder_piece
        self._embed: list[Projection | None] = [
            None if layer is None else backend.embedding(layer, dtype, None)
            for layer in (parts.tokens, parts.positions, parts.token_types)
        ]
        self._norm, self._layers = _norm(parts.norm, dtype), []
        with stage("preparing weights", len(parts.layers)) as advance:
            while parts.layers:
                own = parts.layers.pop(0)
                modules = own.qkv, [own.output], [own.up], [own.down]
                qkv, output, up, down = map(projector.joined, modules)
                first, last = (_norm(each, dtype) for each in own.norms)
                rest = AfterAttention(
                    output, first, up, down, parts.activation, parts.gated, parts.norms_residual
                )
                self._layers.append(_Layer(qkv, rest, last, own.band, own.rope_base))
                advance(1)

    def build(self, batch: ForwardBatch, tokens: mx.array) -> ForwardOutput:
        """The tokens go through each layer in pieces, which keeps every slice of work short."""
        ops, parts, slices = self._ops, self._parts, deque[mx.array]()
        cuts = np.linspace(0, len(tokens), -(-len(tokens) // self._piece) + 1).astype(int).tolist()
        pieces = [slice(*ends) for ends in pairwise(cuts)]
        attention = {
            band: [ops.attention(_queries(batch, piece, band), parts.heads) for piece in pieces]
            for band in {layer.band for layer in self._layers}
        }
        positions = mx.array(batch.positions, mx.int32)
        embedded = self._embeddings(batch, tokens, positions)
        xs = [ops.norm(embedded[piece], self._norm) for piece in pieces]
        hs, size = list(xs), embedded.shape[1] // parts.heads
        ropes = {
            base: [_rope(positions[piece], size, base) for piece in pieces]
            for base in {layer.rope_base for layer in self._layers}
        }
        for layer in self._layers:
            turns = zip(ropes[layer.rope_base], xs, strict=True)
            slices += (own := [turn(ops.linear(layer.qkv, x)) for turn, x in turns])
            qkv = _joined(own)
            for at, attend in enumerate(attention[layer.band]):
                total = ops.after_attention(layer.after_attention, hs[at], mixed := attend(qkv))
                xs[at] = ops.norm(total, layer.last_norm)
                hs[at] = xs[at] if parts.norms_residual else total
                slices += (mixed, xs[at])
        states = _joined(xs)
        if len(batch.wanted) < len(states):
            states = states[mx.array(batch.wanted)]
        return ForwardOutput(states, states, [], False, slices)

    def _embeddings(self, batch: ForwardBatch, tokens: mx.array, positions: mx.array) -> mx.array:
        of_tokens, of_positions, of_types = self._embed
        assert of_tokens
        words = of_tokens(tokens)
        if not (of_positions and of_types):
            return words
        types = np.minimum(batch.token_types, len(self._parts.token_types.weight) - 1)
        places = of_positions(positions + self._parts.first_position)
        return words + of_types(mx.array(types)) + places


def _norm(module: Any, dtype: mx.Dtype) -> Norm:
    weight = module.weight.astype(dtype)
    mx.eval(tensors := (weight, module.get("bias", mx.zeros_like(weight)).astype(dtype)))
    return Norm(*tensors, module.eps)


def _joined(pieces: list[mx.array]) -> mx.array:
    return mx.concatenate(pieces) if pieces[1:] else pieces[0]


def _queries(batch: ForwardBatch, piece: slice, band: int | None) -> Queries:
    ends = batch.sizes.cumsum()
    starts = ends - batch.sizes
    rows = np.stack(
        [starts, ends, np.maximum(starts, piece.start), np.minimum(ends, piece.stop)], 1
    )
    return Queries(rows[rows[:, 2] < rows[:, 3]], int(ends[-1]) if band is None else band)


def _rope(positions: mx.array, size: int, base: float | None) -> Callable[[mx.array], mx.array]:
    """Returns what turns the queries and keys in `[tokens, 3 * hidden]`."""
    if base is None:
        return lambda qkv: qkv
    angles = positions[:, None, None] * mx.array(
        base ** -(np.arange(0, size, 2) / size), mx.float32
    )
    cos, sin = mx.cos(angles), mx.sin(angles)

    def turn(qkv: mx.array) -> mx.array:
        both, values = mx.split(qkv, [qkv.shape[1] // 3 * 2], axis=1)
        low, high = mx.split(both.reshape(len(qkv), -1, size), 2, axis=2)
        turned = mx.concatenate([low * cos - high * sin, low * sin + high * cos], axis=2)
        return mx.concatenate([turned.flatten(1).astype(qkv.dtype), values], axis=1)

    return turn
