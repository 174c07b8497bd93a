"""Reads settings from TOML and from overrides, and says what is wrong with them."""

import codecs
import difflib
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
from msgspec import inspect

from stepfuse.config.errors import ConfigError, explain
from stepfuse.config.models import check_models
from stepfuse.config.paths import named_path
from stepfuse.config.settings import NamedModel, Settings, byte_count

T = TypeVar("T")
_MODELS = ("model.id", "id", "composition.draft.model")
# Settings that name a file or folder. In a TOML file they are relative to that file.
# `id` and `chat_template` are those of a `[models.NAME]`.
_PATHS = (
    *_MODELS,
    "model.chat_template",
    "chat_template",
    "server.tls_certificate",
    "server.tls_key",
)
# These may not exist yet.
_OWN_FOLDERS = ("memory.prefix_cache_dir", "checkpoints.dir")
# Two swapped letters in a name of four score this much. Below it, difflib takes `kind` for `id`.
_LEAST_LIKENESS = 0.75


class Config(Settings, frozen=True, kw_only=True):
    """The settings of one runtime. Make one with `Config.load` or `Config.from_dict`."""

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Self:
        """Read a TOML file. `overrides` has dotted keys: `{"composition.max_rows": 4}`."""
        file = named_path("the name of the settings file", path)
        tables = _read_toml(file)
        for _, own in _scopes(tables):
            _anchor_paths(own, file.parent)
        return cls.from_dict(tables, overrides)

    @classmethod
    def from_dict(
        cls, tables: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
    ) -> Self:
        """Take nested tables, shaped as the TOML file is."""
        merged: dict[str, Any] = {}
        for key, value in (*tables.items(), *(overrides or {}).items()):
            _put(merged, key, value)
        for prefix, own in _scopes(merged):
            _check_names(own, NamedModel if prefix else Settings, prefix)
            _check_paths(own, prefix)
        for key in setting_types():
            if key.endswith("_bytes") and isinstance(size := _get(merged, key), str):
                try:
                    _put(merged, key, byte_count(size))
                except ValueError as error:
                    raise ConfigError(f"{key}: {error}") from None
        config = _converted(merged | {"models": {}}, cls, "")
        named = merged.get("models", {})
        if not isinstance(named, dict):
            raise ConfigError("models: expected a table for each model, such as [models.small]")
        for name, table in named.items():
            if isinstance(table, dict) and isinstance(table.setdefault("composition", {}), dict):
                table["composition"].setdefault("preset", config.composition.preset)
            config.models[name] = _converted(table, NamedModel, f"models.{name}.")
        check_models(config)
        return config


def as_tables(settings: msgspec.Struct) -> dict[str, Any]:
    """Nested tables of the values that are set, as TOML can hold them."""

    def pruned(table: dict[str, Any]) -> dict[str, Any]:
        return {
            k: pruned(v) if isinstance(v, dict) else v for k, v in table.items() if v is not None
        }

    return pruned(msgspec.to_builtins(settings))


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Overrides from `KEY=VALUE` strings. A value is TOML, or else a bare string."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise ConfigError(
                f"--set takes KEY=VALUE, such as composition.max_rows=4: {assignment}"
            )
        try:
            overrides[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key] = text
    return overrides


def is_inline_template(value: str) -> bool:
    """Whether `model.chat_template` is the template itself, and not a file's name."""
    return "{{" in value or "{%" in value


def read_text(file: Path) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with any mark and any line ends."""
    try:
        data = file.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"can't read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file} is not UTF-8 (byte {error.start}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


@cache
def setting_types(root: type = Settings) -> dict[str, tuple[inspect.Type, ...]]:
    """The types that each table and setting may have, by dotted name."""

    def walk(table: inspect.Type, prefix: str) -> Iterator[tuple[str, tuple[inspect.Type, ...]]]:
        for entry in table.fields if isinstance(table, inspect.StructType) else ():
            kinds = entry.type.types if isinstance(entry.type, inspect.UnionType) else (entry.type,)
            yield prefix + entry.name, kinds
            for kind in kinds:
                yield from walk(kind, f"{prefix}{entry.name}.")

    return dict(walk(inspect.type_info(root), ""))


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{file} is not valid TOML: {error}") from None


def _converted(table: Any, kind: type[T], prefix: str) -> T:
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        path, complaint = explain(error)
        path = (prefix + path).removesuffix(".")
        raise ConfigError(f"{path}: {complaint}{_remedy(path, complaint)}") from None


def _scopes(tables: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The top level and then each `[models.NAME]`, after the start of its settings' names."""
    yield "", tables
    if isinstance(models := tables.get("models"), dict):
        yield from ((f"models.{name}.", t) for name, t in models.items() if isinstance(t, dict))


def _anchor_paths(tables: dict[str, Any], folder: Path) -> None:
    for key in _PATHS:
        value = _get(tables, key)
        if isinstance(value, str) and value.strip() and os.path.exists(folder / value):
            _put(tables, key, str(folder / value))
    for key in _OWN_FOLDERS:
        if isinstance(value := _get(tables, key), str) and value.strip():
            _put(tables, key, str(folder / os.path.expanduser(value)))
    if isinstance(adapters := tables.get("adapters"), dict):
        for name, value in adapters.items():
            if isinstance(value, str) and value.strip():
                adapters[name] = str(folder / os.path.expanduser(value))


