"""The packed forward: tokens from any number of sequences, with no padding between them."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.attention import (
    AttentionBackend,
    Inputs,
    Ints,
    PoolRows,
    Selection,
    select,
)
from stepfuse.runtime.backends.mixers import MixerBackend
from stepfuse.runtime.cache.block_pool import round_up
from stepfuse.runtime.cache.spec import AttentionSpec, CacheSpec, OwnSpec
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.forward import Forward, ForwardBatch, ForwardOutput, Recorder
from stepfuse.runtime.models.own_cache import OwnCacheRows
from stepfuse.runtime.models.seam import AttentionLayer, Layers, MixerLayer, Network, NetworkInputs
from stepfuse.runtime.models.vision import VisionEncoder

# Tracing costs a few steps' worth of host time, so a shape is compiled only once it has recurred.
SIGHTINGS_TO_COMPILE = 3
_COMPILED_SHAPES = 64
# Where attention allows padding, a forward up to this size runs as one of a few compiled shapes,
# whatever its rows bring.
PADDED_TOKENS = 256


class ForwardShape(NamedTuple):
    """Forwards of equal shapes differ only in their tokens and their integers."""

    plans: tuple[Hashable, ...]
    positions: Ints
    keep: Selection
    rope: Ints | None
    adapters: tuple[int, Ints] | None
    """The LoRA weights' version, and each token's slot."""
    image_tokens: Ints | None
    records: bool
    fills: bool


class PackedForward(Forward):
    def __init__(
        self,
        network: Network,
        layers: list[CacheSpec],
        backends: tuple[AttentionBackend, MixerBackend],
        compile: bool,
        loras: LoraWeights,
        encoder: VisionEncoder | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self._recorder = recorder
        self._loras, self._loras_version, self._encoder = loras, loras.version, encoder
        self.groups = Counter(layers)
        self.own = next((spec for spec in layers if isinstance(spec, OwnSpec)), None)
        """Set if the model keeps its own caches."""
        self._places = [
            (spec, list(self.groups).index(spec), layers[:at].count(spec))
            for at, spec in enumerate(layers)
            if not self.own
        ]
        self._network, (self._attention, self._mixers), self._compile = network, backends, compile
        self.slices_slots = bool(self._places) and not self._attention.in_place
        self.runs_ahead = not self.own
        self._sightings: Counter[Hashable] = Counter()
        self._compiled: OrderedDict[tuple[ForwardShape, Hashable], Callable[..., Any]] = (
            OrderedDict()
        )

    def build(self, batch: ForwardBatch, tokens: mx.array) -> ForwardOutput:
        size, wanted, pads = len(tokens), batch.wanted, self._attention.pads
        decoding = len(wanted) == size == len(batch.sizes)
        padded = pads and (decoding or size <= PADDED_TOKENS) and not batch.images
        inputs = Inputs(round_up(size) if padded else None)
        shape = self.plan(batch, inputs)
        hidden = _read_hidden(batch.reads) if batch.reads else batch.received
        given = [tokens] if hidden is None else [tokens, hidden]
        if padded and (spare := round_up(size) - size):
            given = [mx.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1)) for x in given]
        pools = [pool.arrays for pool in inputs.pools]
        compiled = None
        if self._compile and (decoding or padded) and not batch.images:
            compiled = self._compiled_for(shape, tuple(pool[0].shape for pool in pools))
        own = self.own and OwnCacheRows(self.own, batch, self._loras)
        run = compiled or partial(self.run, shape, self._features(batch), own)
        states, early, last, written = run(given, inputs.array(), pools)
        for pool, arrays in zip(inputs.pools, written, strict=False):
            pool.arrays = arrays
        recorded = _write_hidden(batch.writes, states.pop(0)) if batch.writes else []
        final = states[-1] if len(wanted) else None
        if final is not None and len(final) > len(wanted):
            first, end = int(wanted[0]), int(wanted[-1]) + 1
            kept = slice(first, end) if end - first == len(wanted) else mx.array(wanted)
            final = final[kept]
        effects = [last, written, own and own.written, recorded]
        return ForwardOutput(final, early, effects, compiled is not None)

    def _features(self, batch: ForwardBatch) -> mx.array | None:
        if not (batch.images and self._encoder):
            return None
        return mx.concatenate(
            [self._encoder.features(image)[own] for image, own, _ in batch.images]
        )

    def plan(self, batch: ForwardBatch, inputs: Inputs) -> ForwardShape:
        def reach(spec: Any) -> np.ndarray | None:
            in_windows = any(own.image.attention.endswith("windows") for own in batch.images)
            return None if (batch.causal_windows if spec.window else in_windows) else batch.reach

        plans = tuple(
            self._mixers.plan(pools[0], batch.progress[group], inputs)
            if group in batch.progress
            else self._attention.plan(pools, reach(pools[0].tensors.spec), inputs)
            for group, pools in enumerate(batch.groups)
        )
        keep: Selection = range(inputs.padded_size or 1)
        if len(batch.wanted) and not inputs.padded_size:
            keep = inputs.selection(batch.wanted)
        rope = adapters = image_tokens = None
        if (axes := batch.rope_positions) is not None:
            rope = inputs.ints(axes) if batch.images else inputs.positions(axes[0])
        if batch.adapters is not None:
            slots = np.repeat(list(map(self._loras.slot, batch.adapters)), batch.sizes)
            adapters = self._loras.version, inputs.padded(slots, -1)
        if batch.images:
            runs = [first + np.arange(own.stop - own.start) for _, own, first in batch.images]
            image_tokens = inputs.ints(np.concatenate(runs))
        positions, records = inputs.positions(batch.positions), batch.writes is not None
        return ForwardShape(
            plans, positions, keep, rope, adapters, image_tokens, records, batch.fills
        )

    def run(
        self,
        shape: ForwardShape,
        features: mx.array | None,
        own: OwnCacheRows | None,
        given: list[mx.array],
        ints: mx.array,
        pools: list[list[mx.array]],
        rope_tables: dict[bool, mx.array] | None = None,
    ) -> tuple[list[mx.array], mx.array, list[mx.array], list[list[mx.array]]]:
        """`given` has the tokens, and then any hidden states that go with them.

        Returns the states, and then what `ForwardOutput` calls `early` and `effects`. If it
        records, every token's record comes before the states.
        """
        tokens, hidden = given[0], given[1] if given[1:] else None
        positions, images = shape.positions.of(ints), None
        attention, mixers = self._layers(shape, ints, positions, pools)
        if features is not None and shape.image_tokens:
            images = shape.image_tokens.of(ints), features
        rope = shape.rope.of(ints) if shape.rope else positions
        keep = partial(select, selection=shape.keep, ints=ints)
        with self._loras.applying(shape.adapters[1].of(ints) if shape.adapters else None):
            inputs = NetworkInputs(tokens, rope, images, keep, (), rope_tables, hidden, shape.fills)
            layers = Layers(positions, attention, iter(mixers), own)
            if shape.records and (recorder := self._recorder):
                inputs = inputs._replace(keep=lambda every: every, chosen_layers=recorder.layers)
                outputs = self._network(inputs, layers)
                states = [recorder.state(outputs), keep(outputs[-1])]
            else:
                states = self._network(inputs, layers)
        first: list[Any] = mixers or attention
        early = first[len(first) // 4].output if first else tokens
        # Kernels that write in place run only if their outputs are needed. A model's last mixers
        # may lie side by side, so it takes the final states to reach them all.
        ends = attention if shape.fills else attention[-1:]
        last: list[Any] = [states[-1]] if mixers else [layer.output for layer in ends]
        return states, early, last, [] if self._attention.in_place else pools

    def _layers(
        self, shape: ForwardShape, ints: mx.array, positions: mx.array, pools: list[list[mx.array]]
    ) -> tuple[list[AttentionLayer], list[MixerLayer]]:
        groups: list[Any] = [
            self._attention.attention(plan, ints, positions, pools)
            if isinstance(spec, AttentionSpec)
            else self._mixers.mixer(plan, ints, pools)
            for spec, plan in zip(self.groups, shape.plans, strict=False)
        ]
        attention, mixers = [], []
        for spec, group, index in self._places:
            if isinstance(spec, AttentionSpec):
                attention.append(AttentionLayer(positions, spec.latent, groups[group], index))
            else:
                mixers.append(MixerLayer(groups[group], index))
        return attention, mixers

    def _compiled_for(self, shape: ForwardShape, pools: Hashable) -> Callable[..., Any] | None:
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
        self._compiled[key] = mx.compile(partial(self.run, shape, None, None))
        return self._compiled[key]


def _read_hidden(pools: list[PoolRows]) -> mx.array:
    places = [pool.places() for pool in pools]
    parts = [pool.tensors.read_tokens(*own[1:]) for pool, own in zip(pools, places, strict=True)]
    if not parts[1:]:
        return parts[0]
    return mx.concatenate(parts)[mx.array(np.concatenate([own[0] for own in places]).argsort())]


def _write_hidden(pools: list[PoolRows], states: mx.array) -> list[Any]:
    effects = []
    for pool in pools:
        tokens, blocks, offsets = pool.places()
        own = states if len(tokens) == len(states) else states[mx.array(tokens)]
        effects.append(pool.tensors.write_tokens(blocks, offsets, own))
    return effects
