"""Describes the state that one layer keeps for each row."""

from math import prod
from typing import NamedTuple

import mlx.core as mx

from stepfuse.runtime.cache.codecs import PLAIN, Codec, Layout, Parts

MAX_UNCOMMITTED = 16
"""A row with recurrent state can take back this many of its last tokens."""
LOG_SIZE = 2 * MAX_UNCOMMITTED
"""A forward reads the last one's uncommitted inputs while it writes its own."""


class AttentionSpec(NamedTuple):
    """Keys and values. A layer that reads another's has no spec of its own."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: mx.Dtype
    window: int | None
    """None for full attention. Otherwise KV that lies further back than this is dropped."""
    codec: Codec = PLAIN
    band: int | None = None
    """A token sees this far to either side. Unlike a window, it drops nothing."""
    softcap: float | None = None
    """Scores are squeezed to within this by a tanh."""
    latent: bool = False
    """A value is the first `value_dim` elements of its key, so only keys are stored."""

    @property
    def key_parts(self) -> int:
        return len(self.codec.keys.layout(self.key_dim, self.dtype))

    @property
    def layout(self) -> Layout:
        """Of one layer: its keys' parts, and then its values'."""
        keys = self.codec.keys.layout(self.key_dim, self.dtype)
        return keys if self.latent else keys + self.codec.values.layout(self.value_dim, self.dtype)

    def encode(self, keys: mx.array, values: mx.array) -> Parts:
        parts = self.codec.keys.encode(keys)
        return parts if self.latent else parts + self.codec.values.encode(values)


class ConvSpec(NamedTuple):
    """A causal convolution of each channel alone. Its latest inputs lie in a ring, by position."""

    channels: int
    taps: int
    dtype: mx.Dtype

    @property
    def ring(self) -> int:
        return self.taps - 1 + MAX_UNCOMMITTED

    @property
    def layout(self) -> Layout:
        return [(self.ring * self.channels, self.dtype)]

    @property
    def saved_bytes(self) -> int:
        return (self.taps - 1) * self.channels * self.dtype.size


class RecurrentSpec(NamedTuple):
    """A linear recurrence. Each head has a float32 matrix S, `[value_dim, key_dim]`.

    A token multiplies S by its decay, adds `beta * outer(v, k)`, and gives `S @ q`. Gated delta,
    Mamba and linear attention are all of this form. Beside S lies a log of the inputs that aren't
    committed yet.
    """

    heads: int
    key_heads: int
    """Consecutive heads share a query and a key."""
    key_dim: int
    value_dim: int
    dtype: mx.Dtype
    delta: bool
    """The delta rule: `v - S @ k` takes the place of `v`."""
    channel_decay: bool
    """Each of S's columns has a decay of its own."""

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.value_dim, self.key_dim

    @property
    def logged(self) -> list[tuple[tuple[int, ...], mx.Dtype]]:
        """The shape and type of one token's key, value, decay and beta."""
        return [
            ((self.key_heads, self.key_dim), self.dtype),
            ((self.heads, self.value_dim), self.dtype),
            ((self.heads, self.key_dim) if self.channel_decay else (self.heads,), mx.float32),
            ((self.heads,), mx.float32),
        ]

    @property
    def layout(self) -> Layout:
        log = [(LOG_SIZE * prod(shape), dtype) for shape, dtype in self.logged]
        return [(prod(self.state_shape), mx.float32), *log]

    @property
    def saved_bytes(self) -> int:
        return 4 * prod(self.state_shape)


class OwnSpec(NamedTuple):
    """All the layers of a model that can't do without its own mlx-lm caches."""

    mask_axes: int | None
    """The axes of the mask that a batch of decode rows needs, or None if they can't be one."""


StateSpec = ConvSpec | RecurrentSpec
PooledSpec = AttentionSpec | StateSpec
CacheSpec = PooledSpec | OwnSpec
"""Layers with equal specs form a group, and share one store."""


def pool_heads(spec: PooledSpec) -> int:
    """A pool's arrays have an axis for KV heads. A state is stored as one token of one head."""
    return spec.kv_heads if isinstance(spec, AttentionSpec) else 1
