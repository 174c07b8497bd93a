"""The request fields that chat and text completions share."""

from typing import Any, Literal, TypeVar

from msgspec import Struct

from stepfuse.actors.chat.messages import joined_text
from stepfuse.actors.checks import checked
from stepfuse.api.http.bodies import fields_in
from stepfuse.api.http.known import SAMPLING
from stepfuse.api.openai import constraints
from stepfuse.config.errors import loggable_refusal

_PASSED = (*SAMPLING, "n", "stop")


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Prediction(Struct):
    type: Literal["content"]
    content: str | list[Any]


class Body(Struct, kw_only=True):
    model: str | None = None
    adapter: str | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: dict[str, float] | None = None
    prediction: _Prediction | None = None


B = TypeVar("B", bound=Body)


def decode(raw: bytes, kind: type[B]) -> tuple[B, dict[str, Any]]:
    """A route's body, and the arguments for `Request` that both routes share."""
    fields = fields_in(raw, {*kind.__struct_fields__, *_PASSED, *constraints.FIELDS})
    body = checked(fields, kind)
    cap = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    if fields.get(cap, 0) < 0:
        raise loggable_refusal(f"{cap}: expected int >= 0", cap)
    shared = {name: fields[name] for name in _PASSED if name in fields}
    return body, shared | {
        "max_tokens": fields.get(cap),
        "model": body.model,
        "adapter": body.adapter,
        "logit_bias": _bias(body),
        "grammar": constraints.grammar_in(fields),
        "prediction": body.prediction
        and joined_text(body.prediction.content, "prediction.content", ""),
    }


def _bias(body: Body) -> dict[int, float] | None:
    try:
        return {int(token): bias for token, bias in (body.logit_bias or {}).items()}
    except ValueError:
        raise loggable_refusal("logit_bias: its keys must be token ids", "logit_bias") from None
