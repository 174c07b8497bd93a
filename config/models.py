"""Lists the models that the settings describe, each with settings of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.config.settings import DenoisingSettings, ModelSettings, Settings

ANY_NAME = "*"


class ConfiguredModel(NamedTuple):
    name: str
    table: str
    """Where it is set: `model`, or `models.NAME`."""
    settings: Settings
    """As if it were the `[model]`."""
    preload: bool
    idle_seconds: float | None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.name, *self.settings.model.aliases)))


def configured_models(settings: Settings) -> list[ConfiguredModel]:
    """The first is the default."""
    alone = replace(settings, models={})
    models = [ConfiguredModel(settings.model.id, "model", alone, True, None)]
    for name, own in settings.models.items():
        model = ModelSettings(**{key: getattr(own, key) for key in ModelSettings.__struct_fields__})
        tables = {key: getattr(own, key) for key in ("sampling", "composition", "adapters")}
        view = replace(alone, model=model, denoising=DenoisingSettings(), **tables)
        models.append(ConfiguredModel(name, f"models.{name}", view, own.preload, own.idle_seconds))
    return models if settings.model.id else models[1:] or models


@contextmanager
def errors_of(model: ConfiguredModel) -> Iterator[None]:
    """Meanwhile, an error in a `[models.NAME]` or in its files says which table it is about."""
    try:
        yield
    except (ConfigError, ModelError) as error:
        if model.table != "model" and type(error) in (ConfigError, ModelError):
            error.args = (f"{model.table}: {error}",)
        raise


def check_models(settings: Settings) -> None:
    """Refuses a name that could mean two things, and a setting that no model would get."""
    if not settings.models:
        return
    if not settings.model.id:
        blank = Settings(
            composition=replace(Settings().composition, preset=settings.composition.preset)
        )
        for table in ("model", "sampling", "composition", "denoising", "adapters"):
            if getattr(settings, table) != getattr(blank, table):
                raise ConfigError(
                    f"[{table}] is for the default model, and model.id is not set; set it, or "
                    "move these settings under a [models.NAME]"
                )
    owners: dict[str, str] = {}
    for model in configured_models(settings):
        if not model.name.strip() or model.name == ANY_NAME:
            raise ConfigError(f"models: {model.name!r} can't be a model's name")
        if not model.settings.model.id:
            raise ConfigError(f"{model.table}.id is not set: name a model on the hub, or a folder")
        for name in (*model.names, *model.settings.adapters):
            if name != ANY_NAME and owners.setdefault(name, model.table) != model.table:
                raise ConfigError(
                    f"{owners[name]} and {model.table} both use the name {name!r}; a request's "
                    "model can name only one model, alias or adapter"
                )
