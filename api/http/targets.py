"""Finds and loads the model that a body names, since decoding the rest depends on the model."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import msgspec

from stepfuse.actors.checks import checked
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.supervisor import Runtime
from stepfuse.api.http.bodies import BOM, object_in, on_body
from stepfuse.config.settings import Limits


class Target(NamedTuple):
    name: str
    """As the request gave it, which is how the reply words it."""
    model: ModelInfo
    limits: Limits

    def template_variables(
        self, effort: str | None, given: dict[str, Any] | None
    ) -> dict[str, Any]:
        """A body's `chat_template_kwargs`, over what tells the template of a valid `effort`."""
        return self.model.chat.effort_variables(effort) | (given or {})


class _Named(msgspec.Struct):
    model: str | None = None


@asynccontextmanager
async def target_of(raw: bytes, runtime: Runtime) -> AsyncIterator[Target]:
    """The model generates text, and stays loaded meanwhile."""
    name = await on_body(_name_in, raw)
    async with runtime.using(name, "generation") as model:
        yield Target(name or model.name, model.generation, runtime.config.server.limits)


def _name_in(raw: bytes) -> str | None:
    try:
        return msgspec.json.decode(raw.removeprefix(BOM), type=_Named).model
    except (msgspec.DecodeError, UnicodeDecodeError):
        return checked(object_in(raw), _Named).model  # these say what is wrong
