"""A generation as plain data. Sampling is keyed and KV is only a cache, so it has no tensors.

These structs, with `Plan` and those in it, are a stored format. A new field needs a default, and
any other change a new version that this one migrates to.
"""

from collections.abc import Mapping
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from stepfuse.actors.plan import Plan
from stepfuse.actors.types import Delta, TokenLogprob
from stepfuse.config.errors import RequestError, explain
from stepfuse.runtime.sampling.types import Logprob


class Progress(Struct, omit_defaults=True):
    """Some or all of one choice's output."""

    tokens: list[int] = []
    logprobs: list[Logprob] = []
    prompt_logprobs: list[Logprob] = []
    finished: bool = False

    @classmethod
    def of(cls, delta: Delta) -> Self:
        logprobs, prompt = (
            list(map(_plain, own)) for own in (delta.logprobs, delta.prompt_logprobs)
        )
        return cls(list(delta.tokens), logprobs, prompt, delta.finish_reason is not None)

    def extend(self, more: "Progress") -> None:
        self.tokens += more.tokens
        self.logprobs += more.logprobs
        self.prompt_logprobs += more.prompt_logprobs
        self.finished |= more.finished


class Checkpoint(Struct, kw_only=True):
    version: Literal[1]
    model: str
    kv_scheme: str
    plans: list[Plan]
    choices: list[Progress]

    @property
    def begun(self) -> bool:
        return any(progress != Progress() for progress in self.choices)

    def as_data(self) -> dict[str, Any]:
        data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return data


class Mismatch(RequestError):
    """A checkpoint or an idempotency key belongs to something else."""


def restored(data: Mapping[str, Any] | str | bytes) -> Checkpoint:
    try:
        text = data if isinstance(data, str | bytes) else msgspec.json.encode(data)
        return msgspec.json.decode(text, type=Checkpoint)
    except msgspec.ValidationError as error:
        path, complaint = explain(error)
        hint = "; it may be from a newer stepfuse" * (path == "version")
        raise damaged(f"{path} {complaint}{hint}") from None
    except (msgspec.DecodeError, TypeError, UnicodeError, RecursionError) as error:
        raise damaged(str(error)) from None


def _plain(logprob: TokenLogprob) -> Logprob:
    return Logprob(logprob.token, logprob.logprob, tuple((t.token, t.logprob) for t in logprob.top))


def damaged(problem: str) -> RequestError:
    return RequestError(f"checkpoint: can't be read: {problem}", "checkpoint")
