"""`[models.NAME]` tables."""

import re
import tomllib

import pytest
from typer.testing import CliRunner

from stepfuse import Config, ConfigError
from stepfuse.api.cli import commands as cli
from stepfuse.config.loading import as_tables, parse_assignments
from stepfuse.config.models import configured_models

FILE = """
[model]
id = "org/big"
[sampling]
temperature = 0.5
[composition]
preset = "auto"
max_rows = 3

[models."qwen2.5-0.5b"]
id = "small"
chat_template = "chat.jinja"
idle_seconds = 60
sampling.top_k = 5
composition.echo = false
adapters."sql.v2" = "lora"

[models.adapters]
id = "org/embedder"
preload = true
composition.preset = "none"
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "small").mkdir()
    (tmp_path / "chat.jinja").touch()
    (tmp_path / "a.toml").write_text(FILE)
    return tmp_path / "a.toml"


def test_each_has_its_own_tables_and_takes_only_the_preset(file):
    default, small, other = configured_models(Config.load(file))
    assert (default.name, default.preload, default.settings.models) == ("org/big", True, {})
    assert (small.name, small.preload, small.idle_seconds) == ("qwen2.5-0.5b", False, 60)
    own = small.settings
    assert (own.sampling.temperature, own.sampling.top_k) == (None, 5)
    assert (own.composition.preset, own.composition.max_rows) == ("auto", None)
    assert own.model.id == str(file.parent / "small")
    assert own.model.chat_template == str(file.parent / "chat.jinja")
    assert own.adapters == {"sql.v2": str(file.parent / "lora")}
    assert (other.name, other.preload) == ("adapters", True)
    assert other.settings.composition.preset == "none"


def test_overrides_reach_a_name_with_dots(file):
    given = ["models.qwen2.5-0.5b.composition.max_rows=2", "models.new.1.id=org/new"]
    config = Config.load(file, parse_assignments(given))
    assert config.models["qwen2.5-0.5b"].composition.max_rows == 2
    assert config.models["qwen2.5-0.5b"].composition.echo is False
    assert config.models["new.1"].id == "org/new"
    assert Config.from_dict(as_tables(config)) == config


@pytest.mark.parametrize("text", [FILE, "models.only.id = 'org/only'"], ids=["both", "named alone"])
def test_the_printed_settings_load_again(file, text):
    file.write_text(text)
    printed = CliRunner().invoke(cli.app, ["config", str(file)]).stdout
    assert Config.from_dict(tomllib.loads(printed)).models == Config.load(file).models


def test_without_a_model_table_the_first_is_the_default():
    config = Config.from_dict({"models": {"b": {"id": "org/b"}, "a": {"id": "org/a"}}})
    assert [each.name for each in configured_models(config)] == ["b", "a"]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"models.a.idle_second": 3}, "models.a.idle_second is not a setting; did you mean idle_s"),
        ({"models.a.composition.max_row": 3}, "models.a.composition.max_row is not a setting"),
        ({"models.a.dtype": "fp16"}, "models.a.dtype can't be 'fp16'"),
        ({"models.a.idle_seconds": 0}, "models.a.idle_seconds: expected float > 0"),
        ({"models.a.chat_template": " "}, "models.a.chat_template is empty"),
        ({"models.b": "org/b"}, "models.b: expected object, got str; a model's table looks like"),
        ({"models": [{"id": "org/b"}]}, "models: expected a table for each model"),
        ({"models.b.preload": True}, "models.b.id is not set"),
        ({"models": {"*": {"id": "org/b"}}}, "'*' can't be a model's name"),
        ({"model.aliases": ["a"]}, "model and models.a both use the name 'a'"),
        ({"adapters.x": "x", "models.a.adapters.x": "y"}, "both use the name 'x'"),
        ({"model.id": "", "sampling.top_k": 3}, "[sampling] is for the default model"),
        ({"model.preload": False}, "model.preload is not a setting"),
        ({"memory.budget": "lots"}, "budget: 'lots' is not a size"),
    ],
    ids=str,
)
def test_mistakes_are_named(tables, message):
    usual = {"model": {"id": "org/m"}, "models": {"a": {"id": "o/a"}}}
    with pytest.raises(ConfigError, match=re.escape(message)):
        Config.from_dict(usual, tables)
