"""The packed forward: tokens from any number of sequences, with no padding between them."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.attention import (
    AttentionBackend,
    Inputs,
    Ints,
    Run,
    Selection,
    select,
)
from stepfuse.runtime.cache.block_pool import round_up
from stepfuse.runtime.cache.manager import Sequence
from stepfuse.runtime.cache.tensors import CacheSpec
from stepfuse.runtime.engine.messages import MaskedSpan
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.images import overlaps, rope_positions
from stepfuse.runtime.models.seam import Layer, Network, Sight
from stepfuse.runtime.models.vision import VisionEncoder

# Tracing costs a few steps' worth of host time, so a shape is compiled only once it has recurred.
SIGHTINGS_TO_COMPILE = 3
_COMPILED_SHAPES = 64
# Where the reader allows padding, a forward up to this size runs as one of a few compiled shapes,
# whatever its rows bring. Each of its tokens gets logits, which at this size costs next to nothing.
PADDED_TOKENS = 256


class Span(NamedTuple):
    """The next `size` tokens of a sequence. The last `wanted` of them get logits."""

    sequence: Sequence
    size: int
    wanted: int
    masked_span: MaskedSpan | None = None
    """The tokens end with this, and its masked ones get the logits instead."""

    def kept(self, end: int) -> Iterable[int]:
        """The indices that get logits, in a forward where it ends before `end`."""
        if not self.masked_span:
            return range(end - self.wanted, end)
        return (end - len(self.masked_span.tokens) + at for at in self.masked_span.masked)

    def reach(self) -> tuple[int, ...]:
        """The last position that each token sees, unless that is always its own."""
        start, size = self.sequence.length, self.sequence.block_length
        if size == 1 and not self.masked_span:
            return ()
        end, uncommitted = (
            start + self.size,
            len(self.masked_span.tokens) if self.masked_span else 0,
        )
        known = (at - at % size + size - 1 for at in range(start, end - uncommitted))
        return (*known, *[end - 1] * uncommitted)


class ForwardOutput(NamedTuple):
    """A forward that has been built and not started."""

    logits: mx.array | None
    early: mx.array
    """Evaluating this starts the first part of the forward."""
    everything: list[Any]
    compiled: bool


class _Shape(NamedTuple):
    plans: tuple[Hashable, ...]
    positions: Ints
    keep: Selection
    rope: Ints | None
    adapters: tuple[int, Ints] | None
    """The bank's version, and each token's slot."""
    image_tokens: Ints | None
    """The tokens that are a picture's."""


