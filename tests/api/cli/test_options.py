"""The flags, as far as the settings and the log level that they give."""

import logging

import pytest
from typer.testing import CliRunner

from stepfuse import ConfigError
from stepfuse.api.cli import commands, terminal


@pytest.fixture
def serve(monkeypatch):
    """Returns the settings that `stepfuse serve` would start with."""
    started, loggers = [], [logging.getLogger(name) for name in ("", "stepfuse")]
    levels = [logger.level for logger in loggers]
    monkeypatch.setattr("anyio.run", lambda _, config: started.append(config))
    monkeypatch.setattr(terminal, "_asked_level", None)

    def run(*words):
        CliRunner().invoke(commands.app, ["serve", *map(str, words)], catch_exceptions=False)
        return started.pop()

    yield run
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


def test_flags_replace_a_files_values_and_leave_the_others(serve, tmp_path):
    (file := tmp_path / "a.toml").write_text(
        "server.api_keys = ['old']\n[model]\naliases = ['old']\nmax_context = 9"
    )

    def values(*flags):
        config = serve(file, *flags)
        return config.model.max_context, config.model.aliases, config.server.api_keys

    assert values() == (9, ("old",), ("old",))
    flags = "--max-context 512 --alias a --alias * --api-key 123 --api-key k=,2"
    assert values(*flags.split()) == (512, ("a", "*"), ("123", "k=,2"))


def test_an_empty_key_does_not_open_the_server(serve):
    with pytest.raises(ConfigError, match=r"server\.api_keys.*visible ASCII"):
        serve("org/model", "--api-key", "")


def test_a_gguf_file_is_left_for_the_loader_to_explain(serve, tmp_path):
    (file := tmp_path / "model.gguf").write_bytes(b"GGUF\xff")
    assert serve(file).model.id == str(file)


@pytest.mark.parametrize(
    ("level", "ours", "others"),
    [("debug", logging.DEBUG, logging.WARNING), ("ERROR", logging.ERROR, logging.ERROR)],
)
def test_the_log_level_never_makes_other_libraries_talk(serve, level, ours, others):
    serve("org/model", "--log-level", level)
    terminal.hide_info_unless_asked()
    levels = [logging.getLogger(name).getEffectiveLevel() for name in ("stepfuse", "httpx")]
    assert levels == [ours, others]
