"""Where images lie among a row's tokens, and what that does to its positions. No MLX here."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from hashlib import shake_128
from typing import Literal, NamedTuple

import numpy as np

from stepfuse.runtime.cache.prefixes import Tokens

ImageStyle = Literal["tiles", "grid", "gemma3", "gemma4"]
"""How a family turns images into tokens."""
ImageAttention = Literal["causal", "bidirectional", "bidirectional in windows"]
"""Whether an image's tokens all see each other: in no layer, in all, or in those with a window."""


class ImageInput(NamedTuple):
    """An image, or one tile of it, that takes the place of `size` consecutive tokens."""

    hash: str
    size: int
    grid: tuple[int, int] | None
    """Its height and width in tokens, if those give their positions."""
    pixels: Callable[[], np.ndarray]
    """Reads them back. A request's images can take far more memory than their tokens."""
    attention: ImageAttention = "causal"


Placed = Sequence[tuple[int, ImageInput]]
"""Each image with the position of its first token, in order."""


def stamp(tokens: Tokens, images: Placed) -> None:
    """Replace their placeholders with negative ids from their hashes, for the prefix index."""
    for start, image in images:
        words = np.frombuffer(shake_128(image.hash.encode()).digest(4 * image.size), "<i4")
        tokens[start : start + image.size] = array("i", (words | -(2**31)).tolist())


def overlaps(images: Placed, start: int, end: int) -> Iterator[tuple[ImageInput, slice, int]]:
    """Each image with tokens in a span: which of them, and where in the span they begin."""
    for first, image in images:
        low, high = max(first, start), min(first + image.size, end)
        if low < high:
            yield image, slice(low - first, high - first), low - start


def uncut(images: Placed, start: int, count: int) -> int:
    """Changes a chunk's size, if it would end inside an image whose tokens all see each other."""
    for first, image in images:
        if image.attention != "causal" and first < start + count < first + image.size:
            return first - start if first > start else first + image.size - start
    return count


def rope_positions(images: Placed, start: int, end: int) -> np.ndarray:
    """`[3, tokens]`: time, height and width. A grid of tokens takes up its longer side in time."""
    positions, saved = np.tile(np.arange(start, end), (3, 1)), 0
    for first, image in images:
        if image.grid:
            for _, own, at in overlaps([(first, image)], start, end):
                rows, columns = np.divmod(np.arange(own.start, own.stop), image.grid[1])
                positions[:, at : at + len(rows)] = (
                    first - saved + np.stack([0 * rows, rows, columns])
                )
            saved += image.size - max(image.grid)
            positions[:, max(first + image.size - start, 0) :] -= image.size - max(image.grid)
    return positions
