"""Drives a load against a URL or an embedded runtime, and notes when each piece of text came."""

import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

import anyio
import httpx
import msgspec
from msgspec import Struct

from stepfuse.actors.retrieval.requests import EmbedRequest
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Delta, Request
from stepfuse.api.bench.loads import Job
from stepfuse.config.errors import ConfigError, RequestError, StepfuseError


class Timing(Struct):
    sent: float
    pieces: list[float]
    ended: float = 0.0
    tokens: int = 0
    steps: int = 0
    proposed: int = 0
    accepted: int = 0
    launched: float | None = None
    """When its server was started, if it is the first request since then."""
    cpu_seconds: float = 0.0
    """Its server's CPU time over the whole round, if it is the round's first request."""
    resident_mb: float | None = None
    """Likewise, its server's memory after the round and the load's pause."""
    background_gaps: list[float] = []
    """Likewise, the seconds between the pieces of a stream that ran beside the round."""


class Target(Protocol):
    async def run(self, jobs: list[Job], clients: int, arrival: Job | None) -> list[Timing]: ...


class Clients:
    def _pieces(self, job: Job, timing: Timing) -> AsyncIterator[str]:
        """Yield each piece of the reply, and fill in the counts."""
        raise NotImplementedError

    async def _embed(self, job: Job) -> int:
        """Returns the number of tokens."""
        raise NotImplementedError

    async def run_beside(self, stream: Job, jobs: list[Job], clients: int) -> list[Timing]:
        """Runs the jobs while one stream follows another, and notes that stream's gaps."""
        gaps: list[float] = []
        timings: list[Timing] = []
        streaming = anyio.Event()

        async def keep_streaming() -> None:
            last = 0.0
            while not timings:
                async for _ in self._pieces(stream, Timing(0, [])):
                    now = time.perf_counter()
                    gaps.extend([now - last] * streaming.is_set())
                    last = now
                    streaming.set()

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(keep_streaming)
                await streaming.wait()
                timings += await self.run(jobs, clients, None)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        timings[0].background_gaps = gaps
        return timings

    async def run(self, jobs: list[Job], clients: int, arrival: Job | None) -> list[Timing]:
        timings: list[Timing] = []
        queue, streaming, began = iter(jobs), anyio.Event(), time.perf_counter()

        async def complete(job: Job, timing: Timing, on_piece: Callable[[], None]) -> str:
            text = ""
            if "input" in job.fields:
                timing.tokens = await self._embed(job)
            else:
                async for piece in self._pieces(job, timing):
                    text += piece
                    timing.pieces.append(time.perf_counter())
                    on_piece()
            timing.ended = time.perf_counter()
            return text

        def check_streaming() -> None:
            if arrival and all(len(timing.pieces) > 1 for timing in timings):
                streaming.set()

        async def converse(job: Job) -> None:
            if job.due:
                await anyio.sleep(began + job.due - time.perf_counter())
            for answer in (*job.answers, None):
                timings.append(Timing(began + job.due if job.due else time.perf_counter(), []))
                said = await complete(job, timings[-1], check_streaming)
                turns = [
                    {"role": "assistant", "content": said},
                    {"role": "user", "content": answer},
                ]
                job = job._replace(
                    fields=job.fields | {"messages": job.fields.get("messages", []) + turns}
                )

        async def client() -> None:
            for job in queue:
                try:
                    await converse(job)
                except RequestError:
                    if not job.may_be_refused:
                        raise
            streaming.set()

        try:
            async with anyio.create_task_group() as tasks:
                for _ in range(min(clients, len(jobs))):
                    tasks.start_soon(client)
                if arrival:
                    await streaming.wait()
                    await complete(arrival, Timing(0, []), lambda: None)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return timings


class Embedded(Clients):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def _embed(self, job: Job) -> int:
        request = EmbedRequest(
            texts=job.fields["input"], model=job.fields.get("model"), truncate=True
        )
        return (await self._runtime.pool(request)).tokens

    async def _pieces(self, job: Job, timing: Timing) -> AsyncIterator[str]:
        fields = dict(job.fields)
        if form := fields.pop("response_format", None):
            fields["grammar"] = form["json_schema"]["schema"]
        if "prediction" in fields:
            fields["prediction"] = fields["prediction"]["content"]
        if "propose" in fields:
            fields["propose"] = lambda *_: [100] * job.fields["propose"]
        async with self._runtime.stream(Request(**fields)) as events:
            async for event in events:
                if isinstance(event, Delta):
                    yield event.text
                else:
                    timing.tokens, timing.steps = event.usage.completion_tokens, event.usage.steps
                    timing.proposed = event.usage.proposed_tokens
                    timing.accepted = event.usage.accepted_tokens


class Remote(Clients):
    def __init__(
        self, http: httpx.AsyncClient, url: str, model: str | None, keyed: bool = False
    ) -> None:
        self._http, self._url = http, url.rstrip("/").removesuffix("/v1") + "/v1"
        self._model, self._keyed = model, keyed

    async def _embed(self, job: Job) -> int:
        body = {"model": self._model, "encoding_format": "base64", "truncate": True} | job.fields
        try:
            response = await self._http.post(f"{self._url}/embeddings", json=body)
            if response.is_error:
                raise StepfuseError(
                    f"{self._url}: {response.status_code} {response.content[:300]!r}"
                )
            return int(msgspec.json.decode(response.content)["usage"]["prompt_tokens"])
        except (httpx.HTTPError, ValueError, LookupError) as error:
            raise StepfuseError(f"{self._url} failed: {error!r}") from error

    async def _pieces(self, job: Job, timing: Timing) -> AsyncIterator[str]:
        if "propose" in job.fields:
            raise ConfigError("a load with propose needs embedded targets")
        url = f"{self._url}{'/chat' * ('messages' in job.fields)}/completions"
        key = {"Idempotency-Key": secrets.token_hex()} if self._keyed else None
        body = job.fields | {"stream": True, "stream_options": {"include_usage": True}}
        try:
            if self._model is None:
                self._model = (await self._http.get(f"{self._url}/models")).json()["data"][0]["id"]
            body.setdefault("model", self._model)
            async with self._http.stream("POST", url, json=body, headers=key) as response:
                if response.is_error:
                    problem = (
                        f"{self._url}: {response.status_code} {(await response.aread())[:300]!r}"
                    )
                    raise (RequestError if response.status_code == 400 else StepfuseError)(problem)
                rest = b""
                # httpx's own lines also end at characters, such as U+0085, that a text may have.
                async for chunk in response.aiter_bytes():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in lines:
                        is_event = line.startswith(b"data:") and line[5:].strip() != b"[DONE]"
                        if is_event and (text := _note(line, timing)):
                            yield text
        except RequestError:
            raise
        except (httpx.HTTPError, ValueError, LookupError) as error:
            raise StepfuseError(f"{self._url} failed: {error!r}") from error
        timing.tokens = timing.tokens or len(timing.pieces)


def _note(line: bytes, timing: Timing) -> str:
    """Take the counts from an event, and return its text."""
    event: dict[str, Any] = msgspec.json.decode(line[5:])
    if "error" in event:
        raise ValueError(event["error"])
    if usage := event.get("usage"):
        timing.tokens = usage["completion_tokens"]
        names, counts = ("steps", "proposed_tokens", "accepted_tokens"), usage.get("execution", {})
        timing.steps, timing.proposed, timing.accepted = (counts.get(name, 0) for name in names)
    choices = event.get("choices") or ()
    return "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices)
