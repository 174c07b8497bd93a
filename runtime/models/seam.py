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
from stepfuse.runtime.cache.tensors import CacheSpec

Keep = Callable[[mx.array], mx.array]
"""Picks the tokens whose logits are wanted."""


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

    def __init__(self, offset: mx.array, keep: Keep) -> None:
        self.offset = offset
        self.keep = keep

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

    def __init__(self, offset: mx.array, keep: Keep, attention: Attention, index: int) -> None:
        super().__init__(offset, keep)
        self.attention = attention
        self.index = index

    def attend(self, queries: mx.array, scale: float, mask: Any, sinks: Any) -> mx.array:
        self.output = self.attention(self.index, queries, self.keys, self.values, scale, sinks)
        return self.output


class Sight(NamedTuple):
    """What pictures change in a forward. Only the fused decoder is given any."""

    positions: mx.array
    """For RoPE: `[tokens]`, or `[3, tokens]` with time, height and width."""
    image_tokens: tuple[mx.array, mx.array] | None
    """The indices of pictures' tokens, and their features."""


class Network(Protocol):
    def __call__(self, tokens: mx.array, layers: list[Layer], sight: Sight) -> mx.array:
        """Logits `[kept tokens, vocabulary]`."""


def fitted(network: Network, own: int, vocabulary: int) -> Network:
    """A network with `own` logits, made to take and give the tokens of a differently padded one."""

    def call(tokens: mx.array, layers: list[Layer], sight: Sight) -> mx.array:
        return widened(network(mx.minimum(tokens, own - 1), layers, sight), vocabulary)

    return network if own == vocabulary else call


def widened(logits: mx.array, vocabulary: int) -> mx.array:
    if (missing := vocabulary - logits.shape[1]) > 0:
        return mx.pad(logits, [(0, 0), (0, missing)], constant_values=-1e4)
    return logits[:, :vocabulary]


class StockNetwork:
    def __init__(self, model: Any) -> None:
        self._model = model
        # The module that holds the layers returns hidden states, and the output head comes after.
        holders = (m for m in model.modules() if any(v is model.layers for v in m.values()))
        trunk = next((m for m in holders if m is not model), None)
        self._trunk_keeps = trunk is not None
        self._keep: Keep = lambda hidden: hidden
        if trunk is not None:
            stock = type(trunk).__call__

            def call(*args: Any, **kwargs: Any) -> mx.array:
                return self._keep(stock(*args, **kwargs))

            trunk.__class__ = type(type(trunk).__name__, (type(trunk),), {"__call__": call})

    def __call__(self, tokens: mx.array, layers: list[Layer], sight: Sight) -> mx.array:
        self._keep = layers[0].keep
        logits: mx.array = self._model(tokens[:, None], cache=layers).squeeze(1)
        return logits if self._trunk_keeps else layers[0].keep(logits)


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
        super().__init__(offset, lambda hidden: hidden)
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
