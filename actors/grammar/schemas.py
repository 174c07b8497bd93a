"""Readies a JSON Schema for llguidance, which enforces each keyword or names the one it can't."""

import json
from itertools import combinations
from typing import Any

from stepfuse.actors.grammar.formats import DATE
from stepfuse.actors.grammar.shapes import Document, subschemas
from stepfuse.config.settings import Whitespace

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
    "dependencies": ({},),
    "dependentRequired": ({},),
    "minProperties": (0,),
}


def prepared(text: str, whitespace: Whitespace) -> dict[str, Any]:
    """Raises ValueError, which says what can't be served."""
    schema = json.loads(text)
    if not isinstance(schema, dict | bool):
        raise ValueError("a schema is an object or a boolean")
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    for path, node in subschemas(schema):
        if "x-guidance" in node:
            raise ValueError(f"x-guidance at {path} is refused: it can switch enforcement off")
        for keyword in [name for name in node if node[name] in _IDLE.get(name, ())]:
            del node[keyword]
        if node.get("format") in ("date", "date-time"):
            node.setdefault("pattern", f"^({DATE})")
    # llguidance can serve oneOf as anyOf, but its own proof that they agree stops at a $ref.
    proven = overlapping_one_of(schema) is None and _all_seen(schema, text)
    return schema | {"x-guidance": _STYLES[whitespace] | {"coerce_one_of": proven}}


def overlapping_one_of(schema: Any) -> str | None:
    """The pointer of the first `oneOf` whose branches aren't provably disjoint."""
    document = Document(schema)
    for path, node in subschemas(schema):
        if isinstance(branches := node.get("oneOf"), list):
            shared = {key: node[key] for key in ("type", "required", "properties") if key in node}
            options = [{"allOf": [shared, branch]} for branch in branches]
            if not all(document.disjoint(*pair) for pair in combinations(options, 2)):
                return path
    return None


def _all_seen(schema: Any, text: str) -> bool:
    """A $ref may point under any key, where a `oneOf` would escape the proof."""
    return sum("oneOf" in node for _, node in subschemas(schema)) == text.count('"oneOf": [')
