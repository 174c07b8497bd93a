"""The Lark grammar of all that follows the start marker of a reply's first call."""

import re
from functools import partial
from typing import Any, NamedTuple

from stepfuse.actors.chat.tools import custom, strings
from stepfuse.actors.chat.tools.declarations import Function
from stepfuse.actors.chat.tools.lark import ANY_BYTES, LarkRules, Way, none_of
from stepfuse.actors.chat.tools.relaxing import relaxed
from stepfuse.actors.chat.tools.syntax import Joint, Pairs, Syntax
from stepfuse.actors.chat.tools.values import BARE_KEY, NOT_FOLLOWED, ValueRules, is_closed
from stepfuse.actors.grammar.compiler import check_schema
from stepfuse.actors.grammar.schemas import prepared
from stepfuse.actors.grammar.shapes import TYPES, Opaque, Shape
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.config.errors import RequestError
from stepfuse.config.settings import Whitespace

_KEY_IN_TAG = r"[^<>\x22\x00-\x1f]+"
_NUMBERS, _NUMBER_STARTS = frozenset({"integer", "number"}), "-0123456789"


class Parameter(NamedTuple):
    """What the reader must know of an argument that is written as a pair."""

    bare: bool
    """It may be a string that is written as it is."""
    scalars: str = ""
    """A regex for the bare texts that stand for a number, a boolean or null."""
    opens: str = ""
    """The characters that begin another value, where it looks no different from bare text."""


class Signature(NamedTuple):
    name: str
    schema: dict[str, Any]
    parameters: dict[str | None, Parameter]
    """Empty unless the syntax has pairs. None stands for the keys that the schema doesn't name."""
    symbols: str
    """A call, from its name to the end of the reply."""
    rules: list[str]


