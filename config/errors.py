"""The errors that stepfuse raises on purpose."""

import re
from typing import TypeVar

import msgspec


class StepfuseError(Exception):
    """The base of every error whose message is meant for the user."""


class ConfigError(StepfuseError, ValueError):
    """A setting is wrong, or can't be honoured on this model or device."""


class ModelError(StepfuseError):
    """The model can't be found, read or served."""


class RequestError(StepfuseError, ValueError):
    """The request was refused before any work began. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class UnavailableError(StepfuseError):
    """The runtime is closed or has stopped. The same request may succeed elsewhere."""


class OverloadedError(UnavailableError):
    """The queue is full. The same request may succeed later."""


class RanksLost(UnavailableError):
    """One of the model's ranks has died, stalled or failed. All have to be started again."""


class GenerationError(StepfuseError):
    """An admitted request failed."""


E = TypeVar("E", bound=StepfuseError)


def loggable(error: E, instead: str | None = None) -> E:
    """Lets the log have this error's message, or the text given `instead`.

    What is logged may have field names, numbers and the server's own names, but no request's text.
    """
    vars(error)["_logged"] = instead
    return error


def loggable_refusal(
    message: str, param: str | None = None, code: str | None = None
) -> RequestError:
    """A `RequestError` whose message quotes no request's text."""
    return loggable(RequestError(message, param, code))


def logged_reason(error: StepfuseError) -> str:
    """What the log may say of an error. Any message may quote a prompt, unless known not to."""
    if "_logged" in vars(error) or isinstance(error, UnavailableError | ConfigError | ModelError):
        return vars(error).get("_logged") or str(error)
    return "only in the reply, since it may quote the request"


def explain(error: msgspec.ValidationError) -> tuple[str, str]:
    """Split one of msgspec's messages into a dotted path, which may be empty, and a complaint."""
    complaint, _, where = str(error).partition(" - at ")
    found = re.search(r"`\$\.?(.*)`", where)
    path = found[1].removesuffix("[...]") if found else ""
    if missing := re.fullmatch(r"Object missing required field `(.*)`", complaint):
        return f"{path}.{missing[1]}".lstrip("."), "is required"
    complaint = complaint.replace(" | null", "").replace("`", "")
    return path, complaint[:1].lower() + complaint[1:]
