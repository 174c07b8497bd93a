"""Takes out of a non-strict tool's schema whatever can't be enforced."""

import json
from typing import Any

from stepfuse.actors.chat.tools.strings import BOUNDS
from stepfuse.actors.chat.tools.values import STRING_KEYWORDS
from stepfuse.actors.grammar.compiler import schema_problem
from stepfuse.actors.grammar.conditions import rewrite_conditions
from stepfuse.actors.grammar.numbers import LARGEST_EXACT
from stepfuse.actors.grammar.schemas import MOST_OPTIONAL, optional_count, options, simplify
from stepfuse.actors.grammar.shapes import TYPES, Document, Opaque, Shape, subschemas
from stepfuse.actors.hints import dropped
from stepfuse.config.settings import Whitespace

_UNENFORCED = {
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef", "x-guidance"),
}
_FORMS: dict[str, Any] = {
    **dict.fromkeys(("properties", "patternProperties", "$defs", "definitions"), dict),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "enum", "required"), list),
    **dict.fromkeys(("additionalProperties", "additionalItems"), dict | bool),
    "items": dict | bool | list,
}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_LARGEST_COUNT = 65536


def relaxed(text: str, whitespace: Whitespace) -> dict[str, Any]:
    """As `schemas.prepared`, but it only ever allows more, and a `oneOf` acts as an `anyOf`."""
    schema: dict[str, Any] = json.loads(text)
    rewrite_conditions(schema)
    document = Document(schema)
    for _, node in subschemas(schema):
        for keyword in [key for key in node if not _is_usable(key, node[key], document)]:
            _drop(node, keyword)
        simplify(node)
        if optional_count(node) > MOST_OPTIONAL:
            _drop(node, "properties")
        _keep_what_compiles(node, "string", STRING_KEYWORDS)
        _keep_what_compiles(node, "integer" if node.get("type") == "integer" else "number", BOUNDS)
    return schema | {"x-guidance": options(whitespace, one_of_is_any_of=True)}


def types_alone(text: str) -> str:
    """A schema with only the type of each argument, and the names of those required."""
    shape = Shape([json.loads(text)])
    properties = {}
    for name in shape.names:
        parts = [part for part in shape.member(name)["allOf"] if isinstance(part, dict)]
        properties[name] = {"type": sorted(Shape(parts).types)}
    schema = {"properties": properties, "required": shape.required, "additionalProperties": True}
    return json.dumps(schema)


def _is_usable(keyword: str, value: Any, document: Document) -> bool:
    if keyword in _COUNTS:
        return type(value) is int and 0 <= value <= _LARGEST_COUNT
    if keyword in BOUNDS and isinstance(value, int | float):
        return abs(value) <= LARGEST_EXACT
    if keyword == "type":
        names = value if isinstance(value, list) else [value]
        return bool(names) and set(map(str, names)) <= TYPES
    if keyword == "$ref":
        try:
            document.target(value)
        except Opaque:
            return False
    if keyword == "patternProperties" and isinstance(value, dict):
        return not schema_problem(json.dumps({keyword: dict.fromkeys(value, True)}))
    is_empty = value == [] and keyword in ("allOf", "anyOf", "oneOf", "enum")
    return (
        keyword not in _UNENFORCED
        and not is_empty
        and isinstance(value, _FORMS.get(keyword, object))
    )


def _keep_what_compiles(node: dict[str, Any], kind: str, keywords: tuple[str, ...]) -> None:
    kept = {"type": kind}
    for keyword in filter(node.__contains__, keywords):
        if schema_problem(json.dumps(kept | {keyword: node[keyword]})):
            _drop(node, keyword)
        else:
            kept[keyword] = node[keyword]


def _drop(node: dict[str, Any], keyword: str) -> None:
    del node[keyword]
    if keyword in ("properties", "patternProperties"):
        node.pop("additionalProperties", None)  # it would apply to the keys that those named
    dropped(f"{keyword} in the schema of a non-strict tool")
