"""Replays the forwards and the logits of a fused decoder or a draft head as captured graphs."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from stepfuse.config.progress import stage
from stepfuse.runtime.backends.attention import Inputs, PoolRows
from stepfuse.runtime.backends.replay import (
    Call,
    Choices,
    DeviceArray,
    Graphs,
    GraphSampler,
    padded_size,
    padded_sizes,
)
from stepfuse.runtime.cache.spec import AttentionSpec
from stepfuse.runtime.cache.tensors import PoolTensors
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.forward import ForwardBatch, ForwardOutput
from stepfuse.runtime.models.fused import FusedNetwork
from stepfuse.runtime.models.heads.base import HeadNetwork
from stepfuse.runtime.models.packed import ForwardShape, PackedForward
from stepfuse.runtime.models.replayed_inputs import Places, add_inputs, choices_of
from stepfuse.runtime.sampling.arrays import NextTokens
from stepfuse.runtime.sampling.sampler import SamplingBatch, Started

MOST_TOKENS = 4608
"""A larger forward takes the GPU long enough to hide MLX's host time."""
# A forward of up to this size has a second graph for when it only decodes and verifies. That one
# leaves out the attention kernel for long rows, which takes time even if there are none.
_MOST_DECODED, _LONGEST_STEP = 512, 16
# The head takes this many rows at a time, which bounds the scratch memory for their logits.
HEAD_ROWS = 256


class ReplayedStates(NamedTuple):
    """A replayed forward's hidden states."""

    array: DeviceArray
    wanted: np.ndarray


class ForwardKind(NamedTuple):
    """What a forward does beside running its tokens, as in `ForwardBatch`. Each has its graphs."""

    reads: bool = False
    writes: bool = False
    fills: bool = False
    reach: bool = False
    causal_windows: bool = False

    @staticmethod
    def of(batch: ForwardBatch) -> "ForwardKind":
        reads, writes, reach = (x is not None for x in (batch.reads, batch.writes, batch.reach))
        return ForwardKind(reads, writes, batch.fills, reach, batch.causal_windows)


class _Size(NamedTuple):
    tokens: int
    short_rows: bool = True

    @staticmethod
    def of(batch: ForwardBatch) -> "_Size":
        tokens = padded_size(len(batch.positions))
        return _Size(tokens, tokens <= _MOST_DECODED and bool(batch.sizes.max() <= _LONGEST_STEP))


