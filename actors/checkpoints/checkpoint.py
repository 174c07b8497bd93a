"""A generation as plain data. Sampling is keyed and KV is only a cache, so it has no tensors.

These structs, with `Plan` and those in it, are a stored format. A new field needs a default, and
any other change a new version that this one migrates to.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from stepfuse.actors.output import Output
from stepfuse.actors.plan import Plan
from stepfuse.config.errors import RequestError, explain
from stepfuse.runtime.sampling.types import NO_LOGPROBS, Logprob, Logprobs

T = TypeVar("T")
_PIECE = 1024


class Progress(Struct, omit_defaults=True):
    """Some or all of one choice's output."""

    tokens: list[int] = []
    logprobs: Logprobs = NO_LOGPROBS
    prompt_logprobs: Logprobs = NO_LOGPROBS
    finished: bool = False

    def extend(self, more: "Progress") -> None:
        self.tokens += more.tokens
        self.logprobs = _extended(self.logprobs, more.logprobs)
        self.prompt_logprobs = _extended(self.prompt_logprobs, more.prompt_logprobs)
        self.finished |= more.finished

    @property
    def begun(self) -> bool:
        return bool(self.tokens or self.logprobs or self.prompt_logprobs or self.finished)


def progress_of(output: Output) -> Iterator[Progress]:
    """One piece, after a few more if it has a long prompt's logprobs. Each is quick to encode."""
    prompt = iter(output.prompt_logprobs)
    for _ in range(len(output.prompt_logprobs) // _PIECE):
        yield Progress(prompt_logprobs=Logprobs(islice(prompt, _PIECE)))
    logprobs, rest = output.logprobs or NO_LOGPROBS, Logprobs(prompt) or NO_LOGPROBS
    yield Progress(list(output.tokens), logprobs, rest, output.finish_reason is not None)


def _extended(logprobs: Logprobs, more: Logprobs) -> Logprobs:
    if more:
        logprobs = logprobs or Logprobs()
        logprobs.extend(more)
    return logprobs


class Checkpoint(Struct, kw_only=True, omit_defaults=True):
    version: Literal[1]
    model: str
    kv_scheme: str
    plans: list[Plan]
    choices: list[Progress]
    model_name: str = ""
    """That of a `[models.NAME]`."""

    @property
    def begun(self) -> bool:
        return any(progress.begun for progress in self.choices)

    def as_data(self) -> dict[str, Any]:
        data: dict[str, Any] = msgspec.json.decode(encoded(self))
        return data


class Mismatch(RequestError):
    """A checkpoint or an idempotency key belongs to something else."""


def restored(data: Mapping[str, Any] | str | bytes) -> Checkpoint:
    try:
        text = data if isinstance(data, str | bytes) else msgspec.json.encode(data)
        return decoded(text, Checkpoint)
    except msgspec.ValidationError as error:
        path, complaint = explain(error)
        hint = "; it may be from a newer stepfuse" * (path == "version")
        raise damaged(f"{path} {complaint}{hint}") from None
    except (msgspec.DecodeError, TypeError, UnicodeError, RecursionError) as error:
        raise damaged(str(error)) from None


def encoded(value: object) -> bytes:
    """As JSON, in which `Logprobs` are a list of `Logprob`."""
    return msgspec.json.encode(value, enc_hook=list)


def decoded(text: str | bytes, kind: type[T]) -> T:
    return msgspec.json.decode(text, type=kind, dec_hook=_packed)


def _packed(_: type, entries: Any) -> Logprobs:
    try:
        return Logprobs(msgspec.convert(entries, list[Logprob]))
    except OverflowError:
        raise ValueError("a token id is out of range") from None


def damaged(problem: str) -> RequestError:
    return RequestError(f"checkpoint: can't be read: {problem}", "checkpoint")
