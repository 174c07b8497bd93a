"""Token masks: one bit a token, lowest first. None allows every token."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

Mask = bytes | None


def mask_of(tokens: Iterable[int], size: int, allowed: bool = True) -> bytes:
    """Allows only these tokens, or all but them."""
    bits = np.full(size, not allowed)
    bits[list(tokens)] = allowed
    return np.packbits(bits, bitorder="little").tobytes()


def only(token: int, size: int) -> bytes:
    """It uses no NumPy, whose brief releases of the interpreter would starve the engine of it."""
    return (bytes(token >> 3) + bytes([1 << (token & 7)])).ljust(-(-size // 8), b"\0")


@lru_cache(maxsize=256)
def all_but(tokens: frozenset[int], size: int) -> Mask:
    return mask_of(tokens, size, allowed=False) if tokens else None


def allows(mask: Mask, token: int) -> bool:
    return mask is None or bool(mask[token >> 3] >> (token & 7) & 1)


def also_allowing(mask: bytes, tokens: Iterable[int]) -> bytes:
    bits = bytearray(mask)
    for token in tokens:
        bits[token >> 3] |= 1 << (token & 7)
    return bytes(bits)


def forbidding(mask: bytes, tokens: Iterable[int]) -> bytes:
    """The mask without these tokens, unless it allows no others."""
    bits = bytearray(mask)
    for token in tokens:
        bits[token >> 3] &= ~(1 << (token & 7))
    return bytes(bits) if bits.count(0) < len(bits) else mask


def only_token(mask: Mask) -> int | None:
    """The token that a mask allows, if it allows no other."""
    if mask is None or np.count_nonzero(_octets(mask)) != 1:
        return None
    at = int(_octets(mask).argmax())
    return 8 * at + mask[at].bit_length() - 1 if mask[at].bit_count() == 1 else None


def _octets(mask: bytes) -> np.ndarray:
    return np.frombuffer(mask, np.uint8)


def is_narrow(mask: Mask) -> bool:
    """It leaves little choice, as between a JSON document's values, and not inside a string."""
    return mask is not None and 4 * int(np.count_nonzero(_octets(mask))) < len(mask)
