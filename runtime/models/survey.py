"""Finds each layer's `CacheSpec` by building one forward of a model. Nothing is computed."""

from itertools import compress, count, repeat
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache, make_prompt_cache

from stepfuse.config.errors import ModelError
from stepfuse.config.presets import Quantisation
from stepfuse.runtime.backends.attention import KV
from stepfuse.runtime.cache.own import leaves
from stepfuse.runtime.cache.schemes import with_codecs
from stepfuse.runtime.cache.spec import (
    AttentionSpec,
    ConvSpec,
    PooledSpec,
    RecurrentSpec,
    StateSpec,
)
from stepfuse.runtime.models import seam
from stepfuse.runtime.models.redirects import redirect
from stepfuse.runtime.models.shares import is_held


class Survey(NamedTuple):
    attention: dict[int, AttentionSpec]
    """By the index of each among the model's caches."""
    mixers: list[StateSpec]
    """In the order that the model calls them."""
    caches: int
    held: list[bool]
    """For each attention cache, whether a layer in this process uses it."""

    @property
    def layers(self) -> list[PooledSpec]:
        return [*self.attention.values(), *self.mixers]

    def coded(self, scheme: Quantisation, folder: Path) -> list[PooledSpec]:
        """Returns `layers` with their codecs."""
        return [*with_codecs(self.attention, self.caches, scheme, folder), *self.mixers]


def survey(model: Any) -> Survey:
    """Raises a ModelError that says why, if the model's code can't take packed tokens."""
    is_stage = not all(map(is_held, model.layers))
    caches = make_prompt_cache(model)
    tokens = mx.arange(2, dtype=mx.int32)
    latent = any("embed_q" in module for module in model.modules())
    scouts, mixers, states = {}, _MixerScout(), 0
    for at, cache in enumerate(own := list(leaves(caches))):
        if type(cache) is ArraysCache:
            states += len(cache.cache)
        elif type(cache) in (KVCache, RotatingKVCache) and not vars(cache).get("keep"):
            scouts[at] = _AttentionScout(tokens, latent, getattr(cache, "max_size", None))
        else:
            raise ModelError(f"its layers keep state in {type(cache).__name__}")
    redirect(model)
    try:
        with seam.packing(seam.Layers(tokens, [], repeat(mixers))):
            model(tokens[:, None], cache=seam.stand_ins(caches, iter(scouts.values())))
        held = [not is_stage or hasattr(scout, "spec") for scout in scouts.values()]
        specs = {at: scouts[at].spec for at in compress(scouts, held)}
    except Exception as error:
        raise ModelError(f"its attention can't be redirected ({error})") from error
    if len(mixers.specs) != states and not is_stage:
        raise ModelError("its layers have recurrent state of an unknown kind")
    if len(scouts) == len(caches) < len(own):  # each layer has a state beside its KV
        by_layer = dict(zip(compress(count(), held), specs.values(), strict=True))
        return Survey(by_layer, mixers.specs, len(caches), held)
    return Survey(specs, mixers.specs, len(own), held)


class _AttentionScout(seam.Handle):
    spec: AttentionSpec

    def __init__(self, offset: mx.array, latent: bool, ring: int | None) -> None:
        super().__init__(offset, latent)
        self._ring = ring

    def _attend(
        self, q: mx.array, kv: KV | None, scale: float, mask: Any, sinks: Any, softcap: float | None
    ) -> mx.array:
        band, mask = (mask.size, None) if isinstance(mask, seam.Band) else (None, mask)
        if not isinstance(mask, seam.Window | None):
            raise ModelError("it makes a mask of its own")
        window = (mask.size if mask else None) or self._ring
        kv_heads, value_dim = kv[1].shape[1:] if kv else (self.spec.kv_heads, self.spec.value_dim)
        sizes = q.shape[1], kv_heads, q.shape[2], value_dim
        spec = AttentionSpec(
            *sizes, q.dtype, window, band=band, softcap=softcap, latent=self.latent
        )
        if not kv and spec != self.spec:
            raise ModelError("its layers read one KV in different ways")
        self.spec = spec
        return mx.zeros((len(q), spec.heads, value_dim), q.dtype)


class _MixerScout:
    def __init__(self) -> None:
        self.specs: list[StateSpec] = []

    def convolve(self, x: mx.array, weight: mx.array, bias: Any = None) -> mx.array:
        self.specs.append(ConvSpec(len(weight), weight.shape[1], x.dtype))
        return x

    def recur(self, inputs: list[mx.array], delta: bool) -> mx.array:
        _, k, v, decay, _ = inputs
        (_, key_heads, key_dim), (_, heads, value_dim) = k.shape, v.shape
        sizes = heads, key_heads, key_dim, value_dim
        self.specs.append(RecurrentSpec(*sizes, v.dtype, delta, channel_decay=decay.ndim == 3))
        return v
