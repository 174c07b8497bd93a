"""Finds where short runs of tokens occur in a longer sequence."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

import numpy as np

# Runs are told apart by a 64-bit hash. Two that shared one would cost only a wrong proposal.
_FACTOR, _MASK = 0x9E3779B97F4A7C15, 2**64 - 1


class TokenIndex:
    """Some tokens, and where each run of the given sizes ends. A request's choices share it.

    It is a few sorted arrays, of 12 bytes for each token and size.
    """

    def __init__(self, tokens: Sequence[int], sizes: Iterable[int]) -> None:
        self.tokens = tokens
        self._by_size: dict[int, tuple[memoryview, memoryview]] = {}
        ids = np.array(tokens, np.int64).view(np.uint64)
        for size in sizes:
            hashes = np.zeros(max(len(ids) - size + 1, 0), np.uint64)
            for at in range(size):
                hashes = hashes * np.uint64(_FACTOR) + ids[at : at + len(hashes)]
            order = hashes.argsort(kind="stable").astype(np.int32)
            self._by_size[size] = hashes[order].data, (order + size).data

    def all_ends(self, run: Sequence[int]) -> Sequence[int]:
        """In ascending order."""
        if len(run) not in self._by_size:
            return ()
        (hashes, ends), wanted = self._by_size[len(run)], 0
        for token in run:
            wanted = (wanted * _FACTOR + token) & _MASK
        first = bisect_left(hashes, wanted)
        if first == len(hashes) or hashes[first] != wanted:
            return ()
        return ends[first : bisect_right(hashes, wanted, first)]

    def ends(self, run: Sequence[int], start: int, most: int = 1) -> list[int]:
        """The first few from `start` on, going round to the beginning."""
        ends = self.all_ends(run)
        at = bisect_left(ends, start)
        return [*ends[at : at + most], *ends[: min(at, most)]][:most]
