"""Reduces whatever a request gives as its grammar to a JSON Schema, a regex or a Lark grammar."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from enum import EnumMeta
from functools import lru_cache, partial
from typing import Any, Literal, get_args, get_origin

import msgspec

from stepfuse.actors.grammar.formats import DATE
from stepfuse.actors.grammar.shapes import subschemas
from stepfuse.actors.hints import warn_once
from stepfuse.config.errors import RequestError, loggable_refusal

Parse = Callable[[str], Any]

# They would take back tokens, ask for sampling of their own, or switch enforcement off.
_LARK_REFUSED = re.compile(
    r"^[ \t]*(?:[?!]?[\w.-]+\s*\[[^\]]*?\b(stop|max_tokens|temperature)\s*="
    r"|(%llguidance)\s*\{\s*[^\s}])"
    r'|"(x-guidance)"\s*:',
    re.MULTILINE,
)
# JSON Schema's keywords that can rule a value out, and those that can't.
_ASSERTIONS = {
    *("type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef", "format", "pattern"),
    *("allOf", "anyOf", "oneOf", "not", "if", "minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "uniqueItems"),
    *("minItems", "maxItems", "minProperties", "maxProperties", "required", "propertyNames"),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$id", "$anchor", "$comment", "$defs", "definitions"),
}
# The keys under which OpenAI's and Anthropic's requests hold a schema.
_WRAPPERS = ("schema", "json_schema", "parameters", "input_schema")


class Grammar(msgspec.Struct, frozen=True):
    kind: Literal["json", "regex", "lark"]
    text: str
    field: str = "grammar"
    """The request field that it came in, for error messages."""


def json_grammar(schema: Any, field: str = "grammar") -> Grammar:
    if isinstance(schema, dict) and (advice := _advice_if_not_a_schema(schema)):
        place = re.sub(r"\[\d+\]", "[]", field)
        warn_once(f"{place}: no keyword of this schema constrains the JSON; {advice}")
    try:
        return Grammar("json", json.dumps(schema, allow_nan=False), field)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field}: the schema is not JSON: {error}", field) from None


def _advice_if_not_a_schema(schema: dict[str, Any]) -> str | None:
    """Unknown keys are annotations, so a dict that has no others allows any JSON."""
    if schema.keys() & _ASSERTIONS or schema.keys() <= _ANNOTATIONS:
        return None
    if key := next((key for key in _WRAPPERS if isinstance(schema.get(key), dict)), None):
        return f'it looks like a wrapper, so give only the value of its "{key}"'
    return (
        'if its keys are the fields, write {"type": "object", "properties": {"FIELD": {"type": '
        '"string"}}, "required": ["FIELD"]}'
    )


def lark_grammar(text: str, field: str = "grammar") -> Grammar:
    if found := _LARK_REFUSED.search(text):
        raise RequestError(f"{field}: {found[found.lastindex or 0]} is not supported", field)
    return Grammar("lark", text, field)


def choice_grammar(choices: Sequence[str], field: str = "grammar") -> Grammar:
    if not choices:
        raise loggable_refusal(f"{field}: needs at least one choice", field)
    return Grammar("regex", "|".join(map(re.escape, choices)), field)


def normalise(given: Any) -> tuple[Grammar, Parse]:
    """The grammar, and how to turn a text that matches it into a value."""
    if isinstance(given, Mapping):
        given = json_grammar(dict(given))
    if isinstance(given, Grammar):
        return given, json.loads if given.kind == "json" else str
    if isinstance(given, str):
        problem = "a bare string is ambiguous; wrap it in outlines.types.Regex, CFG or JsonSchema"
        raise RequestError(f"grammar: {problem}", "grammar")
    try:
        if get_origin(given) is Literal or isinstance(given, EnumMeta):
            return _from_members(given)
        return _from_class(given) if isinstance(given, type) else _from_type(given)
    except (TypeError, ValueError, NameError, RecursionError) as error:
        if isinstance(error, RequestError):
            raise
        reason = str(error).partition(" Please open")[0]
        raise RequestError(f"grammar: {reason}", "grammar") from None


def _from_members(given: Any) -> tuple[Grammar, Parse]:
    members = get_args(given) or list(given)
    values = {str(getattr(member, "value", member)): member for member in members}
    return choice_grammar(list(values)), values.__getitem__


def _from_type(given: Any) -> tuple[Grammar, Parse]:
    if _has_struct(given):
        return _closed(msgspec.json.schema(given)), partial(msgspec.json.decode, type=given)
    # These take a second to import, and most requests never need them.
    from outlines.types import dsl
    from pydantic import PydanticUserError, TypeAdapter

    if get_origin(given) is not None or given in (dict, list):  # such as list[Model]
        try:
            adapter = TypeAdapter(given)
            return _closed(adapter.json_schema()), adapter.validate_json
        except PydanticUserError as error:
            raise TypeError(str(error).splitlines()[0]) from None
    moments = {date: DATE, datetime: f"({DATE}) ([01][0-9]|2[0-3])(:[0-5][0-9]){{2}}"}
    term = dsl.python_types_to_terms(given)
    if isinstance(given, type) and given in moments:
        term = dsl.Regex(moments[given])
    if getattr(term, "whitespace_pattern", None) is not None:
        raise ValueError("whitespace_pattern is not supported; see the setting grammar.whitespace")
    own = TypeAdapter(given) if isinstance(given, type) else None
    if isinstance(term, dsl.JsonSchema):
        schema = json.loads(term.schema)
        return (_closed(schema), own.validate_json) if own else (json_grammar(schema), json.loads)
    if isinstance(term, dsl.CFG):
        return lark_grammar(term.definition), own.validate_json if own else str
    if own:  # Rust's \d takes the digits of every script
        return Grammar("regex", dsl.to_regex(term).replace(r"\d", "[0-9]")), own.validate_strings
    return Grammar("regex", dsl.to_regex(term)), str


_from_class = lru_cache(maxsize=256)(_from_type)


def _closed(schema: dict[str, Any]) -> Grammar:
    """Unless a class asks for unknown keys, it drops them, so the model must not write any."""
    for _, node in subschemas(schema):
        if "properties" in node:
            node.setdefault("additionalProperties", False)
    return json_grammar(schema)


def _has_struct(given: Any) -> bool:
    if get_origin(given) is not None:
        return any(map(_has_struct, get_args(given)))
    return isinstance(given, type) and issubclass(given, msgspec.Struct)
