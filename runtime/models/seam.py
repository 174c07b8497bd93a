"""Runs mlx-lm's own model code on packed tokens.

T tokens from any rows go in as a `[T, 1]` batch whose `cache.offset` is the array of their
positions. Only attention mixes tokens, so only attention is redirected.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
from mlx_lm.models import base
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from stepfuse.config.errors import ModelError
from stepfuse.runtime.backends.attention import Attention
from stepfuse.runtime.cache.spec import CacheSpec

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

    keys: mx.array
    values: mx.array

    def __init__(self, offset: mx.array) -> None:
        self.offset = offset

    def make_mask(self, _count: int, window_size: int | None = None, **_: Any) -> Window:
        return Window(window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple["Handle", "Handle"]:
        self.keys, self.values = keys.squeeze(2), values.squeeze(2)
        return self, self

    def attend(self, queries: mx.array, scale: float, mask: Any, sinks: Any) -> mx.array:
        raise NotImplementedError


class Layer(Handle):
    """One layer's KV in one forward. `output` is its attention's, once that has been built."""

    output: mx.array

    def __init__(self, offset: mx.array, attention: Attention, index: int) -> None:
        super().__init__(offset)
        self.attention = attention
        self.index = index

    def attend(self, queries: mx.array, scale: float, mask: Any, sinks: Any) -> mx.array:
        self.output = self.attention(self.index, queries, self.keys, self.values, scale, sinks)
        return self.output


class NetworkInputs(NamedTuple):
    tokens: mx.array
    rope_positions: mx.array
    """`[tokens]`, or `[3, tokens]` with time, height and width."""
    images: tuple[mx.array, mx.array] | None
    """The indices of images' tokens, and their features. Only the fused decoder is given any."""
    keep: Keep
    chosen_layers: tuple[int, ...]


class Network(Protocol):
    def __call__(self, inputs: NetworkInputs, layers: list[Layer]) -> list[mx.array]:
        """Returns the kept tokens' states after each chosen layer, and then their final ones."""

    def head(self, hidden: mx.array) -> mx.array:
        """Turns final hidden states into logits."""


class Survey(NamedTuple):
    layers: list[CacheSpec]
    has_sinks: bool


def survey(model: Any) -> Survey:
    """Open the seam, and see what each layer sends through it. Nothing is computed."""
    caches = make_prompt_cache(model)
    for cache in caches:
        if type(cache) not in (KVCache, RotatingKVCache) or vars(cache).get("keep"):
            raise ModelError(f"its layers keep state in {type(cache).__name__}")
    for name in {type(module).__module__ for module in model.modules()}:
        if hasattr(sys.modules[name], "scaled_dot_product_attention"):
            vars(sys.modules[name])["scaled_dot_product_attention"] = _attention
    tokens = mx.arange(2, dtype=mx.int32)
    scouts = [_Scout(tokens, getattr(cache, "max_size", None)) for cache in caches]
    try:
        model(tokens[:, None], cache=scouts)
        layers = [scout.spec for scout in scouts]
    except Exception as error:
        raise ModelError(f"its attention can't be redirected ({error})") from error
    return Survey(layers, any(scout.has_sinks for scout in scouts))


class _Scout(Handle):
    spec: CacheSpec
    has_sinks = False

    def __init__(self, offset: mx.array, ring: int | None) -> None:
        super().__init__(offset)
        self._ring = ring

    def attend(self, queries: mx.array, scale: float, mask: Any, sinks: Any) -> mx.array:
        band, mask = (mask.size, None) if isinstance(mask, Band) else (None, mask)
        if not isinstance(mask, Window | None):
            raise ModelError("it makes a mask of its own")
        window = (mask.size if mask else None) or self._ring
        (tokens, heads, key_dim), (_, kv_heads, value_dim) = queries.shape, self.values.shape
        self.spec = CacheSpec(heads, kv_heads, key_dim, value_dim, queries.dtype, window, band=band)
        self.has_sinks = sinks is not None
        return mx.zeros((tokens, heads, value_dim), queries.dtype)


def _attention(
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: Any = None,
) -> Any:
    if isinstance(keys, Handle):
        return keys.attend(queries.squeeze(2), scale, mask, sinks)[:, :, None]
    return base.scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
