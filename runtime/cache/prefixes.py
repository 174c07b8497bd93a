"""The prefix cache's index: the longest usable match, and the least recently used entry."""

import math
import time
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeAlias, TypeVar

import numpy as np

Tokens: TypeAlias = "array[int]"


def common_length(first: Tokens, second: Tokens) -> int:
    count = min(len(first), len(second))
    if not count or first[0] != second[0]:
        return 0
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


class Part(Protocol):
    """Some or all of a prefix's KV, wherever that lies."""

    @property
    def floor(self) -> int: ...

    def release(self) -> None: ...


P = TypeVar("P", bound=Part)


@dataclass(eq=False)
class Prefix(Generic[P]):
    scope: str
    tokens: Tokens
    saved: list[P]
    may_persist: bool = False
    """It may go to the disk cache."""
    shortest: int = 0
    """It serves no shorter length than this, whatever its parts say."""

    @property
    def floor(self) -> int:
        return max(self.shortest, *(part.floor for part in self.saved))

    def release(self) -> None:
        for part in self.saved:
            part.release()


class PrefixIndex(Generic[P]):
    """Prefixes are kept sorted, so matches get shorter with distance from a query's place."""

    def __init__(self) -> None:
        self._sorted: list[Prefix[P]] = []
        self._by_use: dict[Prefix[P], float] = {}

    def __len__(self) -> int:
        return len(self._sorted)

    def __contains__(self, prefix: object) -> bool:
        return prefix in self._by_use

    def __iter__(self) -> Iterator[Prefix[P]]:
        return iter(self._sorted)

    def find(self, scope: str, tokens: Tokens) -> tuple[Prefix[P] | None, int]:
        best, longest = None, 0
        for side in self._neighbours(scope, tokens):
            for prefix, length in side:
                if length <= longest:
                    break
                if length >= prefix.floor:
                    best, longest = prefix, length
        return best, longest

    def shared_length(self, scope: str, tokens: Tokens) -> int:
        """The most tokens that any prefix has in common with these, whether it can serve them."""
        return max(next(side, (None, 0))[1] for side in self._neighbours(scope, tokens))

    def covering(self, scope: str, tokens: Tokens, floor: int) -> Prefix[P] | None:
        """A prefix that already serves every length from `floor` to all of `tokens`."""
        for prefix, length in self._neighbours(scope, tokens)[1]:
            if length < len(tokens):
                break
            if prefix.floor <= floor:
                return prefix
        return None

    def add(self, new: Prefix[P]) -> None:
        """Take a prefix in, and drop the next shorter one if it serves nothing more."""
        for old, length in self._neighbours(new.scope, new.tokens)[0]:
            if length == len(old.tokens) and new.floor <= old.floor:
                self.remove(old)
            break
        self._sorted.insert(self._place(new.scope, new.tokens), new)
        self._by_use[new] = time.monotonic()

    def touch(self, prefix: Prefix[P]) -> None:
        del self._by_use[prefix]
        self._by_use[prefix] = time.monotonic()

    @property
    def oldest_use(self) -> float:
        """When the oldest prefix was last used, by `time.monotonic`. Infinite if there is none."""
        return next(iter(self._by_use.values()), math.inf)

    def oldest(self) -> Prefix[P] | None:
        return next(iter(self._by_use), None)

    def remove(self, prefix: Prefix[P]) -> None:
        del self._sorted[self._sorted.index(prefix, self._place(prefix.scope, prefix.tokens))]
        del self._by_use[prefix]
        prefix.release()

    def _place(self, scope: str, tokens: Tokens) -> int:
        return bisect_left(self._sorted, (scope, tokens), key=lambda p: (p.scope, p.tokens))

    def _neighbours(self, scope: str, tokens: Tokens) -> list[Iterator[tuple[Prefix[P], int]]]:
        def walk(indices: range) -> Iterator[tuple[Prefix[P], int]]:
            for prefix in map(self._sorted.__getitem__, indices):
                if prefix.scope != scope:
                    return
                yield prefix, common_length(prefix.tokens, tokens)

        place = self._place(scope, tokens)
        return [walk(range(place - 1, -1, -1)), walk(range(place, len(self._sorted)))]
