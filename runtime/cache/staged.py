"""Keeps a row's KV unquantised until it reaches `quantized_kv_start`, and then encodes it."""

from collections.abc import Iterable
from typing import NamedTuple

from stepfuse.runtime.cache.block_pool import Block, BlockPool
from stepfuse.runtime.cache.store import Copyable, KVCopy, PooledStore


class StagedStore:
    """No forward may have tokens of one row on both sides of `border`."""

    def __init__(self, plain: PooledStore, coded: PooledStore, border: int) -> None:
        self.plain, self.coded, self.border, self.forgets = plain, coded, border, plain.forgets

    def new_entry(self) -> "Staged":
        return Staged(self)

    def pools(self) -> Iterable[BlockPool]:
        return (*self.plain.pools(), *self.coded.pools())

    def bytes_for(self, length: int) -> int:
        coded = self.coded.bytes_for(length) if length > self.border else 0
        return self.plain.bytes_for(min(length, self.border)) + coded

    def expect(self, lengths: Iterable[int]) -> None:
        lengths = list(lengths)
        self.plain.expect(min(length, self.border) for length in lengths)
        self.coded.expect(length for length in lengths if length > self.border)


class _Saved(NamedTuple):
    inner: Copyable
    floor: int
    coded: bool

    def extract(self, length: int) -> KVCopy:
        return self.inner.extract(length)._replace(coded=self.coded)

    def release(self) -> None:
        self.inner.release()


class Staged:
    def __init__(self, store: StagedStore) -> None:
        self._plain, self._coded, self._border = (
            store.plain.new_entry(),
            store.coded.new_entry(),
            store.border,
        )
        self._now = self._plain

    @property
    def pool(self) -> BlockPool:
        return self._now.pool

    @property
    def blocks(self) -> list[Block]:
        return self._now.blocks

    @property
    def floor(self) -> int:
        """Queries before the border need plain KV, which an encoded row no longer has."""
        return max(self._now.floor, self._border if self._now is self._coded else 0)

    def reserve(self, start: int, end: int) -> int:
        writable = self._border
        if end > self._border:
            writable = self._coded.reserve(start if self._now is self._coded else 0, end)
        if start < self._border:
            return min(self._plain.reserve(start, min(end, self._border)), self._border)
        if self._now is self._plain:
            plain = self._plain.extract(start)
            encoded = plain._replace(tensors=self._coded.pool.storage.encoded(plain.tensors))
            self._coded.insert(encoded, start, end)
            self._plain.release()
            self._now = self._coded
        return writable

    def wrote(self, end: int) -> None:
        self._now.wrote(end)

    def save(self, length: int) -> _Saved:
        return _Saved(self._now.save(length), self.floor, self._now is self._coded)

    def restore(self, saved: _Saved, length: int, end: int) -> None:
        self._now = self._coded if saved.coded else self._plain
        self._now.restore(saved.inner, length, end if saved.coded else min(end, self._border))

    def extract(self, length: int) -> KVCopy:
        return self._now.extract(length)._replace(coded=self._now is self._coded)

    def insert(self, copy: KVCopy, length: int, end: int) -> None:
        self._now = self._coded if copy.coded else self._plain
        self._now.insert(copy, length, end if copy.coded else min(end, self._border))

    def release(self) -> None:
        self._plain.release()
        self._coded.release()
        self._now = self._plain