class ReplayedForward:
    """Each forward is padded to one of a few sizes, and its graph depends on nothing else but its
    kind, and whether any row is long or has an adapter."""

    def __init__(
        self,
        graphs: Graphs,
        packed: PackedForward,
        network: FusedNetwork | HeadNetwork,
        loras: LoraWeights,
        formats: list[list[PoolTensors]],
        limits: tuple[int, int],
        kinds: Sequence[ForwardKind] = (ForwardKind(),),
        sampler: GraphSampler | None = None,
    ) -> None:
        """`formats` has, for each group of layers, an empty pool of each kind that its rows may be
        in. `limits` are the most tokens in a forward, and the most positions. `sampler` is for
        `chain`, whose forwards are of the first kind."""
        assert network.stack
        self.graphs, self._packed, self._network, self._loras = graphs, packed, network, loras
        self.most_tokens, self.positions = padded_size(min(limits[0], MOST_TOKENS)), limits[1]
        self._tables, self._kinds = network.stack.rotation_tables(self.positions), kinds
        self._sampler, none = sampler, np.zeros(0, int)
        self._blanks = [
            [PoolRows(tensors, 1, none, none, none, none[:, None], none) for tensors in own]
            for own in formats
        ]
        self._adapted: set[Hashable] = set()
        self._is_prepared = False
        self.due: list[_Size] = []
        """The sizes whose graphs with adapters have yet to be captured. All at once would hold up
        every stream for seconds."""

    def build(self, batch: ForwardBatch, tokens: NextTokens) -> ForwardOutput | None:
        """Starts the forward. Returns None for one that only MLX can run."""
        if batch.images or len(tokens.codes) > self.most_tokens:
            return None
        positions = batch.positions if batch.rope_positions is None else batch.rope_positions
        if positions.max() >= self.positions or ForwardKind.of(batch) not in self._kinds:
            return None
        call = self._call(batch, tokens, _Size.of(batch))
        if len(call.ints[0]) > self.graphs.most_ints:
            return None
        arrays = self.graphs.replay([call], touches_kv=True)
        states: Any = ReplayedStates(arrays[-1], batch.wanted) if len(batch.wanted) else None
        nothing: Any = None
        return ForwardOutput(states, nothing, [], compiled=True)

    def logits(self, states: ReplayedStates) -> DeviceArray:
        array = states.array
        addresses = array.address + states.wanted * array.row_bytes
        starts = range(0, len(addresses), HEAD_ROWS)
        return self.graphs.replay([self._head(addresses[at : at + HEAD_ROWS]) for at in starts])[0]

    def chain(self, batch: ForwardBatch, sampling: SamplingBatch, count: int) -> Started:
        """Starts `count` forwards of one token a row, each with its samples in the same graph.

        The batch `follows` unread samples, and describes the first forward. The device makes the
        others from that, so they cost the host next to nothing.
        """
        assert self._sampler
        tokens, size = NextTokens([0] * len(batch.sizes)), _Size.of(batch)
        call = self._call(batch, tokens, size, self._sampler.requests(sampling, size.tokens), count)
        return self._sampler.started(self.graphs.replay([call], touches_kv=True)[0])

    def try_capturing(self) -> None:
        """Raises if its forwards use an operation that a graph can't have."""
        calls = [self._blank_call(_Size(1), kind) for kind in self._kinds]
        self.graphs.capture([*calls, self._head(np.zeros(1, int))])

    def prepare(self) -> None:
        """Captures every graph that serving without adapters can need."""
        self._is_prepared = True
        calls = [self._blank_call(size, kind) for size in self._sizes() for kind in self._kinds]
        calls += [self._head(np.zeros(size, int)) for size in padded_sizes(HEAD_ROWS)]
        for size in padded_sizes(HEAD_ROWS) if self._sampler else ():
            calls.append(self._blank_call(_Size(size), self._kinds[0], samples=True))
        with stage("capturing graphs", len(calls)) as advance:
            for call in calls:
                self.graphs.capture([call])
                advance(1)

    def follow_adapters(self) -> None:
        """Drops the graphs that have the adapters' weights, once those have changed."""
        self.graphs.forget(list(self._adapted))
        self._adapted.clear()
        self.due = self._sizes() * (self._is_prepared and self._loras.mounted)

    def capture_next(self) -> None:
        if self.due:
            self.graphs.capture([self._blank_call(self.due.pop(0), self._kinds[0], adapted=True)])

    def _sizes(self) -> list[_Size]:
        sizes = padded_sizes(self.most_tokens)
        decoded = [_Size(size) for size in sizes if size <= _MOST_DECODED]
        return [_Size(size, short_rows=False) for size in sizes if size > _LONGEST_STEP] + decoded

    def _blank_call(
        self, size: _Size, kind: ForwardKind, adapted: bool = False, samples: bool = False
    ) -> Call:
        """A forward that is all padding."""
        none, adapters = np.zeros(0, int), list[str]() if adapted else None
        states = [at for at, own in enumerate(self._blanks) if not _is_attention(own[0])]
        progress, groups = dict.fromkeys(states, np.zeros((0, 3))), self._blanks
        reach = none if kind.reach else None
        batch = ForwardBatch([], none, none, none, groups, progress, reach, adapters, [], None)
        batch = batch._replace(
            reads=[] if kind.reads else None,
            writes=[] if kind.writes else None,
            fills=kind.fills,
            causal_windows=kind.causal_windows,
        )
        requests = self._sampler.requests(None, size.tokens) if samples and self._sampler else None
        return self._call(batch, NextTokens([]), size, requests)

    def _call(
        self,
        batch: ForwardBatch,
        tokens: NextTokens,
        size: _Size,
        requests: tuple[np.ndarray, Choices | None] | None = None,
        turns: int = 1,
    ) -> Call:
        """With the sampler's `requests`, it gives samples and not states."""
        groups = [
            blanks + pools if _is_attention(blanks[0]) else pools
            for blanks, pools in zip(self._blanks, batch.groups, strict=True)
        ]
        rope = batch.positions[None] if batch.rope_positions is None else batch.rope_positions
        inputs = Inputs(*size)
        places = add_inputs(
            inputs, batch, self.graphs.token_codes(tokens, size.tokens), requests and requests[0]
        )
        shape = self._packed.plan(batch._replace(groups=groups, rope_positions=rope), inputs)
        key, ints, choices = (self, shape, places), inputs.joined(), None
        if shape.adapters:
            self._adapted.add(key)
        if batch.follows:
            choices = choices_of(batch, places, inputs, ints, turns)
            if requests:
                choices = choices.joined(requests[1], int(ints[places.requests]))
        forward = partial(self._forward, shape, places)
        return Call(key, forward, [ints], len(tokens.codes), choices, turns)

    def _forward(self, shape: ForwardShape, places: Places, ints: mx.array) -> list[mx.array]:
        assert shape.rope
        graphs, positions = self.graphs, shape.rope.of(ints)
        given = [graphs.tokens_of(places.codes.of(ints))]
        if places.reads:
            given.append(graphs.rows_at(places.reads.of(ints), *self._network.state_format))
        tables = {kind: graphs.look_up(own, positions) for kind, own in self._tables.items()}
        states = self._packed.run(shape, None, None, given, ints, [], tables)[0]
        if places.writes:
            graphs.write_rows(places.writes.of(ints), states.pop(0))
        if self._sampler and places.requests is not None:
            return [self._sampler.sample(self._network.head(states[0]), ints, places.requests)]
        return states

    def _head(self, addresses: np.ndarray) -> Call:
        size, network = padded_size(len(addresses)), self._network

        def head(ints: mx.array) -> list[mx.array]:
            return [network.head(self.graphs.rows_at(ints[: 2 * size], *network.state_format))]

        padded = np.full(size, addresses[0])
        padded[: len(addresses)] = addresses
        return Call((self, size), head, [padded.view(np.int32)], len(addresses))


def _is_attention(rows: PoolRows) -> bool:
    return isinstance(rows.tensors.spec, AttentionSpec)
