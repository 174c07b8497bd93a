"""A store for models that can't be packed: each row has the model's own mlx-lm caches."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_lm.models.cache import CacheList, KVCache

from stepfuse.runtime.cache.block_pool import BlockPool, Budget, NoRoom


def leaves(caches: Iterable[Any]) -> Iterator[Any]:
    for cache in caches:
        yield from leaves(cache.caches) if isinstance(cache, CacheList) else [cache]


class OwnCacheStore:
    def __init__(
        self, new_caches: Callable[[], list[Any]], used: list[Any], budget: Budget
    ) -> None:
        """`used` are caches that have taken some tokens, and so show their sizes."""
        self.new_caches, self.budget = new_caches, budget
        # Only plain KV can be cut back. Any other state is right at one length alone.
        self.forgets = any(type(cache) is not KVCache for cache in leaves(used))
        self._fixed = 0
        self._growing: list[tuple[int, int]] = []
        for cache in leaves(used):
            if (keys := getattr(cache, "keys", None)) is None:
                self._fixed += 2 * getattr(cache, "nbytes", 0)  # with one snapshot
            else:
                window = getattr(cache, "max_size", 2**40)
                self._growing.append((cache.nbytes // keys.shape[-2], window + KVCache.step))

    def new_entry(self) -> "OwnCaches":
        return OwnCaches(self)

    def pools(self) -> Iterable[BlockPool]:
        return ()

    def expect(self, lengths: Iterable[int]) -> None:
        pass

    def bytes_for(self, length: int) -> int:
        length += -length % KVCache.step
        return self._fixed + sum(size * min(length, most) for size, most in self._growing)


@dataclass
class Snapshot:
    caches: list[Any]
    length: int
    floor: int
    store: OwnCacheStore

    def release(self) -> None:
        self.store.budget.used -= self.store.bytes_for(self.length)
        self.caches = []


class Batch:
    """Rows whose caches are merged for decoding. They stay so until one needs its own again."""

    def __init__(self, members: list["OwnCaches"]) -> None:
        layers = zip(*(member.caches for member in members), strict=True)
        self.caches = [layer[0].merge(list(layer)) for layer in layers]
        self.members = members
        for member in members:
            member.batch, member.alone = self, []

    def dissolve(self) -> None:
        for at, member in enumerate(self.members):
            member.batch, member.alone = None, [cache.extract(at) for cache in self.caches]


class _Mark(NamedTuple):
    length: int
    states: list[Any]
    """For each leaf, its offset if it is plain KV, and else a copy of it."""


class OwnCaches:
    def __init__(self, store: OwnCacheStore) -> None:
        self.alone = store.new_caches()
        self.batch: Batch | None = None
        self.length = 0
        self.mark: _Mark | None = None
        self._store, self._bytes = store, 0

    @property
    def caches(self) -> list[Any]:
        if self.batch:
            self.batch.dissolve()
        return self.alone

    @property
    def floor(self) -> int:
        return self.length if self._store.forgets else 0

    def reserve(self, start: int, end: int) -> int:
        more = max(self._store.bytes_for(end) - self._bytes, 0)
        if more > self._store.budget.free:
            raise NoRoom
        self._store.budget.used += more
        self._bytes += more
        return int(end + -end % KVCache.step)

    def set_mark(self) -> None:
        """What comes next may be taken back. MLX copies an array only once it is changed."""
        if self._store.forgets:
            states = [c.offset if type(c) is KVCache else deepcopy(c) for c in leaves(self.caches)]
            self.mark = _Mark(self.length, states)

    def rewind(self, length: int) -> int:
        """Go back to `length`, or to the nearest point before it. Returns where that is."""
        if length == self.length:
            return length
        if not self._store.forgets:
            for cache in leaves(self.caches):
                cache.trim(self.length - length)
        elif self.mark and self.mark.length <= length:
            for cache, state in zip(leaves(self.caches), self.mark.states, strict=True):
                vars(cache).update({"offset": state} if isinstance(state, int) else vars(state))
            length = self.mark.length
        else:
            self.caches[:], length = self._store.new_caches(), 0
        self.length, self.mark = length, None
        return length

    def save(self, length: int) -> Snapshot:
        store = self._store
        if store.bytes_for(self.length) > store.budget.free:
            raise NoRoom
        store.budget.used += store.bytes_for(self.length)
        return Snapshot(deepcopy(self.caches), self.length, self.floor, store)

    def restore(self, saved: Snapshot, length: int, end: int) -> None:
        self.reserve(0, max(end, saved.length))
        self._store.budget.copied += self._store.bytes_for(saved.length)  # at its first write
        self.alone, self.length = deepcopy(saved.caches), saved.length
        self.rewind(length)

    def release(self) -> None:
        self.caches.clear()
        self._store.budget.used -= self._bytes
        self._bytes, self.mark = 0, None
