"""Describes the state that one layer keeps for each row."""

from typing import NamedTuple

import mlx.core as mx

from stepfuse.runtime.cache.codecs import PLAIN, Codec, Layout, Parts


class CacheSpec(NamedTuple):
    """Layers that agree on all of this form a group, and share one store."""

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

    @property
    def key_parts(self) -> int:
        return len(self.codec.keys.layout(self.key_dim, self.dtype))

    @property
    def layout(self) -> Layout:
        """Of one layer: its keys' parts, and then its values'."""
        keys = self.codec.keys.layout(self.key_dim, self.dtype)
        return keys + self.codec.values.layout(self.value_dim, self.dtype)

    def encode(self, keys: mx.array, values: mx.array) -> Parts:
        return self.codec.keys.encode(keys) + self.codec.values.encode(values)
