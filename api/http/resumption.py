"""Requests with an `Idempotency-Key`: journalled before they are delivered, and replayed."""

import hashlib
import json
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import anyio
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Scope

from stepfuse.actors.chat.messages import images_in
from stepfuse.actors.checkpoints.checkpoint import Mismatch
from stepfuse.actors.checkpoints.journal import Entry, Journal, JournalChunk
from stepfuse.actors.stream import Stream
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Caller, Delta, Done
from stepfuse.api.http.errors import Refused
from stepfuse.api.http.replies import Delivery, Exchange
from stepfuse.config.errors import RequestError, UnavailableError

_KEY, _LAST = "Idempotency-Key", "Last-Event-ID"
# The time that a superseded connection gets to take its error event.
_GRACE_SECONDS = 0.5


@dataclass
class _Holder:
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    left: anyio.Event = field(default_factory=anyio.Event)
    stream: Stream | None = None


def resumable(request: Request) -> bool:
    if _LAST in request.headers and _KEY not in request.headers:
        raise RequestError(f"{_LAST} needs an {_KEY}", _LAST)
    return _KEY in request.headers


class Resumptions:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._journal = runtime, runtime.journal
        self._holders: dict[bytes, _Holder] = {}

    @asynccontextmanager
    async def delivery(self, exchange: Exchange, scope: Scope) -> AsyncIterator[Delivery]:
        headers, caller = Headers(scope=scope), scope["caller"]
        key, request = _key(headers, caller), _hash_of(exchange, scope["body"])
        if _LAST in headers and not exchange.streamed:
            raise RequestError(f"{_LAST} needs stream to be true", _LAST)
        # A request that is refused must not disturb the one that has the key.
        if found := await self._journal.find(key):
            _check(found[0], request)
            _counts_in(headers.get(_LAST), len(found[0].checkpoint.choices))
        if self._runtime.stopped:
            raise UnavailableError(self._runtime.stopped)
        async with self._holding(key) as holder, AsyncExitStack() as stack:
            if found := await self._journal.find(key):
                entry, chunk = found
                _check(entry, request)
                stack.enter_context(self._journal.keeping(chunk))
                exchange.rename(entry.reply_id, entry.created)
                images = images_in(exchange.requests[0].messages)
                opening = self._runtime.replay(
                    entry.checkpoint, images, one_token_deltas=True, caller=caller
                )
                stream = await stack.enter_async_context(opening)
            elif _LAST in headers:
                problem = f"no reply is kept under this {_KEY}; it may have expired"
                raise Refused(404, problem, param=_KEY)
            else:
                opening = self._runtime.stream_together(
                    exchange.requests, one_token_deltas=True, caller=caller
                )
                stream = await stack.enter_async_context(opening)
                entry = Entry(request, exchange.reply_id, exchange.created, stream.captured())
                chunk = await self._journal.begin(key, entry)
                stack.enter_context(self._journal.keeping(chunk))
            holder.stream = stream
            with holder.scope:
                yield _Journalled(
                    stream, self._journal, chunk, headers.get(_LAST), exchange.endings
                )

    @asynccontextmanager
    async def _holding(self, key: bytes) -> AsyncIterator[_Holder]:
        """Takes the key over from a connection that still has it."""
        while earlier := self._holders.get(key):
            if earlier.stream:
                earlier.stream.end(Refused(409, f"a later request with this {_KEY} took over"))
                deadline = anyio.current_time() + _GRACE_SECONDS
                earlier.scope.deadline = min(earlier.scope.deadline, deadline)
            with anyio.move_on_after(0.05):
                await earlier.left.wait()
        holder = self._holders[key] = _Holder()
        try:
            yield holder
        finally:
            del self._holders[key]
            holder.left.set()


class _Journalled(Delivery):
    """Each delta has one token, so a reply's events are the same however it is cut or replayed.

    An event's id counts the events so far: of each choice, and then of the reply as a whole.
    """

    replayable = True

    def __init__(
        self,
        stream: Stream,
        journal: Journal,
        chunk: JournalChunk,
        last: str | None,
        endings: tuple[bytes, ...],
    ) -> None:
        super().__init__(stream)
        self._journal, self._chunk, self._endings = journal, chunk, endings
        self._counts = [0] * (len(stream.read) + 1)
        self._had = _counts_in(last, len(stream.read))

    def earlier(self) -> list[Delta]:
        return [delta for deltas in self.stream.read for delta in deltas]

    async def keep(self, events: list[Delta | Done]) -> None:
        if deltas := [event for event in events if isinstance(event, Delta)]:
            await self._journal.append(self._chunk, deltas)

    def framed(self, choice: int | None, events: Iterable[bytes]) -> Iterator[bytes]:
        counter = -1 if choice is None else choice
        for event in events:
            self._counts[counter] += 1
            # A client that had everything still gets the last event, to know that it has.
            if self._counts[counter] > self._had[counter] or event.startswith(self._endings):
                counts = map(max, self._counts, self._had)
                yield f"id: {'.'.join(map(str, counts))}\n".encode() + event


def _counts_in(last: str | None, choices: int) -> list[int]:
    if last is not None and not re.fullmatch(r"[0-9]{1,10}" + r"\.[0-9]{1,10}" * choices, last):
        raise RequestError(f"{_LAST} is not the id of one of this reply's events", _LAST)
    return list(map(int, last.split("."))) if last else [0] * (choices + 1)


def _key(headers: Headers, caller: Caller) -> bytes:
    if not 0 < len(headers[_KEY]) <= 255:
        raise RequestError(f"{_KEY} must have 1 to 255 characters", _KEY)
    return hashlib.sha256(json.dumps([caller.key, headers[_KEY]]).encode()).digest()


def _hash_of(exchange: Exchange, body: bytes) -> str:
    fields = {
        k: v
        for k, v in json.loads(body.decode("utf-8-sig")).items()
        if v is not None and not k.startswith("stream")
    }
    ordered = dict(sorted(fields.items()))  # only at the top: a schema's order shapes the reply
    return hashlib.sha256(json.dumps([exchange.kind, ordered]).encode()).hexdigest()


def _check(entry: Entry, request: str) -> None:
    if entry.request != request:
        raise Mismatch(f"this {_KEY} was used with another request", _KEY)
