"""Checks the settings, and the files that they name, before a load that may take minutes.

It needs neither the model's weights nor MLX. Whether a file fits the model is found out later.
"""

import os
from pathlib import Path

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser

from stepfuse.actors.models.adapters import check_adapter
from stepfuse.config import presets
from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.config.loading import is_inline_template, read_text
from stepfuse.config.models import ConfiguredModel, configured_models, errors_of
from stepfuse.config.paths import require_folder
from stepfuse.config.settings import Settings
from stepfuse.runtime.distributed.launcher import check_distributed, is_follower
from stepfuse.runtime.models.files import locate


def check_before_loading(settings: Settings) -> None:
    check_distributed(settings)
    if is_follower(settings):
        raise ConfigError(
            "distributed: only rank 0 can open a runtime; run `stepfuse serve` with the same "
            "settings on the other ranks"
        )
    for each in configured_models(settings):
        with errors_of(each):
            _check_model(each)
    if (folder_name := settings.memory.prefix_cache_dir) is not None:
        require_folder("memory.prefix_cache_dir", Path(folder_name).expanduser())


def _check_model(configured: ConfiguredModel) -> None:
    settings = configured.settings
    model, composition = settings.model, settings.composition
    presets.check(composition)
    if model.chat_template is not None:
        _check_template(model.chat_template)
    for name, folder in settings.adapters.items():
        check_adapter(name, folder, configured.names)
    if drafter := composition.draft_table.model:
        _check_drafter(drafter)
    if composition.kv and composition.kv.override == "config":
        _check_kv_config(model.id)


class _GenerationTag(jinja2.ext.Extension):
    """Parses `{% generation %}`, which transformers adds to Jinja."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _check_template(given: str) -> None:
    inline = is_inline_template(given)
    try:
        source = given if inline else read_text(Path(given).expanduser())
    except ConfigError as error:
        raise ConfigError(
            f"model.chat_template: {error}; it takes a Jinja template, or a file with one"
        ) from None
    if not source.strip():
        raise ConfigError(f"model.chat_template: {given} is empty")
    try:
        jinja2.Environment(extensions=[jinja2.ext.loopcontrols, _GenerationTag]).parse(source)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"model.chat_template: {'the template' if inline else given} is not valid Jinja: "
            f"line {error.lineno}: {error.message}"
        ) from None


def _check_drafter(name: str) -> None:
    if os.path.exists(name) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        try:
            locate(name)  # no name on the hub looks like that, so nothing is downloaded
        except ModelError as error:
            raise ModelError(f"composition.draft.model: {error}") from None


def _check_kv_config(model_id: str) -> None:
    folder = Path(model_id).expanduser()  # a model on the hub has none yet
    if model_id and os.path.isdir(folder) and not os.path.isfile(folder / "kv_config.json"):
        raise ConfigError(f'composition.kv.override = "config" needs kv_config.json in {folder}')
