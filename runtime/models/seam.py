"""The seam between a model's code and our caches.

T tokens from any rows go in as a `[T, 1]` batch whose `cache.offset` is the array of their
positions. Only attention, convolutions and recurrences mix tokens, so only they are redirected.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, CacheList

from stepfuse.runtime.backends.attention import KV, Attention
from stepfuse.runtime.backends.mixers import Mixer

Keep = Callable[[mx.array], mx.array]
"""Picks the tokens whose hidden states are wanted."""


class Window(NamedTuple):
    """Stands in for a mask, and tells a layer's attention which window the model meant."""

    size: int | None


class Band(NamedTuple):
    """Stands in for the mask of a layer that sees this far to either side, or everything."""

    size: int | None


class Handle:
    """Stands in for one layer's cache, and for the keys and values that it would return."""

    dtype: mx.Dtype

    def __init__(self, offset: mx.array, latent: bool) -> None:
        self.offset, self.latent = offset, latent
        self._unwritten: KV | None = None

    def make_mask(self, _count: int, window_size: int | None = None, **_: Any) -> Window | None:
        return None if self.latent else Window(window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple["Handle", Any]:
        self.dtype, keys, values = values.dtype, keys.squeeze(2), values.squeeze(2)
        if not self.latent:
            self._unwritten = keys, values
            return self, self
        # These are the latent and the rotated key. The model multiplies its rotated queries by the
        # second of what it gets back, and passes that as a mask. An identity leaves them whole.
        self._unwritten = mx.concatenate([keys, values], axis=-1), keys
        return self, mx.eye(values.shape[-1], dtype=values.dtype)

    def keys_and_values(self) -> tuple["Handle", "Handle"]:
        return self, self

    def astype(self, _dtype: mx.Dtype) -> "Handle":
        """KV is kept in the type of the queries, which the model casts too."""
        return self

    def attend(
        self,
        queries: mx.array,
        scale: float,
        mask: Any,
        sinks: mx.array | None = None,
        softcap: float | None = None,
    ) -> mx.array:
        """Takes and returns `[T, heads, 1, dim]`. A second call is a layer that shares this KV."""
        if self.latent:
            queries, scale, mask = mx.concatenate([queries * scale, mask], axis=-1), 1.0, None
        kv, self._unwritten = self._unwritten, None
        return self._attend(queries.squeeze(2), kv, scale, mask, sinks, softcap)[:, :, None]

    def _attend(
        self, q: mx.array, kv: KV | None, scale: float, mask: Any, sinks: Any, softcap: float | None
    ) -> mx.array:
        raise NotImplementedError


class AttentionLayer(Handle):
    """One layer's KV in one forward. `index` counts within its group."""

    def __init__(self, offset: mx.array, latent: bool, attention: Attention, index: int) -> None:
        super().__init__(offset, latent)
        self.attention, self.index = attention, index
        self.output: mx.array | None = None
        """Its attention's, once that has been built."""

    def _attend(
        self, q: mx.array, kv: KV | None, scale: float, mask: Any, sinks: Any, softcap: float | None
    ) -> mx.array:
        out = self.attention(self.index, q, kv, scale, sinks)
        self.output = out if kv else self.output
        return out


class MixerLayer:
    """One convolution's or recurrence's state in one forward. `index` counts within its group."""

    def __init__(self, mixer: Mixer, index: int) -> None:
        self._mixer, self._index = mixer, index
        self.output: mx.array | None = None

    def convolve(
        self, x: mx.array, weight: mx.array, bias: mx.array | None = None, silu: bool = False
    ) -> mx.array:
        self.output = self._mixer.convolve(self._index, x, weight, bias, silu)
        return self.output

    def recur(self, inputs: list[mx.array], delta: bool) -> mx.array:
        """`delta` must be as its spec has it."""
        self.output = self._mixer.recur(self._index, inputs)
        return self.output


OwnCaches = Callable[[mx.array, Callable[[mx.array, list[Any]], list[mx.array]]], list[mx.array]]
"""Takes packed tokens and a model's own call, and runs the rows through it with their caches."""


class Layers(NamedTuple):
    """Every layer's cache in one forward."""

    positions: mx.array
    attention: list[Any]
    mixers: Iterator[Any]
    """In the order that the model calls them."""
    own: OwnCaches | None = None


current: ContextVar[Layers | None] = ContextVar("layers", default=None)
"""Set while a model's own code runs on packed tokens. A mixer isn't always given its cache."""


@contextmanager
def packing(layers: Layers) -> Iterator[None]:
    token = current.set(layers)
    try:
        yield
    finally:
        current.reset(token)


class _NoState(ArraysCache):  # type: ignore[misc]
    """Stays empty, so that the model's code takes each token for a sequence's first."""

    def __setitem__(self, index: int, value: Any) -> None:
        pass


def stand_ins(stock: Iterable[Any], handles: Iterator[Handle]) -> list[Any]:
    """Returns what to give a model in place of these caches of its own."""

    def stand_in(cache: Any) -> Any:
        if isinstance(cache, CacheList):
            return CacheList(*map(stand_in, cache.caches))
        return _NoState(len(cache.cache)) if isinstance(cache, ArraysCache) else next(handles)

    return [stand_in(cache) for cache in stock]


class NetworkInputs(NamedTuple):
    tokens: mx.array
    rope_positions: mx.array
    """`[tokens]`, or `[3, tokens]` with time, height and width."""
    images: tuple[mx.array, mx.array] | None
    """The indices of images' tokens, and their features."""
    keep: Keep
    chosen_layers: tuple[int, ...]
    rope_tables: dict[bool, mx.array] | None = None
    """For a fused network: the tokens' rows of its `rotation_tables`, if they were looked up."""
    hidden: mx.array | None = None
    """The state that goes with each token: a draft head's, or the last stage's in a pipeline."""
    fills: bool = False
    """A draft head is only to write KV, and return nothing."""


class Network(Protocol):
    def __call__(self, inputs: NetworkInputs, layers: Layers) -> list[mx.array]:
        """Returns the kept tokens' states after each chosen layer, and then their final ones."""

    def head(self, hidden: mx.array) -> mx.array:
        """Turns final hidden states into logits."""


class LanguageModel(Network, Protocol):
    def embed(self, tokens: mx.array) -> mx.array:
        """Looks tokens up, without any factor that the model then applies."""
