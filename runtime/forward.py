"""The packed forward: tokens from any number of sequences, with no padding between them."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx

from stepfuse.runtime.kv.memory import Sequence
from stepfuse.runtime.kv.pool import Geometry
from stepfuse.runtime.kv.reader import Inputs, Ints, Reader, Run, Selection, select
from stepfuse.runtime.kv.shelf import round_up
from stepfuse.runtime.models.seam import Layer, Network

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


class Graph(NamedTuple):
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


class Forward:
    def __init__(
        self, network: Network, layers: list[Geometry], reader: Reader, compile: bool
    ) -> None:
        self.groups = Counter(layers)
        """The number of layers in each group. A sequence's holdings are in this order."""
        self._places = [
            (list(self.groups).index(geometry), layers[:at].count(geometry))
            for at, geometry in enumerate(layers)
        ]
        self._network, self._reader, self._compile = network, reader, compile
        self._sightings: Counter[Hashable] = Counter()
        self._compiled: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()

    def build(self, spans: list[Span], tokens: mx.array) -> Graph:
        """`tokens` are the spans' own, in order. The caller advances the sequences' lengths."""
        size, keep = len(tokens), _wanted(spans)
        decoding = len(keep) == size == len(spans)
        padded = self._reader.in_place and (decoding or size <= PADDED_TOKENS)
        inputs = Inputs(round_up(size) if padded else None)
        shape = self._plan(spans, keep, inputs)
        if padded and round_up(size) > size:
            tokens = mx.pad(tokens, (0, round_up(size) - size))
        pools = [pool.addresses if self._reader.in_place else pool.arrays for pool in inputs.pools]
        compiled = None
        if self._compile and (decoding or padded):
            compiled = self._compiled_for(shape, tuple(pool[0].shape for pool in pools))
        logits, early, last, written = (compiled or partial(self._run, shape))(
            tokens, inputs.array(), pools
        )
        for pool, arrays in zip(inputs.pools, written, strict=False):
            pool.arrays = arrays
        if not keep:
            return Graph(None, early, [last, written], compiled is not None)
        if len(logits) > len(keep):
            whole_run = keep[-1] - keep[0] < len(keep)
            logits = logits[keep[0] : keep[-1] + 1] if whole_run else logits[mx.array(keep)]
        return Graph(logits, early, [logits, written], compiled is not None)

    def _plan(self, spans: list[Span], keep: list[int], inputs: Inputs) -> _Shape:
        positions: list[int] = []
        runs: list[list[Run]] = [[] for _ in self.groups]
        for sequence, size, _ in spans:
            first, start = len(positions), sequence.length
            positions += range(start, start + size)
            for group, holding in zip(runs, sequence.holdings, strict=True):
                holding.wrote(start + size)
                group.append(Run(holding, first, start, size))
        if inputs.padded_size:
            positions += [0] * (inputs.padded_size - len(positions))
            keep = list(range(inputs.padded_size))
        plans = (self._reader.plan(group, inputs) for group in runs)
        return _Shape(tuple(plans), inputs.ints(positions), inputs.selection(keep or [0]))

    def _run(
        self, shape: _Shape, tokens: mx.array, ints: mx.array, pools: list[list[mx.array]]
    ) -> tuple[mx.array, mx.array, mx.array, list[list[mx.array]]]:
        positions = shape.positions.of(ints)
        keep = partial(select, selection=shape.keep, ints=ints)
        groups = [self._reader.attention(plan, ints, positions, pools) for plan in shape.plans]
        layers = [Layer(positions, keep, groups[group], index) for group, index in self._places]
        logits = self._network(tokens, layers)
        written = [] if self._reader.in_place else pools
        return logits, layers[len(layers) // 4].output, layers[-1].output, written

    def _compiled_for(self, shape: _Shape, pools: Hashable) -> Callable[..., Any] | None:
        key = (shape, pools)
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
        self._compiled[key] = mx.compile(partial(self._run, shape))
        return self._compiled[key]


def _wanted(spans: list[Span]) -> list[int]:
    """The indices of the tokens that get logits."""
    ends = accumulate(span.size for span in spans)
    return [
        at for span, end in zip(spans, ends, strict=True) for at in range(end - span.wanted, end)
    ]
