"""The errors that stepfuse raises on purpose."""

import re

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


def explain(error: msgspec.ValidationError) -> tuple[str, str]:
    """Split one of msgspec's messages into a dotted path, which may be empty, and a complaint."""
    complaint, _, where = str(error).partition(" - at ")
    found = re.search(r"`\$\.?(.*)`", where)
    path = found[1].removesuffix("[...]") if found else ""
    if missing := re.fullmatch(r"Object missing required field `(.*)`", complaint):
        return f"{path}.{missing[1]}".lstrip("."), "is required"
    complaint = complaint.replace(" | null", "").replace("`", "")
    return path, complaint[:1].lower() + complaint[1:]