class PackedForward:
    runs_ahead = True

    def __init__(
        self,
        network: Network,
        layers: list[CacheSpec],
        attention: AttentionBackend,
        compile: bool,
        loras: LoraWeights,
        encoder: VisionEncoder | None = None,
    ) -> None:
        self._loras, self._loras_version, self._encoder = loras, loras.version, encoder
        self.groups = Counter(layers)
        """The number of layers in each group. A sequence's holdings are in this order."""
        self._places = [
            (list(self.groups).index(spec), layers[:at].count(spec))
            for at, spec in enumerate(layers)
        ]
        self._network, self._attention, self._compile = network, attention, compile
        self._sightings: Counter[Hashable] = Counter()
        self._compiled: OrderedDict[tuple[_Shape, Hashable], Callable[..., Any]] = OrderedDict()

    def build(self, spans: list[Span], tokens: mx.array) -> ForwardOutput:
        """`tokens` are the spans' own, in order. The caller advances the sequences' lengths."""
        size, keep = len(tokens), _wanted(spans)
        decoding = len(keep) == size == len(spans)
        image_tokens, features = self._images(spans)
        padded = (
            self._attention.in_place and (decoding or size <= PADDED_TOKENS) and not image_tokens
        )
        inputs = Inputs(round_up(size) if padded else None)
        shape = self._plan(spans, keep, image_tokens, inputs)
        if padded and round_up(size) > size:
            tokens = mx.pad(tokens, (0, round_up(size) - size))
        pools = [
            pool.addresses if self._attention.in_place else pool.arrays for pool in inputs.pools
        ]
        compiled = None
        if self._compile and (decoding or padded) and not image_tokens:
            compiled = self._compiled_for(shape, tuple(pool[0].shape for pool in pools))
        logits, early, last, written = (compiled or partial(self._run, shape, features))(
            tokens, inputs.array(), pools
        )
        for pool, arrays in zip(inputs.pools, written, strict=False):
            pool.arrays = arrays
        if not keep:
            return ForwardOutput(None, early, [last, written], compiled is not None)
        if len(logits) > len(keep):
            whole_run = keep[-1] - keep[0] < len(keep)
            logits = logits[keep[0] : keep[-1] + 1] if whole_run else logits[mx.array(keep)]
        return ForwardOutput(logits, early, [logits, written], compiled is not None)

    def rewind(self, sequence: Sequence) -> None:
        """Nothing to do: positions past a sequence's length are simply written again."""

    def _images(self, spans: list[Span]) -> tuple[list[int], mx.array | None]:
        """The forward's tokens that belong to pictures, and their features."""
        indices: list[int] = []
        parts, first = [], 0
        for sequence, size, *_ in spans:
            for image, own, at in overlaps(
                sequence.images, sequence.length, sequence.length + size
            ):
                assert self._encoder
                parts.append(self._encoder.features(image)[own])
                indices += range(first + at, first + at + len(parts[-1]))
            first += size
        return indices, mx.concatenate(parts) if parts else None

    def _plan(
        self, spans: list[Span], keep: list[int], image_tokens: list[int], inputs: Inputs
    ) -> _Shape:
        positions: list[int] = []
        runs: list[list[Run]] = [[] for _ in self.groups]
        for span in spans:
            sequence, size, reach = span.sequence, span.size, span.reach()
            first, start = len(positions), sequence.length
            positions += range(start, start + size)
            for group, table in zip(runs, sequence.block_tables, strict=True):
                table.wrote(start + size)
                group.append(Run(table, first, start, size, reach))
        if inputs.padded_size:
            positions += [0] * (inputs.padded_size - len(positions))
            keep = list(range(inputs.padded_size))
        plans = (self._attention.plan(group, inputs) for group in runs)
        size = len(positions)
        return _Shape(
            tuple(plans),
            inputs.ints(positions),
            inputs.selection(keep or [0]),
            _rope(spans, size, bool(image_tokens), inputs),
            self._adapters(spans, size, inputs),
            inputs.ints(image_tokens) if image_tokens else None,
        )

    def _adapters(self, spans: list[Span], size: int, inputs: Inputs) -> tuple[int, Ints] | None:
        if not any(span.sequence.adapter for span in spans):
            return None
        slots = [self._loras.slot(s.sequence.adapter) for s in spans for _ in range(s.size)]
        return self._loras.version, inputs.ints(slots + [-1] * (size - len(slots)))

    def _run(
        self,
        shape: _Shape,
        features: mx.array | None,
        tokens: mx.array,
        ints: mx.array,
        pools: list[list[mx.array]],
    ) -> tuple[mx.array, mx.array, mx.array, list[list[mx.array]]]:
        positions = shape.positions.of(ints)
        keep = partial(select, selection=shape.keep, ints=ints)
        groups = [self._attention.attention(plan, ints, positions, pools) for plan in shape.plans]
        layers = [Layer(positions, keep, groups[group], index) for group, index in self._places]
        image_tokens = (
            None
            if features is None or not shape.image_tokens
            else (shape.image_tokens.of(ints), features)
        )
        sight = Sight(shape.rope.of(ints) if shape.rope else positions, image_tokens)
        with self._loras.applying(shape.adapters[1].of(ints) if shape.adapters else None):
            logits = self._network(tokens, layers, sight)
        written = [] if self._attention.in_place else pools
        return logits, layers[len(layers) // 4].output, layers[-1].output, written

    def _compiled_for(self, shape: _Shape, pools: Hashable) -> Callable[..., Any] | None:
        key = (shape, pools)
        if self._loras.version != self._loras_version:  # or they would keep old stacks alive
            self._loras_version = self._loras.version
            for stale in [k for k in self._compiled if k[0].adapters]:
                del self._compiled[stale]
        if key in self._compiled:
            self._compiled.move_to_end(key)
            return self._compiled[key]
        if len(self._sightings) > 1024:
            self._sightings.clear()
        self._sightings[key] += 1
        if self._sightings[key] < SIGHTINGS_TO_COMPILE:
            return None
        if len(self._compiled) == _COMPILED_SHAPES:
            self._compiled.popitem(last=False)
        self._compiled[key] = mx.compile(partial(self._run, shape, None))
        return self._compiled[key]


def _wanted(spans: list[Span]) -> list[int]:
    """The indices of the tokens that get logits."""
    ends = accumulate(span.size for span in spans)
    return [at for span, end in zip(spans, ends, strict=True) for at in span.kept(end)]


def _rope(spans: list[Span], size: int, image_tokens: bool, inputs: Inputs) -> Ints | None:
    """The positions for RoPE, if pictures make them differ from those in the KV."""
    if not any(image.grid for span in spans for _, image in span.sequence.images[:1]):
        return None
    own = [rope_positions(s.images, s.length, s.length + count) for s, count, *_ in spans]
    positions = np.concatenate(own, axis=1)
    return inputs.ints(
        positions if image_tokens else np.pad(positions[0], (0, size - positions.shape[1]))
    )
