"""What a JSON Schema says about its values, as far as that can be seen without solving it.

Keywords that aren't understood are passed over. That only widens a shape, so a proof holds.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, combinations, product
from typing import Any
from urllib.parse import unquote

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_MOST_SHAPES = 256
_DEPTH = 8
_FEW = 4


class Opaque(Exception):
    """The schema refers to something outside itself, or has too many alternatives."""


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    kinds = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


@dataclass
class Shape:
    """Values that match all of `parts`, leaving aside their references and alternatives."""

    parts: list[dict[str, Any]]

    def all(self, keyword: str, kind: Any = object) -> list[Any]:
        return [p[keyword] for p in self.parts if keyword in p and isinstance(p[keyword], kind)]

    @cached_property
    def values(self) -> list[Any] | None:
        """All of them, if they are listed."""
        lists = self.all("enum", list) + [[value] for value in self.all("const")]
        others = [set(map(_key, other)) for other in lists[1:]]
        return [v for v in lists[0] if all(_key(v) in keys for keys in others)] if lists else None

    @cached_property
    def types(self) -> frozenset[str]:
        """Here `number` stands for the numbers that aren't integers."""
        types = TYPES if self.values is None else frozenset(map(type_of, self.values))
        for named in self.all("type", str | list):
            names = set(map(str, [named] if isinstance(named, str) else named))
            types &= names | ({"integer"} if "number" in names else set())
        return types

    @property
    def required(self) -> list[str]:
        return [str(name) for names in self.all("required", list) for name in names]

    @property
    def names(self) -> list[str]:
        declared = [name for table in self.all("properties", dict) for name in table]
        return list(dict.fromkeys(declared + self.required))

    def member(self, name: str | None) -> dict[str, Any]:
        """The schema of an object's property, or with None, of those that aren't named."""
        found = []
        for part in self.parts:
            table = part.get("properties")
            if isinstance(table, dict) and name in table:
                found.append(table[name])
            elif "patternProperties" not in part:
                found.append(part.get("additionalProperties", True))
        return {"allOf": found or [True]}

    def span(self, low: str, high: str) -> tuple[float, float]:
        lows, highs = self.all(low, int | float), self.all(high, int | float)
        return max(lows, default=-math.inf), min(highs, default=math.inf)


