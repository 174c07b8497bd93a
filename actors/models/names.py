"""Finds the configured model that a request names. No name from a request is ever a path."""

from contextlib import suppress
from functools import partial

import anyio

from stepfuse.actors.models.abilities import read_abilities, wrong_kind
from stepfuse.actors.models.served import ServedModel
from stepfuse.config.errors import RequestError, loggable
from stepfuse.config.models import ANY_NAME
from stepfuse.runtime.models.pooling_spec import Kind


class UnknownModel(RequestError):
    pass


class ModelNames:
    def __init__(self, models: list[ServedModel]) -> None:
        """The first is the default."""
        self._models = models

    def listed(self) -> dict[str, ServedModel]:
        """Each model by its name, its aliases and its adapters' names."""
        return {
            name: model
            for model in self._models
            for name in (*model.config.names, *model.adapters.offered)
            if name != ANY_NAME
        }

    async def find(self, name: str | None, kind: Kind) -> ServedModel:
        """Without a name, it is the default model, or else the first of that kind."""
        if not (model := self.listed().get(name or "")):
            model = await self._stand_in(name, kind)
        elif kind != "generation":
            await self.kind_of(model)  # so that it isn't loaded only to refuse
        model.require(kind)
        return model

    async def find_any_kind(self, name: str | None) -> ServedModel:
        """For a route that only describes the model."""
        return self.listed().get(name or "") or await self._stand_in(name, "generation")

    async def kind_of(self, model: ServedModel) -> Kind | None:
        """It reads the model's small files, and none of its weights. None if that fails."""
        if not model.abilities:
            with suppress(Exception):  # its load will meet the same fault, and report it
                read = partial(read_abilities, model.config.settings.model)
                found = await anyio.to_thread.run_sync(read, abandon_on_cancel=True)
                model.abilities = model.abilities or found  # a load meanwhile knows better
        return model.kind

    async def _stand_in(self, name: str | None, kind: Kind) -> ServedModel:
        """The model for a request that has no name, or one that isn't listed."""
        candidates = [each for each in self._models if not name or ANY_NAME in each.config.names]
        if not candidates:
            raise self._unknown(str(name))
        if kind == "generation" and not (name and candidates[1:]):
            return candidates[0]
        for model in candidates:
            if await self.kind_of(model) == kind:
                return model
        # A model whose files can't be read may be the one, and its load will say what is wrong.
        if unread := [model for model in candidates if model.kind is None]:
            return unread[0]
        raise wrong_kind(candidates[0].name, candidates[0].kind or kind, kind)

    def _unknown(self, name: str) -> UnknownModel:
        if own := [each.name for each in self._models if each.config.settings.model.id == name]:
            problem = f"is served under another name; ask for {' or '.join(map(repr, own))}"
        else:
            problem = f"is not served; the served names are {', '.join(self.listed())}"
        error = UnknownModel(f"model {name[:200]!r} {problem}", "model", "model_not_found")
        return loggable(error, f"the model {problem}")