def _get(tables: Any, key: str) -> Any:
    for name in key.split("."):
        tables = tables.get(name) if isinstance(tables, dict) else None
    return tables


def _put(tables: dict[str, Any], key: str, value: Any) -> None:
    name, _, rest = str(key).partition(".")
    entries = {rest: value} if rest else value
    if isinstance(entries, Mapping):
        if not isinstance(tables.get(name), dict):
            tables[name] = {}
        for inner, entry in entries.items():
            if name == "adapters":  # their names are the user's, and may have dots
                tables[name][inner] = os.fspath(entry) if isinstance(entry, os.PathLike) else entry
            elif name == "models":
                _put_model(tables[name], str(inner), entry)
            else:
                _put(tables[name], inner, entry)
    elif not (value is True and isinstance(tables.get(name), dict)):  # "on" keeps a table's keys
        tables[name] = os.fspath(value) if isinstance(value, os.PathLike) else value


def _put_model(models: dict[str, Any], key: str, value: Any) -> None:
    """A model's name may have dots, so it ends where the name of one of its settings begins."""
    parts = key.split(".")
    ends = (at for at in range(1, len(parts)) if parts[at] in NamedModel.__struct_fields__)
    end = next(ends, len(parts) if isinstance(value, Mapping) else max(len(parts) - 1, 1))
    name = ".".join(parts[:end])
    holder = {"table": models.get(name)}
    _put(holder, ".".join(["table", *parts[end:]]), value)
    models[name] = holder["table"]


def _check_names(tables: dict[str, Any], root: type, scope: str, prefix: str = "") -> None:
    known = setting_types(root)
    for name, value in tables.items():
        key = prefix + name
        if key not in known:
            advice = _advice_for_model(name, value, scope + prefix, scope)
            raise ConfigError(
                f"{scope}{key} is not a setting; {advice or _suggest(name, prefix, known)}"
            )
        for kind in known[key]:
            if isinstance(kind, inspect.StructType) and isinstance(value, dict):
                _check_names(value, root, scope, f"{key}.")
            elif isinstance(kind, inspect.LiteralType) and value not in kind.values:
                choices = [str(choice) for choice in kind.values]
                near = difflib.get_close_matches(str(value).lower(), choices, n=1)
                hint = f"did you mean {near[0]}? " if near else ""
                raise ConfigError(
                    f"{scope}{key} can't be {value!r}; {hint}it takes {', '.join(choices)}"
                )


def _check_paths(tables: dict[str, Any], scope: str) -> None:
    paths = {key: _get(tables, key) for key in (*_PATHS, *_OWN_FOLDERS)}
    if isinstance(adapters := tables.get("adapters"), dict):
        paths |= {f"adapters.{name}": folder for name, folder in adapters.items()}
    for key, value in paths.items():
        if not isinstance(value, str) or (key in _MODELS and not value):  # "" names no model
            continue
        if not (key.endswith("chat_template") and is_inline_template(value)):
            named_path(scope + key, value)


def _remedy(path: str, complaint: str) -> str:
    """What to add to those of msgspec's complaints that don't say what to do."""
    if path == "model" and complaint.endswith("got str"):
        return "; a model's name goes in model.id"
    if path.startswith("models.") and complaint == "expected object, got str":
        return '; a model\'s table looks like [models.small], with id = "..." below it'
    if path.rpartition(".")[2] == "adapters" and complaint == "expected str, got object":
        return '; an adapter is name = "folder", and a name that has dots needs quotes'
    if path.startswith("server.api_keys["):
        return "; a key is one or more visible ASCII characters, with no spaces"
    return ""


def _advice_for_model(name: str, value: Any, table: str, scope: str) -> str | None:
    """What was meant by an unknown name, if `table` is `model.` or a `models.NAME.` itself."""
    if table != (scope or "model."):
        return None
    parts = [scope.removeprefix("models.").removesuffix("."), name] if scope else [name]
    while isinstance(value, dict) and value and not value.keys() & NamedModel.__struct_fields__:
        part, value = next(iter(value.items()))
        parts.append(part)
    if isinstance(value, dict) and (value or not scope):
        if parts[1:]:
            return f'quote a model\'s name that has dots: [models."{".".join(parts)}"]'
        return f"a further model's table is [models.{name}]"
    if name in ("kind", "type", "task"):
        return "a model's kind is read from its files"
    if name in ("model", "name", "path"):
        return "a model's name on the hub, or its folder, goes in id"
    if name in ("preload", "idle_seconds"):
        return "only a [models.NAME] takes it"
    return None


def _suggest(name: str, prefix: str, known: Iterable[str]) -> str:
    parts = [key.rpartition(".") for key in known]
    siblings = [leaf for table, dot, leaf in parts if table + dot == prefix]
    spelled = name.lower().replace("-", "_")
    elsewhere = ["".join(part) for part in parts if part[2] == spelled and part[2] not in siblings]
    near = elsewhere or difflib.get_close_matches(spelled, siblings, 1, _LEAST_LIKENESS)
    return f"did you mean {near[0]}?" if near else f"the choices are {', '.join(siblings)}"