class Document:
    """A whole schema, in which references are resolved."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self._lone_refs = isinstance(root, dict) and "draft-0" in str(root.get("$schema"))
        self._rebased = any(
            isinstance(name := node.get("$id", node.get("id")), str) and not name.startswith("#")
            for _, node in subschemas(root)
            if node is not root
        )
        self._fuel = 400_000

    def shapes(self, schema: Any, depth: int = 4 * _DEPTH) -> list[Shape]:
        """A value that matches `schema` has one of these shapes."""
        self._fuel -= 1
        if not depth or self._fuel < 0:
            raise Opaque("its references go too deep")
        if not isinstance(schema, dict):
            return [] if schema is False else [Shape([])]
        factors = []
        if "$ref" in schema:
            factors.append(self.shapes(self.target(schema["$ref"]), depth - 1))
            if self._lone_refs:  # before 2019, a reference's siblings don't count
                return factors[0]
        factors += [self.shapes(part, depth - 1) for part in _listed(schema, "allOf")]
        for keyword in ("anyOf", "oneOf"):
            if options := _listed(schema, keyword):
                factors.append([s for option in options for s in self.shapes(option, depth - 1)])
        if math.prod(map(len, factors)) > _MOST_SHAPES:
            raise Opaque(f"it has more than {_MOST_SHAPES} alternatives")
        return [Shape([schema, *(p for s in one for p in s.parts)]) for one in product(*factors)]

    def all_disjoint(self, schemas: list[Any]) -> bool:
        """True only if no value can match two. Linear where they are constants or have a tag."""
        groups = [list(range(len(schemas)))]
        with suppress(Opaque):
            shapes = [self.shapes(schema) for schema in schemas]
            tags = dict.fromkeys(name for shape in chain(*shapes[:1]) for name in shape.required)
            for tag in (None, *tags):
                groups = [part for group in groups for part in self._split(group, shapes, tag)]
        pairs = (pair for group in groups for pair in combinations(group, 2))
        return all(self.disjoint(schemas[first], schemas[second]) for first, second in pairs)

    def _split(
        self, group: list[int], shapes: list[list[Shape]], tag: str | None
    ) -> list[list[int]]:
        """Parts a group by the values of a tag, or with None, by their own. Schemas that don't
        share one of the resulting groups are disjoint."""
        by_value: dict[Any, list[int]] = {}
        unknown = []
        for at in group:
            values = self._listed_values(shapes[at], tag)
            unknown += [at] if values is None else []
            for key in set(map(_key, values or ())):
                by_value.setdefault(key, []).append(at)
        if len(unknown) > _FEW or not by_value:
            return [group]
        parts = dict.fromkeys((*own, *unknown) for own in by_value.values())
        return [list(part) for part in parts if len(part) > 1]

    def _listed_values(self, shapes: list[Shape], tag: str | None) -> list[Any] | None:
        if tag is not None:
            if any(shape.types - {"object"} or tag not in shape.required for shape in shapes):
                return None
            shapes = [own for shape in shapes for own in self.shapes(shape.member(tag))]
        listed = [shape.values for shape in shapes]
        return None if None in listed else [value for own in listed for value in own or ()]

    def disjoint(self, first: Any, second: Any, depth: int = _DEPTH) -> bool:
        """True only if no value can match both."""
        try:
            pairs = list(product(self.shapes(first), self.shapes(second)))
        except Opaque:
            return False
        self._fuel -= len(pairs)
        return all(self._apart(a, b, kind, depth) for a, b in pairs for kind in a.types & b.types)

    def _apart(self, a: Shape, b: Shape, kind: str, depth: int) -> bool:
        both = Shape(a.parts + b.parts)
        if kind not in both.types:
            return True
        if kind == "object":
            return depth > 0 and any(
                self.disjoint(a.member(name), b.member(name), depth - 1) for name in both.required
            )
        if kind in ("string", "array"):
            unit = "Length" if kind == "string" else "Items"
            low, high = both.span(f"min{unit}", f"max{unit}")
            return low > high
        if kind not in ("integer", "number"):
            return False
        low, high = both.span("minimum", "maximum")
        above, below = _exclusive(both, "Minimum", max), _exclusive(both, "Maximum", min)
        return low > high or above >= min(high, below) or below <= low

    def target(self, reference: Any) -> Any:
        if self._rebased or not re.fullmatch(r"#(/.*)?", str(reference)):
            raise Opaque(f"$ref {reference} is not a pointer into the same schema")
        return _pointed_at(self.root, reference)


def _pointed_at(root: Any, reference: str) -> Any:
    node = root
    try:
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            node = node[int(name) if isinstance(node, list) else name]
    except (LookupError, TypeError, ValueError):
        raise Opaque(f"$ref {reference} points at nothing") from None
    return node


_TABLES = ("properties", "patternProperties", "$defs", "definitions")
_HOLDERS = ("items", "prefixItems", "additionalItems", "additionalProperties")


def subschemas(root: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """A schema and all those inside it, each once and with its pointer.

    A reference may point under any key, such as OpenAPI's `components`.
    """
    seen: set[int] = set()
    pointers = ["#"]
    for pointer in pointers:
        with suppress(Opaque):
            for path, node in _inside(_pointed_at(root, pointer), pointer, seen):
                yield path, node
                if str(node.get("$ref")).startswith("#/"):
                    pointers.append(node["$ref"])


def _inside(schema: Any, path: str, seen: set[int]) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield path, schema
    for keyword in (*_TABLES, *_HOLDERS, "allOf", "anyOf", "oneOf"):
        inner = schema.get(keyword)
        if isinstance(inner, list) or (keyword in _TABLES and isinstance(inner, dict)):
            for key, each in enumerate(inner) if isinstance(inner, list) else inner.items():
                yield from _inside(each, f"{path}/{keyword}/{key}", seen)
        else:
            yield from _inside(inner, f"{path}/{keyword}", seen)


def _key(value: Any) -> Any:
    """Hashable, and equal for values that JSON Schema holds equal."""
    if isinstance(value, dict):
        return frozenset((name, _key(item)) for name, item in value.items())
    return tuple(map(_key, value)) if isinstance(value, list) else (isinstance(value, bool), value)


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _exclusive(shape: Shape, end: str, tightest: Any) -> float:
    # In draft 4 these keywords are booleans, which Python counts as numbers.
    bounds = [b for b in shape.all(f"exclusive{end}", int | float) if not isinstance(b, bool)]
    return float(tightest(bounds, default=-math.inf if end == "Minimum" else math.inf))
