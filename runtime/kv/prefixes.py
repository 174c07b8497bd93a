"""The prefix cache's index: the longest usable match, and the least recently used entry."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from stepfuse.runtime.kv.store import Saved

Tokens: TypeAlias = "array[int]"


def common_length(first: Tokens, second: Tokens) -> int:
    count = min(len(first), len(second))
    if not count or first[0] != second[0]:
        return 0
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


@dataclass(eq=False)
class Prefix:
    scope: str
    tokens: Tokens
    saved: list[Saved]

    @property
    def floor(self) -> int:
        return max(part.floor for part in self.saved)

    def release(self) -> None:
        for part in self.saved:
            part.release()


class PrefixIndex:
    """Prefixes are kept sorted, so matches get shorter with distance from a query's place."""

    def __init__(self) -> None:
        self._sorted: list[Prefix] = []
        self._by_use: dict[Prefix, None] = {}

    def __len__(self) -> int:
        return len(self._sorted)

    def find(self, scope: str, tokens: Tokens) -> tuple[Prefix | None, int]:
        best, longest = None, 0
        for side in self._neighbours(scope, tokens):
            for prefix, length in side:
                if length <= longest:
                    break
                if length >= prefix.floor:
                    best, longest = prefix, length
        return best, longest

    def covering(self, scope: str, tokens: Tokens, floor: int) -> Prefix | None:
        """A prefix that already serves every length from `floor` to all of `tokens`."""
        for prefix, length in self._neighbours(scope, tokens)[1]:
            if length < len(tokens):
                break
            if prefix.floor <= floor:
                return prefix
        return None

    def add(self, new: Prefix) -> None:
        """Take a prefix in, and drop the next shorter one if it serves nothing more."""
        for old, length in self._neighbours(new.scope, new.tokens)[0]:
            if length == len(old.tokens) and new.floor <= old.floor:
                self._remove(old)
            break
        self._sorted.insert(self._place(new.scope, new.tokens), new)
        self._by_use[new] = None

    def touch(self, prefix: Prefix) -> None:
        self._by_use[prefix] = self._by_use.pop(prefix)

    def evict(self) -> bool:
        if not self._by_use:
            return False
        self._remove(next(iter(self._by_use)))
        return True

    def _remove(self, prefix: Prefix) -> None:
        del self._sorted[self._sorted.index(prefix, self._place(prefix.scope, prefix.tokens))]
        del self._by_use[prefix]
        prefix.release()

    def _place(self, scope: str, tokens: Tokens) -> int:
        return bisect_left(self._sorted, (scope, tokens), key=lambda p: (p.scope, p.tokens))

    def _neighbours(self, scope: str, tokens: Tokens) -> list[Iterator[tuple[Prefix, int]]]:
        def walk(indices: range) -> Iterator[tuple[Prefix, int]]:
            for prefix in map(self._sorted.__getitem__, indices):
                if prefix.scope != scope:
                    return
                yield prefix, common_length(prefix.tokens, tokens)

        place = self._place(scope, tokens)
        return [walk(range(place - 1, -1, -1)), walk(range(place, len(self._sorted)))]
