"""Requests with an `Idempotency-Key`: journalled before they are delivered, and replayed."""

import hashlib
import json
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import anyio
from msgspec.structs import replace
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Scope

from stepfuse.actors.chat.messages import images_in
from stepfuse.actors.checkpoints.checkpoint import Mismatch, encoded
from stepfuse.actors.checkpoints.journal import Entry, Journal, JournalChunk
from stepfuse.actors.output import Output
from stepfuse.actors.plan import Plan
from stepfuse.actors.stream import Stream
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Caller
from stepfuse.api.http.bodies import on_body
from stepfuse.api.http.encoding import Event
from stepfuse.api.http.errors import Refused
from stepfuse.api.http.replies import Delivery, Exchange
from stepfuse.config.errors import UnavailableError, loggable_refusal

_KEY, _LAST = "Idempotency-Key", "Last-Event-ID"
# The time that a superseded connection gets to take its error event.
_GRACE_SECONDS = 0.5
_MOST_REPEATED = 2**23


@dataclass
class _Holder:
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    left: anyio.Event = field(default_factory=anyio.Event)
    stream: Stream | None = None


def resumable(request: Request) -> bool:
    if _LAST in request.headers and _KEY not in request.headers:
        raise loggable_refusal(f"{_LAST} needs an {_KEY}", _LAST)
    return _KEY in request.headers


class Resumptions:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._journal = runtime, runtime.journal
        self._holders: dict[bytes, _Holder] = {}

    @asynccontextmanager
    async def delivery(self, exchange: Exchange, scope: Scope) -> AsyncIterator[Delivery]:
        headers, caller = Headers(scope=scope), scope["caller"]
        key = _key(headers, caller)
        request = await on_body(partial(_hash_of, exchange), scope["body"])
        if _LAST in headers and not exchange.streamed:
            raise loggable_refusal(f"{_LAST} needs stream to be true", _LAST)
        # A request that is refused must not disturb the one that has the key.
        if found := await self._journal.find(key):
            _check(found[0], request)
            _counts_in(headers.get(_LAST), len(found[0].checkpoint.choices))
            del found  # it may be large, and is read again below
        if self._runtime.stopped:
            raise UnavailableError(self._runtime.stopped)
        async with self._holding(key) as holder, AsyncExitStack() as stack:
            if found := await self._journal.find(key):
                entry, chunk = found
                _check(entry, request)
                stack.enter_context(self._journal.keeping(chunk))
                exchange.rename(entry.reply_id, entry.created)
                images = await anyio.to_thread.run_sync(images_in, exchange.requests[0].messages)
                opening = self._runtime.replay(
                    entry.checkpoint,
                    exchange.requests[0].model,
                    images,
                    one_token_deltas=True,
                    caller=caller,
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
                _check_repeats(stream.plans)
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
        self._counts = [0] * (len(stream.transcript) + 1)
        self._had = _counts_in(last, len(stream.transcript))
        self._numbers = list(map(str, self._had))

    async def keep(self, outputs: list[Output]) -> None:
        if outputs:
            await self._journal.append(self._chunk, outputs)

    def framed(self, choice: int | None, events: Iterable[Event]) -> Iterator[bytes]:
        counter = -1 if choice is None else choice
        for event in events:
            self._counts[counter] += 1
            is_new, start = self._counts[counter] > self._had[counter], next(event)
            if is_new:
                self._numbers[counter] = str(self._counts[counter])
            # A client that had everything still gets the last event, to know that it has.
            if is_new or start.startswith(self._endings):
                yield f"id: {'.'.join(self._numbers)}\n".encode() + start
                yield from event
        yield b""  # so that a long run of events that aren't sent is cut into batches too


def _counts_in(last: str | None, choices: int) -> list[int]:
    if last is not None and not re.fullmatch(rf"[0-9]{{1,10}}(\.[0-9]{{1,10}}){{{choices}}}", last):
        raise loggable_refusal(f"{_LAST} is not the id of one of this reply's events", _LAST)
    return list(map(int, last.split("."))) if last else [0] * (choices + 1)


def _check_repeats(plans: list[Plan]) -> None:
    """The journal stores what a request's prompts share once for each of them."""
    if plans[1:] and len(encoded(replace(plans[0], prompt=()))) * len(plans) > _MOST_REPEATED:
        problem = (
            f"with an {_KEY}, the prompts times the size of all else, such as a prediction or a "
            f"grammar, can be {_MOST_REPEATED} bytes; send fewer prompts in a request"
        )
        raise loggable_refusal(f"prompt: {problem}", "prompt")


def _key(headers: Headers, caller: Caller) -> bytes:
    if not 0 < len(headers[_KEY]) <= 255:
        raise loggable_refusal(f"{_KEY} must have 1 to 255 characters", _KEY)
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
