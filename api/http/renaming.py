"""The runtime names a fault by a chat request's fields. Other protocols have their own names."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from stepfuse.config.errors import RequestError


@contextmanager
def renamed(names: Mapping[str, str]) -> Iterator[None]:
    """`names` maps the start of a field's path. The longest that fits is used."""
    try:
        yield
    except RequestError as error:
        param = error.param or ""
        starts = (param[: cut.start()] for cut in reversed(list(re.finditer(r"[.\[]|$", param))))
        if start := next((start for start in starts if start in names), None):
            error.param = names[start] + param.removeprefix(start)
            error.args = (str(error).replace(param, error.param, 1),)
        raise
