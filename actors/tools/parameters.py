"""Turns a tool's schema into what its calls may hold, as JSON or as pairs of keys and values."""

import json
import re
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from stepfuse.actors.grammar.formats import FORMATS
from stepfuse.actors.grammar.schemas import prepared
from stepfuse.actors.grammar.shapes import TYPES, Document, Opaque, Shape, type_of
from stepfuse.actors.tools.declarations import Function
from stepfuse.actors.tools.syntax import Syntax
from stepfuse.config.errors import RequestError

_SCALARS = {
    "null": "null",
    "boolean": "true|false",
    "integer": "-?(0|[1-9][0-9]{0,17})",
    "number": r"-?(0|[1-9][0-9]{0,17})\.[0-9]{1,18}",
}
LONGEST_SCALAR = 40
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# What pairs can't enforce. The first are of an object, the rest of a bare string too.
_NOT_OF_OBJECT = (
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "enum", "const"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_NOT_AT_ALL = ("not", "if", "$dynamicRef", "$recursiveRef", "unevaluatedProperties")


class Parameter(NamedTuple):
    name: str
    required: bool
    schema: dict[str, Any] | None
    """For a value that is written as JSON."""
    bare: str | None = None
    """A Lark terminal for one that is written as it is."""
    scalars: str = ""
    """A regex for the bare texts that stand for a number, a boolean or null."""
    opens: str = ""
    """The characters that begin JSON, where it looks no different from bare text."""


class Signature(NamedTuple):
    name: str
    field: str
    schema: dict[str, Any]
    parameters: list[Parameter]
    """Empty unless the syntax has pairs."""


def signature(function: Function, syntax: Syntax) -> Signature:
    try:
        schema = prepared(function.schema, "compact" if syntax.compact else "spaced")
        if not schema.get("properties"):
            schema.pop("properties", None)
        if not isinstance(schema.get("properties", {}), dict):
            raise ValueError("properties must be an object")
        if schema.setdefault("type", "object") != "object":
            raise ValueError("type must be object")
        if not {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"} & set(schema):
            # A model gets no keys beyond those that the schema names.
            schema["properties"] = dict.fromkeys(
                Shape([schema]).names, schema.get("additionalProperties", True)
            ) | schema.get("properties", {})
            schema.setdefault("additionalProperties", False)
        parameters = _parameters(schema, syntax) if syntax.pairs else []
    except (Opaque, ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"{function.field}: {error}", function.field) from None
    return Signature(function.name, function.field, schema, parameters)


def _parameters(schema: dict[str, Any], syntax: Syntax) -> list[Parameter]:
    assert syntax.pairs
    document = Document(schema)
    shapes = document.shapes(schema)
    if len(shapes) != 1:
        raise ValueError("anyOf and oneOf can't be enforced on this model's arguments as a whole")
    _refuse(shapes[0], _NOT_OF_OBJECT + _NOT_AT_ALL, "arguments as a whole")
    alike = syntax.pairs.before_json == syntax.pairs.before_string
    parameters = []
    for name in shapes[0].names:
        member = shapes[0].member(name)
        for named in (t for shape in document.shapes(member) for t in shape.all("type")):
            if not set(map(str, named if isinstance(named, list) else [named])) <= TYPES:
                raise ValueError(f"the type of {name}, {named}, is not one of JSON Schema's")
        options = [shape for shape in document.shapes(member) if shape.types]
        parameter = Parameter(name, name in shapes[0].required, _rooted(member, schema))
        if syntax.pairs.string_end and any("string" in shape.types for shape in options):
            parameter = _with_bare(parameter, options, alike)
        if options or parameter.required:
            parameters.append(parameter)
    return parameters


def _rooted(member: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """A property's schema on its own. If it has references, they point into a copy of the root."""
    kept = {key: root[key] for key in ("x-guidance", "$schema") if key in root}
    if '"$ref"' not in json.dumps(member):
        return member | kept
    copy = {key: value for key, value in root.items() if key not in (*kept, "$id", "id")}
    text = json.dumps(member | {"$defs": {"root": copy}})
    moved: dict[str, Any] = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved | kept


def _with_bare(parameter: Parameter, options: list[Shape], alike: bool) -> Parameter:
    assert parameter.schema
    if (
        '"oneOf": [' in json.dumps(parameter.schema)
        and not parameter.schema["x-guidance"]["coerce_one_of"]
    ):
        raise ValueError(f"oneOf in {parameter.name} has branches that may overlap")
    strings = " | ".join(_bare_string(shape) for shape in options if "string" in shape.types)
    types = {kind for shape in options for kind in shape.types} - {"string"}
    scalars, opens = "", ""
    if alike:
        # Nothing marks a string, so only containers can be told apart by how they begin.
        scalars = "|".join(text for shape in options for text in _bare_scalars(shape))
        types &= {"array", "object"}
        opens = "[" * ("array" in types) + "{" * ("object" in types)
        strings = f"({strings}) & ~/[{re.escape(opens)}](?s:.*)/" if opens else strings
        strings += f" | /{scalars}/" if scalars else ""
    schema = parameter.schema | {"type": sorted(types)} if types else None
    return parameter._replace(schema=schema, bare=strings, scalars=scalars, opens=opens)


def _bare_string(shape: Shape) -> str:
    _refuse(shape, _NOT_AT_ALL, "string arguments")
    low, high = shape.span("minLength", "maxLength")
    terms = [f"/(?s:.{{{int(max(low, 0))},{'' if high > 2**31 else int(high)}}})/"]
    if shape.values is not None:
        texts = [re.escape(value) for value in shape.values if isinstance(value, str)]
        terms.append(f"/({regex_to_lark('|'.join(texts))})/")
    for pattern in shape.all("pattern", str):
        terms.append(f"/{regex_to_lark(_searching(pattern), 'dw')}/")
    for name in shape.all("format", str):
        if name not in FORMATS:
            raise ValueError(f"format {name} can't be enforced on this model's string arguments")
        terms.append(f"/{regex_to_lark(FORMATS[name])}/")
    return " & ".join(terms)


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a terminal must match the whole text."""
    branches, depth = [""], 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^\]])*\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append("")
        else:
            branches[-1] += "\0" if piece == "$" and not depth else piece
    anything = "(?s:.*)"
    opened = (branch[1:] if branch.startswith("^") else anything + branch for branch in branches)
    return "|".join(
        branch[:-1] if branch.endswith("\0") else branch + anything for branch in opened
    )


def _bare_scalars(shape: Shape) -> list[str]:
    if shape.values is not None:
        scalars = [json.dumps(v) for v in shape.values if type_of(v) in shape.types & set(_SCALARS)]
        return [re.escape(text) for text in scalars if len(text) <= LONGEST_SCALAR]
    bounded = ("integer", "number") if any(map(shape.all, _BOUNDS)) else ()
    return [text for kind, text in _SCALARS.items() if kind in shape.types and kind not in bounded]


def _refuse(shape: Shape, keywords: tuple[str, ...], what: str) -> None:
    for keyword in keywords:
        if shape.all(keyword):
            raise ValueError(f"{keyword} can't be enforced on this model's {what}")
