"""Writes JSON and server-sent events piece by piece, so that a large reply is never held whole."""

from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import anyio
import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

Event = Iterator[bytes]
"""The pieces of one server-sent event. The first is long enough to say which kind it is."""
_BATCH_BYTES = 2**16
# A reply of up to this size is sent with its length, and a longer one in chunks.
_SIZED_BYTES = 2**20
# So that pieces with few bytes or none fill a batch too.
_BYTES_A_PIECE = 32
# JSON has no such byte, even in a string.
_HOLE = msgspec.Raw(b"\0")


def json_pieces(value: Any, before: bytes = b"", after: bytes = b"") -> Iterator[bytes]:
    """An iterator inside `value` is written as an array, and is read only as that is."""
    arrays: list[Iterator[Any]] = []

    def postponed(items: Iterator[Any]) -> msgspec.Raw:
        arrays.append(items)
        return _HOLE

    text = before + msgspec.json.encode(value, enc_hook=postponed) + after
    if not arrays:
        yield text
        return
    first, *rest = text.split(b"\0")
    yield first + b"["
    for at, (items, following) in enumerate(zip(arrays, rest, strict=True), 1):
        for number, item in enumerate(items):
            yield from json_pieces(item, b"," if number else b"")
        yield b"]" + following + b"[" * (at < len(arrays))


def data(payload: Any) -> Event:
    return json_pieces(payload, b"data: ", b"\n\n")


def named(kind: str, /, **fields: Any) -> Event:
    return json_pieces({"type": kind} | fields, f"event: {kind}\ndata: ".encode(), b"\n\n")


async def batches(pieces: Iterable[bytes], slow: bool = False) -> AsyncIterator[bytes]:
    """Joins pieces into writes, in a thread. Unless it is `slow`, the first needs none."""
    left, more = iter(pieces), True
    while more:
        batch, more = await anyio.to_thread.run_sync(_batch, left) if slow else _batch(left)
        slow = True
        if batch:
            yield batch


def _batch(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """Also says whether more may follow."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece) + _BYTES_A_PIECE) >= _BATCH_BYTES:
            return b"".join(taken), True
    return b"".join(taken), False


class LongJSON(Response):
    """A reply that may be too large to encode at once."""

    def __init__(self, pieces: Iterable[bytes], slow: bool) -> None:
        self._pieces, self._slow = pieces, slow

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writes, body = batches(self._pieces, self._slow), b""
        async for batch in writes:
            if len(body := body + batch) > _SIZED_BYTES:
                break
        else:
            await Response(body, media_type="application/json")(scope, receive, send)
            return
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body, "more_body": True})
        async for batch in writes:
            await send({"type": "http.response.body", "body": batch, "more_body": True})
        await send({"type": "http.response.body"})
