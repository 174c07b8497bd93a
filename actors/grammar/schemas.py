"""Readies a JSON Schema for llguidance, which enforces each keyword or names the one it can't."""

import json
from typing import Any

from stepfuse.actors.grammar.conditions import rewrite_conditions
from stepfuse.actors.grammar.formats import DATE, ENFORCED
from stepfuse.actors.grammar.numbers import check_exact, round_bounds_inward
from stepfuse.actors.grammar.shapes import Document, Shape, subschemas
from stepfuse.config.settings import Whitespace

MOST_OPTIONAL = 2000
"""Of one object's properties. A mask's time grows with their square."""
_NEVER_REACHED = 2**31 - 1

_STYLES: dict[Whitespace, dict[str, Any]] = {
    "spaced": {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False},
    "compact": {"item_separator": ",", "key_separator": ":", "whitespace_flexible": False},
    "flexible": {"whitespace_pattern": r"[ \t\r\n]{1,40}"},
}

# llguidance refuses these keywords, but with these values they rule nothing out.
_IDLE: dict[str, tuple[Any, ...]] = {
    "deprecated": (True, False),
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "minProperties": (0,),
}


def prepared(text: str, whitespace: Whitespace) -> dict[str, Any]:
    """Raises ValueError, which says what can't be served."""
    schema = json.loads(text)
    if not isinstance(schema, dict | bool):
        raise ValueError("a schema is an object or a boolean")
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    rewrite_conditions(schema)
    check_exact(schema)
    for path, node in subschemas(schema):
        if "x-guidance" in node:
            raise ValueError(f"x-guidance at {path} is refused: it can switch enforcement off")
        if optional_count(node) > MOST_OPTIONAL:
            raise ValueError(f"properties at {path} has more than {MOST_OPTIONAL} optional ones")
        simplify(node)
    # llguidance can serve oneOf as anyOf, but its own proof that they agree stops at a $ref.
    proven = overlapping_one_of(schema) is None and _all_seen(schema)
    return schema | {"x-guidance": options(whitespace, proven)}


def options(whitespace: Whitespace, one_of_is_any_of: bool) -> dict[str, Any]:
    return _STYLES[whitespace] | {"coerce_one_of": one_of_is_any_of}


def simplify(node: dict[str, Any]) -> None:
    """Puts one schema's own keywords in the terms that llguidance takes, and allows no more."""
    for keyword in [name for name in node if node[name] in _IDLE.get(name, ())]:
        del node[keyword]
    if "format" in node and str(node["format"]) not in ENFORCED:
        del node["format"]
    if node.get("format") in ("date", "date-time"):
        node.setdefault("pattern", f"^({DATE})")
    for keyword in ("maxLength", "maxItems"):
        if isinstance(node.get(keyword), int | float) and node[keyword] >= _NEVER_REACHED:
            del node[keyword]
    round_bounds_inward(node)


def optional_count(node: dict[str, Any]) -> int:
    shape = Shape([node])
    return len(set(shape.names) - set(shape.required))


def overlapping_one_of(schema: Any) -> str | None:
    """The pointer of the first `oneOf` whose branches aren't provably disjoint."""
    document = Document(schema)
    for path, node in subschemas(schema):
        if isinstance(branches := node.get("oneOf"), list):
            shared = {key: node[key] for key in ("type", "required", "properties") if key in node}
            if not document.all_disjoint([{"allOf": [shared, branch]} for branch in branches]):
                return path
    return None


def _all_seen(schema: Any) -> bool:
    """A $ref may point under any key, where a `oneOf` would escape the proof."""
    seen = sum("oneOf" in node for _, node in subschemas(schema))
    return seen == json.dumps(schema).count('"oneOf": [')
