"""What all protocols do with a body: bound it, parse it, and sort out its fields."""

import codecs
from collections.abc import Callable, Container
from typing import Any, TypeVar

import anyio
import msgspec

from stepfuse.actors.chat.reasoning import EFFORTS
from stepfuse.actors.checks import checked
from stepfuse.actors.json_size import MAX_DEPTH, json_size
from stepfuse.actors.limits import MAX_MESSAGES
from stepfuse.api.http.errors import Refused
from stepfuse.api.http.known import IDLE, INERT, REMEDIES, SYNONYMS
from stepfuse.config.errors import RequestError, loggable, loggable_refusal
from stepfuse.config.log import log

T = TypeVar("T")
BOM = codecs.BOM_UTF8
# A body of this size takes a millisecond or two to decode, which is ten hops to a thread.
_SMALL_BYTES = 2**14
# A reply's reasoning, text and calls are items of their own in `input`, and become one message.
_MOST_ITEMS = {"messages": MAX_MESSAGES, "input": 4 * MAX_MESSAGES}
_BYTES_A_VALUE = 100

_BUDGETS = {"none": 0, "minimal": 256, "low": 2048, "medium": 8192}


async def on_body(work: Callable[[bytes], T], body: bytes) -> T:
    """Works on a large body in a thread, so that the event loop goes on."""
    if len(body) <= _SMALL_BYTES:
        return work(body)
    return await anyio.to_thread.run_sync(work, body)


def decoded_size(body: bytes) -> int:
    """About the memory that a JSON text takes as objects. Refuses one that is too deep or has too
    many values, without building them."""
    size = json_size(body)
    if size.excess:
        raise Refused(413, f"the body has {size.excess}")
    if size.depth > MAX_DEPTH:
        raise loggable_refusal(f"the body's JSON is nested more than {MAX_DEPTH} deep")
    return len(body) + _BYTES_A_VALUE * size.values


class _Typed(msgspec.Struct):
    type: str


def type_of(block: Any, field: str) -> str:
    return checked(block, _Typed, field).type


def object_in(raw: bytes) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(raw.removeprefix(BOM))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise loggable_refusal(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise loggable_refusal("the body must be a JSON object")
    return fields


def fields_in(raw: bytes, served: Container[str]) -> dict[str, Any]:
    """A body's fields that aren't null. Each other than those `served` must ask for nothing, or
    else be one that no API defines."""
    fields = {name: value for name, value in object_in(raw).items() if value is not None}
    for name, most in _MOST_ITEMS.items():
        if name in served and isinstance(items := fields.get(name), list) and len(items) > most:
            raise loggable_refusal(f"{name}: a request has at most {most}, not {len(items)}", name)
    if fields.get("seed") == -1:  # what llama.cpp's clients send for a random one
        del fields["seed"]
    others = sorted(name for name in fields if name not in served and name not in INERT)
    for name in others:
        if name in IDLE and fields[name] not in IDLE[name]:
            raise unsupported(name, f"is not supported on this route{_remedy(name, served)}")
    if unknown := [name for name in others if name not in IDLE]:
        log.warning("ignoring unknown fields", fields=[name[:40] for name in unknown[:20]])
    return fields


def _remedy(name: str, served: Container[str]) -> str:
    if name in REMEDIES and REMEDIES[name][0] in served:
        return f"; {REMEDIES[name][1]}"
    kin = (other for group in SYNONYMS if name in group for other in group)
    return next((f"; see {other}" for other in kin if other in served), "")


def unsupported(field: str, problem: str = "is not supported") -> RequestError:
    """`problem` is logged. To quote the request, use `unsupported_value`."""
    return loggable_refusal(f"{field} {problem}", field, "unsupported_parameter")


def unsupported_value(field: str, value: object, rest: str = "") -> RequestError:
    error = unsupported(field, f"can't be {value}{rest}")
    return loggable(error, f"can't have this value{rest}")


def reasoning_budget(effort: Any, field: str) -> int | None:
    if effort is not None and effort not in EFFORTS:
        raise loggable_refusal(f"{field}: expected one of {', '.join(EFFORTS)}", field)
    return _BUDGETS.get(effort)


def check_generation_prompt(add_generation_prompt: bool, continue_final_message: bool) -> None:
    if not (add_generation_prompt or continue_final_message):
        raise unsupported("add_generation_prompt", "can be false only with continue_final_message")
