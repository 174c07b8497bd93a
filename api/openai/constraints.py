"""The several spellings of a grammar in a request's body."""

import json
from typing import Any, Literal

from msgspec import Struct

from stepfuse.actors.checks import checked
from stepfuse.actors.grammar.sources import Grammar, choice_grammar, json_grammar, lark_grammar
from stepfuse.actors.json_size import json_size
from stepfuse.api.http.bodies import unsupported
from stepfuse.config.errors import RequestError, loggable_refusal

_KINDS = ("json", "regex", "choice", "grammar")
FIELDS = ("response_format", "structured_outputs", *(f"guided_{kind}" for kind in _KINDS))


class _JsonSchema(Struct):
    schema: dict[str, Any] | bool


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    schema: Any = None


def grammar_in(fields: dict[str, Any]) -> Grammar | None:
    given = [(kind, fields.get(f"guided_{kind}"), f"guided_{kind}") for kind in _KINDS]
    nested = checked(fields.get("structured_outputs", {}), dict[str, Any], "structured_outputs")
    given += [(kind, value, f"structured_outputs.{kind}") for kind, value in nested.items()]
    grammars = [_vllm(*each) for each in given if each[1] is not None and each[1] is not False]
    if "response_format" in fields:
        grammars += filter(None, [_openai(fields["response_format"])])
    if len(grammars) > 1:
        first, second = grammars[0].field, grammars[1].field
        raise loggable_refusal(f"{first} can't be combined with {second}", first)
    return grammars[0] if grammars else None


def _openai(value: Any) -> Grammar | None:
    field = "response_format"
    form = checked(value, _ResponseFormat, field)
    if form.schema is not None or (form.type == "json_schema") != (form.json_schema is not None):
        problem = 'a schema goes in {"type": "json_schema", "json_schema": {"schema": ...}}'
        raise loggable_refusal(f"{field}: {problem}", field)
    if form.json_schema:
        return json_grammar(form.json_schema.schema, field)
    return json_grammar({"type": "object"}, field) if form.type == "json_object" else None


def _vllm(kind: str, value: Any, field: str) -> Grammar:
    match kind:
        case "json":
            if isinstance(value, str) and (excess := json_size(value.encode()).excess):
                raise loggable_refusal(f"{field}: the schema has {excess}", field, "grammar_limit")
            try:
                schema = json.loads(value) if isinstance(value, str) else value
            except (ValueError, RecursionError) as error:
                raise RequestError(f"{field}: the schema is not JSON: {error}", field) from None
            return json_grammar(schema, field)
        case "json_object" if checked(value, bool, field):
            return json_grammar({"type": "object"}, field)
        case "regex":
            return Grammar("regex", checked(value, str, field), field)
        case "choice":
            return choice_grammar(checked(value, list[str], field), field)
        case "grammar":
            return lark_grammar(checked(value, str, field), field)
    raise unsupported(field)