class CallGrammar(NamedTuple):
    """Writes the grammar for one request's tools."""

    syntax: Syntax
    parallel: bool
    legacy: bool
    vocabulary: Vocabulary

    def signature(self, function: Function, number: int) -> Signature:
        try:
            return _CallRules(self, function, f"f{number}").signature()
        except (Opaque, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise RequestError(f"{function.field}: {error}", function.field) from None

    def whole(self, signatures: list[Signature]) -> str:
        head = LarkRules(self.vocabulary, "").text(self.syntax.head)
        calls = " | ".join(each.symbols for each in signatures)
        rules = (rule for each in signatures for rule in each.rules)
        return "\n".join([f"start: {head} call", f"call: {calls}", *rules, ""])


class _CallRules:
    def __init__(self, grammar: CallGrammar, function: Function, prefix: str) -> None:
        self._grammar, self._syntax, self._function = grammar, grammar.syntax, function
        self._rules = LarkRules(grammar.vocabulary, prefix)
        self._schema = _arguments_schema(function, grammar)
        # Only llguidance can still prove that a oneOf's branches don't overlap.
        self._unproven = not self._schema["x-guidance"]["coerce_one_of"]
        delegates = grammar.legacy or self._unproven
        self._values = ValueRules(self._rules, self._schema, function, self._syntax, delegates)
        self._parameters: dict[str | None, Parameter] = {}

    def signature(self) -> Signature:
        pairs = self._syntax.pairs
        if not (symbols := self._as_pairs(pairs) if pairs else self._as_object()):
            raise ValueError("no arguments match it")
        name, lines = self._function.name, self._rules.lines
        return Signature(name, self._schema, self._parameters, symbols, lines)

    def _as_object(self) -> str | None:
        syntax, text, name = self._syntax, self._rules.text, self._function.name
        lead = text(name + syntax.after_name.key)
        if syntax.other_leads:
            leads = map(text, (syntax.after_name.key, *syntax.other_leads))
            lead = f"{text(name)} ({' | '.join(leads)})"
        arguments = self._values.arguments()
        return arguments and f"{lead} {arguments} {self._close(syntax.after_json.close)}"

    def _as_pairs(self, pairs: Pairs) -> str:
        syntax, end = self._syntax, pairs.string_end or ""
        texts = {
            "name": Joint(*(self._function.name + text for text in syntax.after_name)),
            "json": syntax.after_json,
            "bare": Joint(*(text.removeprefix(end) for text in pairs.after_string)),
        }
        joints = {
            kind: Joint(self._rules.text(joint.key), self._close(joint.close))
            for kind, joint in texts.items()
        }
        calls, shapes = [], self._values.document.shapes(self._schema)
        # The reader tells an argument's form by its key alone, whichever alternative it is in.
        every_key = {name: True for shape in shapes for name in shape.names}
        for shape in shapes:
            if len(shapes) > 1 and not is_closed(shape):
                shape = Shape(
                    [*shape.parts, {"properties": every_key, "additionalProperties": True}]
                )
            for keyword in (*NOT_FOLLOWED, "enum", "const") if self._function.strict else ():
                if shape.all(keyword):
                    raise ValueError(
                        f"{keyword} can't be enforced on this model's arguments as a whole"
                    )
            found = self._values.members(
                shape,
                True,
                partial(self._pair, pairs, shape),
            )
            if found and "object" in shape.types and self._grammar.legacy:
                calls.append(self._rules.members_in_order(found[0], joints))
            elif found and "object" in shape.types:
                calls.append(self._rules.members(*found, joints))
        return " | ".join(calls)

    def _pair(self, pairs: Pairs, of: Shape, name: str | None, schema: dict[str, Any]) -> list[Way]:
        """The ways to write one argument of the shape `of`."""
        options = [shape for shape in self._values.document.shapes(schema) if shape.types]
        texts = [shape for shape in options if pairs.string_end and self._values.has_strings(shape)]
        texts = [shape for shape in texts if strings.fits(shape, pairs.string_ends)]
        types, parameter, ways = TYPES, Parameter(bare=False), []

        def key(before: str) -> str:
            if name is not None:
                return self._rules.text(name + before)
            other = none_of(_KEY_IN_TAG if before[0] in '<>"' else BARE_KEY, of.names)
            return f"{self._rules.lexeme(other)} {self._rules.text(before)}"

        if texts:
            if self._unproven and len(options) > 1:
                raise ValueError(f"oneOf in {name} has branches that may overlap")
            parameter, types = self._beside_strings(pairs, options)
            ways.append(
                (f"{key(pairs.before_string)} {self._bare(pairs, texts, parameter)}", "bare")
            )
        if options and types and (value := self._values.value(schema, types)):
            ways.append((f"{key(pairs.before_json)} {value}", "json"))
        if ways and self._parameters.setdefault(name, parameter) != parameter:
            if pairs.alike:
                raise ValueError(f"{name} differs between the alternatives of anyOf or oneOf")
            self._parameters[name] = Parameter(bare=True)
        return ways

    def _beside_strings(
        self, pairs: Pairs, options: list[Shape]
    ) -> tuple[Parameter, frozenset[str]]:
        """How an argument that may be a bare string is read, and the types that aren't bare."""
        types = frozenset(kind for shape in options for kind in shape.types)
        python = self._syntax.notation == "python"
        if not pairs.alike:  # Python's double quotes can hold what its bare strings can't
            return Parameter(bare=True), types if python else types - {"string"}
        # Nothing marks a string, so other values are known by how they begin, or as a whole.
        strict = self._function.strict
        opens, others = "[" * ("array" in types) + "{" * ("object" in types), {"array", "object"}
        words = [shape.values for shape in options if "string" in shape.types]
        starts = {str(word)[:1] for listed in words for word in listed or _NUMBER_STARTS}
        if types & _NUMBERS and starts.isdisjoint(_NUMBER_STARTS) and not self._grammar.legacy:
            options = [Shape([*shape.parts, {"type": ["null", "boolean"]}]) for shape in options]
            opens, others = opens + _NUMBER_STARTS, others | _NUMBERS
        scalars = (text for shape in options for text in strings.scalars_of(shape, python, strict))
        return Parameter(True, "|".join(scalars), opens), types & others

    def _bare(self, pairs: Pairs, shapes: list[Shape], parameter: Parameter) -> str:
        assert pairs.string_end
        if grammar := self._function.input_grammar:
            return custom.as_bare_string(self._rules, grammar, pairs.string_end, pairs.string_ends)
        text = " | ".join(strings.text_of(shape, self._function.strict) for shape in shapes)
        if parameter.opens:
            text = f"({text}) & ~(/[{re.escape(parameter.opens)}]/ {ANY_BYTES})"
        text += f" | /{parameter.scalars}/" if parameter.scalars else ""
        return strings.until(self._rules, text, pairs.string_end, pairs.string_ends)

    def _close(self, close: str) -> str:
        syntax, text = self._syntax, self._rules.text
        ways = [text(close + syntax.tail)]
        if self._grammar.parallel and syntax.between is not None:
            ways.append(f"{text(close + syntax.between)} call")
            # A newline after the last call must not commit the model to another.
            if syntax.between.startswith("\n") and not (syntax.tail or self._grammar.legacy):
                ways.append(text(close + "\n"))
        return self._rules.rule(" | ".join(ways))


def _arguments_schema(function: Function, grammar: CallGrammar) -> dict[str, Any]:
    whitespace: Whitespace = "compact" if grammar.syntax.compact else "spaced"
    schema = (prepared if function.strict else relaxed)(function.schema, whitespace)
    is_free_form = function.schema != "{}" and "properties" not in schema and not grammar.legacy
    if not schema.get("properties"):
        schema.pop("properties", None)
    if not isinstance(schema.get("properties", {}), dict):
        raise ValueError("properties must be an object")
    if schema.setdefault("type", "object") != "object" and function.strict:
        raise ValueError("type must be object")
    schema["type"] = "object"
    if function.strict and not grammar.legacy:
        check_schema(schema)
    if not (is_free_form or {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"} & set(schema)):
        # A model gets no keys beyond those that the schema names.
        schema["properties"] = dict.fromkeys(
            Shape([schema]).names, schema.get("additionalProperties", True)
        ) | schema.get("properties", {})
        schema.setdefault("additionalProperties", False)
    return schema
