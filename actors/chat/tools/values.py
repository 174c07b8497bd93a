"""Writes the Lark rules for a schema's values in a model's notation, with keys in any order.

llguidance's own `%json` knows one notation and one order. It still writes strings and numbers, and
whole values whose keywords aren't followed here.
"""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from stepfuse.actors.chat.tools import custom, strings
from stepfuse.actors.chat.tools.declarations import Function
from stepfuse.actors.chat.tools.lark import LarkRules, Member, Way, literal, none_of
from stepfuse.actors.chat.tools.syntax import Joint, Syntax
from stepfuse.actors.grammar.compiler import schema_problem
from stepfuse.actors.grammar.numbers import check_exact, is_exact
from stepfuse.actors.grammar.shapes import TYPES, Document, Opaque, Shape, type_of

STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_OF_CONTAINERS = ("properties", "required", "additionalProperties", "items", "minItems", "maxItems")
NOT_FOLLOWED = ("patternProperties", "minProperties", "maxProperties", "prefixItems")
_CONSTRAINTS = {
    *("type", "enum", "const", "additionalItems"),
    *(*STRING_KEYWORDS, *strings.BOUNDS, *_OF_CONTAINERS, *NOT_FOLLOWED),
}
_MOST_RULES = 20_000
_LINE = r"(\n[ \t]{0,80})?"
_JSON_KEY = r'"([^"\\\x00-\x1f\x7f]|\\["\\nrt])*"'  # no \u, which could respell a known key
_PYTHON_KEY = r"'[^'\\\x00-\x1f\x7f]*'"
_PYTHON_STRING = (
    r"/'([^'\\\x00-\x1f\x7f]|\\['\x22\\nrt]|\\x[0-9a-f]{2}|\\u[0-9a-cef][0-9a-f]{3})*'/"
)
_UNESCAPED = r"/[^'\\\x00-\x1f\x7f]*/"
BARE_KEY = r"[^\s\x00-\x1f:,=<>{}\[\]()'\x22\\]([^\x00-\x1f:,=<>{}\[\]()'\x22\\]*)"


def is_closed(arguments: Shape) -> bool:
    """A tool that lists its properties gets no others, unless it asks for them."""
    tables = arguments.all("properties", dict)
    lists = any(not table or any(own is not False for own in table.values()) for table in tables)
    return lists and not any(map(arguments.all, ("additionalProperties", "patternProperties")))


