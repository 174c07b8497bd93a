"""Measures a JSON text without building its values, to refuse one that would take too much."""

from typing import NamedTuple

import numpy as np

MAX_DEPTH, MAX_VALUES, MAX_OBJECTS = 128, 2**21, 2**19
MAX_WIDE_BYTES = 2**24
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_SLICE = 2**20


class JsonSize(NamedTuple):
    values: int
    objects: int
    """Objects, arrays and strings, keys included. Each takes far more memory than a number."""
    depth: int
    wide_bytes: int
    """Of long strings that aren't ASCII. One emoji makes each character take four bytes."""

    @property
    def excess(self) -> str | None:
        """What it has too much of, in words."""
        if self.values > MAX_VALUES:
            return f"more than {MAX_VALUES} JSON values"
        if self.objects > MAX_OBJECTS:
            return f"more than {MAX_OBJECTS} JSON objects, arrays and strings"
        if self.wide_bytes > MAX_WIDE_BYTES:
            return f"more than {MAX_WIDE_BYTES} bytes of text that is not ASCII"
        return None


class _String(NamedTuple):
    """One that goes on from a slice into the next."""

    size: int
    is_wide: bool

    def extended(self, more: bytes) -> "_String":
        return _String(self.size + len(more), self.is_wide or b"\\u" in more or not more.isascii())


def json_size(text: bytes) -> JsonSize:
    """Works a slice at a time, so that its own arrays stay small."""
    values = containers = quotes = level = depth = wide_bytes = 0
    escape, string = b"", _String(0, False)
    for start in range(0, len(text), _SLICE):
        part = (escape + text[start : start + _SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * part.endswith(b"\\")
        head, quote, rest = part.partition(b'"')
        if quotes % 2:
            string = string.extended(head)
        if quote:
            wide_bytes += string.size * string.is_wide
            string = _String(0, False)
        codes = np.frombuffer(part.translate(None, _NOT_STRUCTURE), np.uint8)
        is_quote = codes == ord('"')
        in_string = np.logical_xor.accumulate(is_quote) ^ bool(quotes % 2)
        codes = codes[~(in_string | is_quote)]
        opens, commas = (codes == ord("[")) | (codes == ord("{")), codes == ord(",")
        changes = 2 * opens.astype(np.int32) + commas - 1
        depth = max(depth, level + int(changes.cumsum().max(initial=0)))
        level += int(changes.sum())
        quotes += int(np.count_nonzero(is_quote))
        if quote and quotes % 2:
            string = string.extended(rest.rpartition(b'"')[2])
        containers += int(np.count_nonzero(opens))
        values += int(np.count_nonzero(opens | commas))
    return JsonSize(values, containers + quotes // 2, depth, wide_bytes)
