"""Rewrites `dependencies` and `if` as alternatives, which llguidance enforces."""

import re
from copy import deepcopy
from itertools import pairwise
from typing import Any

from stepfuse.actors.grammar.shapes import TYPES, subschemas, type_of

# Each condition doubles the alternatives.
_MOST_CONDITIONS = 8
_LONGEST_WORDS = 1024
_ANNOTATIONS = ("title", "description", "$comment", "default", "examples")
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "exclusiveMaximum": "minimum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
}
_COUNTED = {"Length": "string", "Items": "array"}


class _NoOpposite(Exception):
    pass


def rewrite_conditions(schema: Any) -> None:
    """In place. Those that can't be rewritten stay, and are then refused or dropped by name."""
    left = _MOST_CONDITIONS
    for _, node in subschemas(schema):
        if "if" not in node or not node.keys() & {"then", "else"}:
            for idle in ("if", "then", "else"):
                node.pop(idle, None)
        for keyword in filter(node.__contains__, _REWRITERS):
            try:
                conditions = _REWRITERS[keyword](node, keyword)
            except _NoOpposite:
                continue
            if len(conditions) <= left and isinstance(node.get("allOf", []), list):
                left -= len(conditions)
                for name in ("if", "then", "else") if keyword == "if" else (keyword,):
                    node.pop(name, None)
                if conditions:  # last, so that the properties keep their order
                    node["allOf"] = [*node.pop("allOf", []), *({"anyOf": c} for c in conditions)]


def _dependencies(node: dict[str, Any], keyword: str) -> list[list[Any]]:
    if not isinstance(table := node[keyword], dict):
        raise _NoOpposite
    demands = {
        k: {"required": v} if isinstance(v, list) else v for k, v in table.items() if v != []
    }
    return [
        [{"properties": {name: False}}, {"type": "object", "required": [name], "allOf": [demand]}]
        for name, demand in demands.items()
    ]


def _branches(node: dict[str, Any], keyword: str) -> list[list[Any]]:
    then = {"allOf": [deepcopy(node["if"]), node.get("then", True)]}
    return [[then, {"allOf": [_opposite(node["if"]), node.get("else", True)]}]]


_REWRITERS = {
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), _dependencies),
    "if": _branches,
}


def _opposite(schema: Any) -> Any:
    """A schema for the values that this one rejects."""
    if isinstance(schema, bool):
        return not schema
    if not isinstance(schema, dict):
        raise _NoOpposite
    ways = [way for keyword, value in schema.items() for way in _failures(keyword, value)]
    return {"anyOf": ways} if ways else False


def _failures(keyword: str, value: Any) -> list[Any]:
    """The ways in which a value can fail one keyword."""
    match keyword, value:
        case "properties", dict():
            return [
                {"type": "object", "required": [name], "properties": {name: _opposite(own)}}
                for name, own in value.items()
            ]
        case "required", list():
            return [{"type": "object", "properties": {str(name): False}} for name in value]
        case "const", _:
            return _other_values([value])
        case "enum", list():
            return _other_values(value)
        case "type", str() | list():
            named = set(map(str, value if isinstance(value, list) else [value]))
            if "integer" in named and "number" not in named:
                raise _NoOpposite
            others = TYPES - named - {"integer"}
            return [{"type": sorted(others)}] if others else []
        case "not", _:
            return [value]
        case "allOf", list():
            return list(map(_opposite, value))
        case "anyOf", list():
            return [{"allOf": list(map(_opposite, value))}]
        case _, int() | float() if keyword in _OPPOSITE_BOUNDS and not isinstance(value, bool):
            return [{"type": "number", _OPPOSITE_BOUNDS[keyword]: value}]
        case _, int() if (unit := keyword[3:]) in _COUNTED and keyword[:3] in ("min", "max"):
            if keyword.startswith("max"):
                return [{"type": _COUNTED[unit], f"min{unit}": value + 1}]
            return [{"type": _COUNTED[unit], f"max{unit}": value - 1}] if value > 0 else []
    if keyword not in _ANNOTATIONS:
        raise _NoOpposite
    return []


def _other_values(values: list[Any]) -> list[Any]:
    words = {value for value in values if isinstance(value, str)}
    if any(isinstance(v, list | dict) for v in values) or sum(map(len, words)) > _LONGEST_WORDS:
        raise _NoOpposite
    numbers = sorted({v for v in values if type_of(v) in ("integer", "number")})
    ways: list[Any] = [{"type": ["array", "object"]}]
    ways += [{"const": v} for v in (None, True, False) if not any(v is each for each in values)]
    for low, high in pairwise([None, *numbers, None]):
        bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
        ways.append({"type": "number"} | {k: v for k, v in bounds.items() if v is not None})
    return [*ways, {"type": "string"} | ({"pattern": _other_words(words)} if words else {})]


def _other_words(words: set[str]) -> str:
    """A regex for every text but these. Such a text stops inside a word, or turns off from all."""
    ways = []
    for start in sorted({word[:size] for word in words for size in range(len(word) + 1)}):
        nexts = {word[len(start)] for word in words - {start} if word.startswith(start)}
        other = f"[^{re.escape(''.join(sorted(nexts)))}]" if nexts else r"[\s\S]"
        ways.append(rf"{re.escape(start)}({other}[\s\S]*){'' if start in words else '?'}")
    return f"^({'|'.join(ways)})$"
