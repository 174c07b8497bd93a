"""Where pictures lie among a row's tokens, and what that does to its positions. No MLX here."""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import shake_128

import numpy as np

from stepfuse.runtime.cache.prefixes import Tokens
from stepfuse.runtime.engine.messages import Picture

Placed = Sequence[tuple[int, Picture]]
"""Each picture with the position of its first token, in order."""


def stamp(tokens: Tokens, pictures: Placed) -> None:
    """Replace their placeholders with negative ids from their hashes, for the prefix index."""
    for start, picture in pictures:
        words = np.frombuffer(shake_128(picture.hash.encode()).digest(4 * picture.size), "<i4")
        tokens[start : start + picture.size] = array("i", (words | -(2**31)).tolist())


def overlaps(pictures: Placed, start: int, end: int) -> Iterator[tuple[Picture, slice, int]]:
    """Each picture with tokens in a span: which of them, and where in the span they begin."""
    for first, picture in pictures:
        low, high = max(first, start), min(first + picture.size, end)
        if low < high:
            yield picture, slice(low - first, high - first), low - start


def rope_positions(pictures: Placed, start: int, end: int) -> np.ndarray:
    """`[3, tokens]`: time, height and width. A grid of tokens takes up its longer side in time."""
    positions, saved = np.tile(np.arange(start, end), (3, 1)), 0
    for first, picture in pictures:
        if picture.grid:
            for _, own, at in overlaps([(first, picture)], start, end):
                rows, columns = np.divmod(np.arange(own.start, own.stop), picture.grid[1])
                positions[:, at : at + len(rows)] = (
                    first - saved + np.stack([0 * rows, rows, columns])
                )
            saved += picture.size - max(picture.grid)
            positions[:, max(first + picture.size - start, 0) :] -= picture.size - max(picture.grid)
    return positions
