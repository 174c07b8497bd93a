"""Checks the kinds of what is passed to the Python API, and says what to pass instead."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from stepfuse.actors.types import Request
from stepfuse.config.errors import ConfigError, RequestError
from stepfuse.config.loading import Config, as_tables

Source = Config | Mapping[str, Any] | str | os.PathLike[str]


def config_from(source: Source) -> Config:
    if isinstance(source, Config):
        return Config.from_dict(as_tables(source))  # a struct checks nothing when built
    if isinstance(source, Mapping):
        return Config.from_dict(source)
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            "open() takes a model's name or folder, a .toml file, a dict of settings or a "
            f"stepfuse.Config, not {kind_of(source)}"
        )
    name = os.fsdecode(source)
    is_model_file = name.lower().endswith((".gguf", ".safetensors"))  # the loader explains these
    if name.lower().endswith(".toml") or (os.path.isfile(name) and not is_model_file):
        return Config.load(name)
    return Config.from_dict({"model": {"id": name}})


def check_request(request: object) -> None:
    if isinstance(request, Request):
        return
    remedy = 'pass stepfuse.Request(prompt="...") or stepfuse.Request(messages=[...])'
    if isinstance(request, str):
        remedy = (
            "pass stepfuse.Request(prompt=text) to continue the text, or "
            'stepfuse.Request(messages=[{"role": "user", "content": text}]) to chat'
        )
    elif isinstance(request, Mapping) and "role" not in request:
        remedy = "pass stepfuse.Request(**fields)"
    elif isinstance(request, list | tuple) and request:
        if isinstance(request[0], Mapping):
            remedy = "pass stepfuse.Request(messages=messages)"
        elif isinstance(request[0], Request | str):
            remedy = "make a call for each stepfuse.Request; those made at once share forwards"
    raise RequestError(f"a request is a stepfuse.Request, not {kind_of(request)}; {remedy}")


def listed(values: Any) -> Any:
    """Takes an array, a data frame's column or a generator as the list that it stands for."""
    if hasattr(values, "tolist"):
        return values.tolist()
    return list(values) if isinstance(values, Iterator) else values


def kind_of(value: object) -> str:
    """Names a value's type for an error, without quoting what may be a prompt."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
