"""Reduces whatever a request gives as its grammar to a JSON Schema, a regex or a Lark grammar."""

import json
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from stepfuse.config.errors import RequestError


class Grammar(msgspec.Struct, frozen=True):
    kind: Literal["json", "regex", "lark"]
    text: str
    field: str = "grammar"
    """The request field that it came in, for error messages."""


def json_grammar(schema: Any, field: str = "grammar") -> Grammar:
    try:
        return Grammar("json", json.dumps(schema, allow_nan=False), field)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field}: the schema is not JSON: {error}", field) from None


def normalise(given: Any) -> Grammar:
    if isinstance(given, Grammar):
        return given
    if isinstance(given, Mapping):
        return json_grammar(dict(given))
    if isinstance(given, str):
        problem = "a bare string is ambiguous; wrap it in outlines.types.Regex, CFG or JsonSchema"
        raise RequestError(f"grammar: {problem}", "grammar")
    if isinstance(given, type) and issubclass(given, msgspec.Struct):
        return json_grammar(msgspec.json.schema(given))
    from outlines.types import dsl  # takes a second, and most requests never need it

    try:
        term = dsl.python_types_to_terms(given)
        if isinstance(term, dsl.JsonSchema):
            return json_grammar(json.loads(term.schema))
        if isinstance(term, dsl.CFG):
            return Grammar("lark", term.definition)
        return Grammar("regex", dsl.to_regex(term))
    except (TypeError, ValueError, RecursionError) as error:
        reason = str(error).partition(" Please open")[0]
        raise RequestError(f"grammar: {reason}", "grammar") from None
