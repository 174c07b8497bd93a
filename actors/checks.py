"""Checks a request's values against types, and names the field that is wrong."""

from typing import Any, TypeVar, overload

import msgspec

from stepfuse.config.errors import RequestError, explain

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
        param = (field + path if path.startswith("[") else f"{field}.{path}").strip(".")
        raise RequestError(f"{param}: {complaint}", param) from None
    except UnicodeEncodeError:
        raise RequestError(
            f"{field or 'the request'}: is not valid Unicode", field or None
        ) from None
