"""Keeps each token's hidden state beside its KV, for a draft head.

A head's own KV can then be built at any time, whichever way the row came by its prefix.
"""

from collections.abc import Iterable
from typing import NamedTuple

import mlx.core as mx

from stepfuse.runtime.cache.block_pool import Block, BlockPool
from stepfuse.runtime.cache.spec import AttentionSpec
from stepfuse.runtime.cache.store import Copyable, KVCopy, PooledStore


def hidden_spec(width: int, dtype: mx.Dtype) -> AttentionSpec:
    """A state is stored as a key of one head, with no value."""
    return AttentionSpec(1, 1, width, width, dtype, None, latent=True)


class HiddenStore:
    """`head` is a fingerprint of the head that the states are for."""

    forgets = False

    def __init__(self, inner: PooledStore, head: str) -> None:
        self.inner, self.head = inner, head

    def new_entry(self) -> "HiddenStates":
        return HiddenStates(self)

    def pools(self) -> Iterable[BlockPool]:
        return self.inner.pools()

    def bytes_for(self, length: int) -> int:
        return self.inner.bytes_for(length)

    def expect(self, lengths: Iterable[int]) -> None:
        self.inner.expect(lengths)


class _Saved(NamedTuple):
    inner: Copyable
    first: int
    head: str
    floor: int = 0

    def extract(self, length: int) -> KVCopy:
        (states,) = self.inner.extract(length).tensors
        if self.first >= length:
            return KVCopy([])
        return KVCopy([states[:, :, self.first : length]], head=self.head, first=self.first)

    def release(self) -> None:
        self.inner.release()


class HiddenStates:
    floor = 0

    def __init__(self, store: HiddenStore) -> None:
        self._inner, self._head = store.inner.new_entry(), store.head
        self.first = 0
        """Earlier tokens have no state, since their KV came from a file that had none."""

    @property
    def pool(self) -> BlockPool:
        return self._inner.pool

    @property
    def blocks(self) -> list[Block]:
        return self._inner.blocks

    def reserve(self, start: int, end: int) -> int:
        return self._inner.reserve(start, end)

    def wrote(self, end: int) -> None:
        pass

    def save(self, length: int) -> _Saved:
        return _Saved(self._inner.save(length), self.first, self._head)

    def restore(self, saved: _Saved, length: int, end: int) -> None:
        self._inner.restore(saved.inner, length, end)
        self.first = min(saved.first, length)

    def extract(self, length: int) -> KVCopy:
        return _Saved(self._inner, self.first, self._head).extract(length)

    def insert(self, copy: KVCopy, length: int, end: int) -> None:
        if copy.head != self._head:
            self._inner.reserve(0, end)
            self.first = length
            return
        states = mx.pad(copy.tensors[0], [(0, 0), (0, 0), (copy.first, 0), (0, 0)])
        self._inner.insert(KVCopy([states]), length, end)
        self.first = min(copy.first, length)

    def release(self) -> None:
        self._inner.release()
        self.first = 0
