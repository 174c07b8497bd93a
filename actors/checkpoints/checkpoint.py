"""A generation as plain data. Sampling is keyed and KV is only a cache, so it has no tensors.

These structs, with `Plan` and those in it, are a stored format. A new field needs a default, and
any other change a new version that this one migrates to.
"""

from collections.abc import Container, Mapping
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.inputs.planning import Plan
from stepfuse.actors.inputs.prompts import check_ids
from stepfuse.actors.types import Delta, TokenLogprob
from stepfuse.config.errors import RequestError, explain
from stepfuse.runtime.engine.messages import Logprob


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
        raise _damaged(f"{path} {complaint}{hint}") from None
    except (msgspec.DecodeError, TypeError, UnicodeError, RecursionError) as error:
        raise _damaged(str(error)) from None


def check(checkpoint: Checkpoint, model: ModelInfo, adapters: Container[str]) -> None:
    """That it can go on here, and give what it would have given."""
    scheme = model.kv_scheme
    if checkpoint.model != model.fingerprint:
        raise Mismatch("the generation began on another model", "checkpoint")
    if checkpoint.kv_scheme != scheme:
        problem = (
            f"the generation began with the KV scheme {checkpoint.kv_scheme}, and not {scheme}"
        )
        raise Mismatch(problem, "checkpoint")
    if any(plan.adapter and plan.adapter not in adapters for plan in checkpoint.plans):
        raise Mismatch("the generation began with an adapter that isn't mounted", "checkpoint")
    if not checkpoint.plans or sum(plan.n for plan in checkpoint.plans) != len(checkpoint.choices):
        raise _damaged("it has the wrong number of choices")
    owners = (plan for plan in checkpoint.plans for _ in range(plan.n))
    for plan, done in zip(owners, checkpoint.choices, strict=True):
        if bool(plan.denoising) == (model.context == "causal"):
            raise _damaged("it has another method than the model")
        if plan.tools and plan.reply and not plan.reply.calls:
            raise _damaged("it has tools, and no syntax for their calls")
        if max(1, len(done.tokens)) > plan.room(model.max_context):
            problem = f"the generation is longer than the context, {model.max_context} tokens"
            raise RequestError(problem, "checkpoint", "context_length_exceeded")
        scored = len(done.tokens) if plan.sampling.logprobs is not None else 0
        if len(done.logprobs) != scored or len(done.tokens) > plan.max_tokens:
            raise _damaged("its lengths don't agree")
        entries = (*done.logprobs, *done.prompt_logprobs)
        named = [token for entry in entries for token in (entry.token, *dict(entry.top))]
        given = (*plan.prompt, *plan.suffix, *plan.prediction, *plan.sampling.logit_bias)
        ids = (*given, *plan.eos, *plan.stop_tokens, *done.tokens, *named)
        check_ids(ids, model, "checkpoint")


def _plain(logprob: TokenLogprob) -> Logprob:
    return Logprob(logprob.token, logprob.logprob, tuple((t.token, t.logprob) for t in logprob.top))


def _damaged(problem: str) -> RequestError:
    return RequestError(f"checkpoint: can't be read: {problem}", "checkpoint")
