"""What goes into a forward, and what comes out."""

from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.attention import PoolRows
from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.cache.spec import CacheSpec
from stepfuse.runtime.models.images import ImageInput
from stepfuse.runtime.sampling.arrays import Verification


class ImageTokens(NamedTuple):
    """Some of an image's tokens in a forward."""

    image: ImageInput
    own: slice
    first: int
    """The index of the first of them in the forward."""


class ForwardBatch(NamedTuple):
    """Tokens from any number of rows, one row's after the other's, with no padding."""

    sequences: list[Sequence]
    """Only a model with its own caches reads these."""
    sizes: np.ndarray
    """How many tokens each row brings."""
    positions: np.ndarray
    wanted: np.ndarray
    """The indices of the tokens whose hidden states are returned, in order."""
    groups: list[list[PoolRows]]
    """Where the rows' KV or state lies, for each group of alike layers."""
    progress: dict[int, np.ndarray]
    """For each group of recurrent layers, every row's `Progress`."""
    reach: np.ndarray | None
    """The last position that each token sees, unless that is always its own."""
    adapters: list[str] | None
    """Each row's, unless no row has one."""
    images: list[ImageTokens]
    rope_positions: np.ndarray | None
    """`[3, tokens]`, if images make them differ from the positions in the KV."""
    token_types: np.ndarray = np.zeros(0, int)
    """For an encoder: 1 for each token of a pair's second text, and 0 for the others."""
    causal_windows: bool = False
    """Layers with a window ignore `reach`."""
    reads: list[PoolRows] | None = None
    """For a draft head: where the hidden state lies that goes with each token."""
    writes: list[PoolRows] | None = None
    """Where to keep what the `Recorder` makes of some tokens."""
    fills: bool = False
    """A draft head only writes these tokens' KV."""
    follows: Verification | None = None
    """It has the same rows, and each one's first token is the sample that ends its run. Only a
    replayed forward can have one."""
    received: mx.array | None = None
    """In a pipeline: each token's state after the stage before."""


class Recorder(NamedTuple):
    """Makes the hidden state that a draft head reads, from the outputs of a network."""

    layers: tuple[int, ...]
    state: Callable[[list[mx.array]], mx.array]
    """Takes those layers' outputs, and then the final states."""


class ForwardOutput(NamedTuple):
    """A forward that has been built and not started."""

    states: mx.array | None
    """The final ones as `[wanted, hidden]`, unless none is wanted."""
    early: mx.array
    """Evaluating this starts the first part of the forward."""
    effects: list[Any]
    """What must be evaluated for the KV to be written. Holding it makes MLX copy the KV."""
    compiled: bool
    slices: deque[mx.array] | None = None
    """Evaluating these in turn computes it a little at a time."""
    arrival: Callable[[], mx.array | None] | None = None
    """Set if it is on its way through a pipeline. Waits for it, and returns its `states`."""


class Forward:
    """What a `ModelRunner` runs: a decoder, an encoder, or a model that ranks share."""

    groups: Counter[CacheSpec]
    """The number of layers in each group. A sequence's block tables are in this order."""
    slices_slots = False
    """Its attention is quicker when rows come in the order of their KV's slots."""
    runs_ahead = True
    """It may be built from samples that haven't been read."""
    stages = 1
    """How many forwards can be under way at once, each on another rank."""

    def build(self, batch: ForwardBatch, tokens: mx.array) -> ForwardOutput:
        """The caller advances the sequences' lengths."""
        raise NotImplementedError
