"""What all protocols do with a body: bound it, parse it, and sort out its fields."""

from collections.abc import Container
from typing import Any

import msgspec
import numpy as np

from stepfuse.actors.chat.reasoning import EFFORTS
from stepfuse.actors.checks import checked
from stepfuse.actors.supervisor import Runtime
from stepfuse.api.http.errors import Refused
from stepfuse.api.http.known import IDLE, INERT, SYNONYMS
from stepfuse.config.errors import RequestError
from stepfuse.config.log import log

MAX_DEPTH, MAX_VALUES = 128, 2**21
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_BYTES_A_VALUE = 100

_BUDGETS = {"none": 0, "minimal": 256, "low": 2048, "medium": 8192}


def decoded_size(body: bytes) -> int:
    """About the memory that a JSON text takes as objects. Refuses one that is too deep or has too
    many values, without building them."""
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    codes = np.frombuffer(marks, np.uint8)
    quotes = codes == ord('"')
    codes = codes[~(np.logical_xor.accumulate(quotes) | quotes)]
    opens, commas = (codes == ord("[")) | (codes == ord("{")), codes == ord(",")
    if (values := int(np.count_nonzero(opens | commas))) > MAX_VALUES or len(
        codes
    ) > 2 * MAX_VALUES:
        raise Refused(413, f"the body has more than {MAX_VALUES} JSON values")
    if np.cumsum(2 * opens.astype(np.int32) + commas - 1).max(initial=0) > MAX_DEPTH:
        raise RequestError(f"the body's JSON is nested more than {MAX_DEPTH} deep")
    return len(body) + _BYTES_A_VALUE * values


class _Typed(msgspec.Struct):
    type: str


def type_of(block: Any, field: str) -> str:
    return checked(block, _Typed, field).type


def fields_in(raw: bytes, served: Container[str]) -> dict[str, Any]:
    """A body's fields that aren't null. Each other than those `served` must ask for nothing, or
    else be one that no API defines."""
    try:
        fields = msgspec.json.decode(raw.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    fields = {name: value for name, value in fields.items() if value is not None}
    if fields.get("seed") == -1:  # what llama.cpp's clients send for a random one
        del fields["seed"]
    others = sorted(name for name in fields if name not in served and name not in INERT)
    for name in others:
        if name in IDLE and fields[name] not in IDLE[name]:
            kin = (other for group in SYNONYMS if name in group for other in group)
            hint = next((f"; see {other}" for other in kin if other in served), "")
            raise unsupported(name, f"is not supported on this route{hint}")
    if unknown := [name[:40] for name in others if name not in IDLE]:
        log.warning("ignoring unknown fields", fields=unknown[:20])
    return fields


def unsupported(field: str, problem: str = "is not supported") -> RequestError:
    return RequestError(f"{field} {problem}", field, "unsupported_parameter")


def reasoning_budget(effort: Any, field: str) -> int | None:
    if effort is not None and effort not in EFFORTS:
        raise RequestError(f"{field}: expected one of {', '.join(EFFORTS)}", field)
    return _BUDGETS.get(effort)


def template_variables(
    effort: str | None, given: dict[str, Any] | None, runtime: Runtime
) -> dict[str, Any]:
    """A body's `chat_template_kwargs`, over what tells the template of a valid `effort`."""
    return runtime.model_info.chat.effort_variables(effort) | (given or {})


def check_generation_prompt(add_generation_prompt: bool, continue_final_message: bool) -> None:
    if not (add_generation_prompt or continue_final_message):
        raise unsupported("add_generation_prompt", "can be false only with continue_final_message")


def served_names(runtime: Runtime) -> list[str]:
    model = runtime.config.model
    names = (model.id, *model.aliases, *runtime.adapters)
    return list(dict.fromkeys(name for name in names if name != "*"))


def check_model(name: str | None, runtime: Runtime) -> str:
    names = served_names(runtime)
    if name and name not in names and "*" not in runtime.config.model.aliases:
        problem = f"model {name[:200]!r} is not served; the served names are {', '.join(names)}"
        raise Refused(404, problem, "model_not_found", "model")
    return name or names[0]


def adapter_for(model: str | None, adapter: str | None, runtime: Runtime) -> str | None:
    if model not in runtime.adapters:
        return adapter
    if adapter not in (None, model):
        raise RequestError(f"adapter: model already names the adapter {model}", "adapter")
    return model