class ValueRules:
    def __init__(
        self,
        rules: LarkRules,
        root: dict[str, Any],
        function: Function,
        syntax: Syntax,
        delegates: bool,
    ) -> None:
        """If it `delegates`, all values are left to llguidance."""
        self.document, self._root, self._rules = Document(root), root, rules
        self._function, self._syntax, self._delegates = function, syntax, delegates
        self._written: dict[Any, str | None] = {}
        line = _LINE * syntax.indented
        self._line, self._comma = line, f"/,( |{line})/" if line else "/, ?/"

    def value(self, schema: Any, types: Collection[str] = TYPES) -> str | None:
        """The symbols for a schema's values of these types, or None if it has none."""
        if not self._delegates:
            with suppress(Opaque):
                shapes = self.document.shapes(schema)
                return self._any_of([self._shape(each, each.types & set(types)) for each in shapes])
        return self._delegated(schema if types == TYPES else schema | {"type": sorted(types)})

    def arguments(self) -> str | None:
        """The symbols for all of a call's arguments, as one object."""
        with suppress(Opaque):
            shapes = [s for s in self.document.shapes(self._root) if "object" in s.types]
            if not self._delegates and not any(map(self._is_beyond_us, shapes)):
                return self._any_of([self._object(shape, closes=True) for shape in shapes])
        return self._json(self._root)

    def members(
        self,
        shape: Shape,
        closes: bool,
        ways: Callable[[str | None, dict[str, Any]], list[Way]],
    ) -> tuple[list[Member], list[Way]] | None:
        """An object's named members and its others, or None if a required one can have no value.

        `ways` writes one, and gets None for the name of the others.
        If it `closes`, the shape is a call's arguments, and `is_closed` applies.
        """
        required = set(shape.required)
        members = [Member(name in required, ways(name, shape.member(name))) for name in shape.names]
        if any(member.required and not member.ways for member in members):
            return None
        others = [] if closes and is_closed(shape) else ways(None, shape.member(None))
        return [member for member in members if member.ways], others

    def has_strings(self, shape: Shape) -> bool:
        return "string" in shape.types and self._scalar_schema(shape, "string") is not None

    def _shape(self, shape: Shape, types: frozenset[str]) -> str | None:
        # Only the document's own nodes have constraints, so a recursive schema comes round again.
        parts = {id(part): part for part in shape.parts if not _CONSTRAINTS.isdisjoint(part)}
        key, shape = (tuple(parts), types), Shape(list(parts.values()))
        if types and key not in self._written:
            if len(self._written) > _MOST_RULES:
                raise ValueError(f"it has more than {_MOST_RULES} kinds of value")
            name = self._written[key] = self._rules.fresh()
            if ways := list(filter(None, self._ways(shape, types))):
                self._rules.lines.append(f"{name}: {' | '.join(ways)}")
            else:
                self._written[key] = None
        return self._written.get(key)

    def _ways(self, shape: Shape, types: frozenset[str]) -> list[str | None]:
        ways: list[str | None] = []
        if (containers := types & {"array", "object"}) and self._is_beyond_us(shape):
            parts = [{k: v for k, v in part.items() if k in _CONSTRAINTS} for part in shape.parts]
            ways.append(self._delegated({"allOf": parts, "type": sorted(containers)}))
        else:
            ways += [self._object(shape, closes=False)] if "object" in types else []
            ways += [self._array(shape)] if "array" in types else []
        ways += self._strings(shape) if "string" in types else []
        ways += self._numbers(shape, types) if types & {"integer", "number"} else []
        for word, as_json in strings.PYTHON_WORDS.items():
            value = json.loads(as_json)
            listed = shape.values is None or any(value is each for each in shape.values)
            if type_of(value) in types and listed:
                ways += [literal(as_json), *[literal(word)] * (self._syntax.notation != "json")]
        return ways

    def _is_beyond_us(self, shape: Shape) -> bool:
        """Where JSON is foreign to the model, only a strict tool is worth making it write some."""
        unusual = shape.values is not None or shape.all("items", list)
        wanted = self._function.strict or self._syntax.notation != "marked"
        return wanted and bool(unusual or any(map(shape.all, NOT_FOLLOWED)))

    def _object(self, shape: Shape, closes: bool) -> str | None:
        def ways(name: str | None, schema: dict[str, Any]) -> list[Way]:
            value = self.value(schema)
            return [(f"{self._key(name, shape)} /: ?/ {value}", "next")] if value else []

        if not (found := self.members(shape, closes, ways)):
            return None
        opening, closing = rf"/\{{{self._line}/", rf"/{self._line}\}}/"
        joints = {
            "first": Joint(opening, f"{opening} {closing}"),
            "next": Joint(self._comma, closing),
        }
        return self._rules.members(*found, joints)

    def _key(self, name: str | None, shape: Shape) -> str:
        """A property's key, or with None, any but those of `shape`."""
        notation = self._syntax.notation
        if name is None:
            keys = [key for each in shape.names for key in self._spellings(each)]
            own = {"json": _JSON_KEY, "python": f"{_JSON_KEY}|{_PYTHON_KEY}", "marked": BARE_KEY}
            return self._rules.lexeme(none_of(own[notation], keys))
        return f"({' | '.join(map(literal, self._spellings(name)))})"

    def _spellings(self, key: str) -> list[str]:
        quoted = json.dumps(key, ensure_ascii=False)
        if self._syntax.notation == "python" and key.isprintable() and not set(key) & set("'\\"):
            return [quoted, f"'{key}'"]
        is_bare = key.isprintable() and key[:1].strip() and not set(key) & set(":,<{}[]'\"")
        return [key] if self._syntax.notation == "marked" and is_bare else [quoted]

    def _array(self, shape: Shape) -> str | None:
        low, high = shape.span("minItems", "maxItems")
        items = [] if shape.all("prefixItems") else shape.all("items", dict | bool)
        item = self.value({"allOf": items or [True]})
        opening, closing = rf"/\[{self._line}/", rf"/{self._line}\]/"
        ways = [f"{opening} {closing}"] if low <= 0 else []
        if item and high >= max(low, 1):
            times = f"{{{int(max(low, 1)) - 1},{'' if high >= 2**31 - 1 else int(high) - 1}}}"
            more = f"({self._comma} {item}){times}" if high > 1 else ""
            ways.append(f"{opening} {item} {more} {closing}")
        return self._any_of(ways)

    def _strings(self, shape: Shape) -> list[str]:
        rules, pairs, grammar = self._rules, self._syntax.pairs, self._function.input_grammar
        if (schema := self._scalar_schema(shape, "string")) is None:
            return []
        if grammar:
            return [custom.as_json_string(rules, grammar)]
        if self._syntax.notation == "marked" and pairs and (quote := pairs.string_end):
            text = strings.text_of(shape, self._function.strict)
            return [f"{rules.text(quote)} {strings.until(rules, text, quote, [quote])}"]
        ways = [self._json(schema)]
        if self._syntax.notation == "python" and "allOf" not in schema:
            ways.append(rules.lexeme(_PYTHON_STRING))
        elif self._syntax.notation == "python":
            with suppress(ValueError):  # double quotes remain
                text = strings.text_of(shape, strict=True)
                ways.append(rules.lexeme(f'"\'" ({text} & {_UNESCAPED}) "\'"'))
        return ways

    def _numbers(self, shape: Shape, types: frozenset[str]) -> list[str]:
        large = [v for v in shape.values or () if isinstance(v, int) and not is_exact(v)]
        schema = self._scalar_schema(shape, "number" if "number" in types else "integer")
        return [
            *(literal(str(value)) for value in large),
            *([self._json(schema)] if schema else []),
        ]

    def _scalar_schema(self, shape: Shape, kind: str) -> dict[str, Any] | None:
        """For a shape's strings or numbers, unless there are none."""
        keywords = STRING_KEYWORDS if kind == "string" else strings.BOUNDS
        parts = [own for p in shape.parts if (own := {k: p[k] for k in keywords if k in p})]
        if shape.values is not None:
            kinds = {kind, "integer"} if kind == "number" else {kind}
            values = [v for v in shape.values if type_of(v) in kinds and is_exact(v)]
            if not values:
                return None
            parts.append({"enum": values})
        schema = {"type": kind} | ({"allOf": parts} if parts else {})
        return None if "Unsatisfiable" in schema_problem(json.dumps(schema)) else schema

    def _delegated(self, schema: dict[str, Any]) -> str:
        """If it has references, they point into a copy of the root."""
        root = self._root
        kept = {key: root[key] for key in ("$schema",) if key in root}
        if '"$ref"' not in json.dumps(schema):
            return self._json(schema | kept)
        copy = {k: v for k, v in root.items() if k not in ("$schema", "x-guidance", "$id", "id")}
        text = json.dumps(schema | {"$defs": {"root": copy}})
        return self._json(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root')) | kept)

    def _json(self, schema: dict[str, Any]) -> str:
        check_exact(schema)
        options = {"x-guidance": self._root["x-guidance"]}
        return self._rules.rule(f"%json {json.dumps(schema | options)}")

    def _any_of(self, ways: Collection[str | None]) -> str | None:
        found = list(dict.fromkeys(filter(None, ways)))
        return self._rules.rule(" | ".join(found)) if found else None
