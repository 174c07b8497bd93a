"""Checks a request's values against types, and names the field that is wrong."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar, overload

import msgspec
from msgspec import inspect

from stepfuse.config.errors import RequestError, explain, loggable, loggable_refusal

T = TypeVar("T")


@overload
def checked(value: Any, kind: type[T], field: str = "") -> T: ...
@overload
def checked(value: Any, kind: Any, field: str = "") -> Any: ...
def checked(value: Any, kind: Any, field: str = "") -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        path, complaint = explain(error)
        # msgspec's other complaints quote the value.
        logged = complaint if complaint.startswith(("expected ", "is required")) else "is invalid"
        if complaint.startswith("invalid enum value"):
            choices = f"; it takes {', '.join(_choices(inspect.type_info(kind), path))}"
            complaint, logged = complaint + choices, logged + choices
        param = (field + path if path.startswith("[") else f"{field}.{path}").strip(".")
        raise loggable(RequestError(f"{param}: {complaint}", param), logged) from None
    except UnicodeEncodeError:
        raise loggable_refusal(
            f"{field or 'the request'}: is not valid Unicode", field or None
        ) from None


def _choices(kind: inspect.Type, path: str) -> Iterator[str]:
    """The literal values that are allowed at a path inside a type."""
    name, _, rest = re.sub(r"\[.*?\]", "", path).lstrip(".").partition(".")
    if isinstance(kind, inspect.LiteralType):
        yield from map(str, kind.values)
    elif isinstance(kind, inspect.UnionType):
        yield from (value for each in kind.types for value in _choices(each, path))
    elif isinstance(kind, inspect.CollectionType):
        yield from _choices(kind.item_type, path)
    elif isinstance(kind, inspect.StructType):
        yield from (v for f in kind.fields if f.name == name for v in _choices(f.type, rest))
