"""Checks a request's `tools` and `tool_choice`."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stepfuse.actors.checks import checked
from stepfuse.actors.grammar.sources import Grammar, json_grammar
from stepfuse.actors.types import Request
from stepfuse.config.errors import RequestError, loggable_refusal


class Function(Struct, frozen=True):
    name: str
    schema: str
    field: str
    """Where the request has its schema, for error messages."""
    strict: bool = True
    """Its schema is enforced or refused. Otherwise what can't be enforced is dropped."""
    input_grammar: Grammar | None = None
    """What the one string argument of a custom tool must match."""


class Tools(Struct, frozen=True, kw_only=True):
    """What the model may call."""

    functions: tuple[Function, ...]
    required: bool
    parallel: bool


class Extras(Struct, frozen=True):
    """What the HTTP protocols can say of a function, under its key `extras`."""

    input_grammar: Grammar | None = None
    listed: bool = True
    """If not, a later message describes it, and the start of the prompt stays cached."""


class _Function(Struct):
    name: Annotated[str, Meta(pattern=r"^[\w.:/-]{1,256}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    extras: Any = None
    input_schema: Any = None
    """Anthropic's name for them, which is refused lest the schema be lost."""


class _Tool(Struct):
    type: Literal["function"]
    function: _Function


_Declared = Annotated[list[_Tool], Meta(max_length=512)]


def declared(request: Request) -> tuple[list[dict[str, Any]], Tools | None]:
    """The tools that the prompt shows, and those that may be called."""
    tools = checked([] if request.tools is None else request.tools, _Declared, "tools")
    choice = "auto" if request.tool_choice is None else request.tool_choice
    choice = checked(choice, Literal["auto", "none", "required"] | _Tool, "tool_choice")
    parallel = checked(request.parallel_tool_calls, bool | None, "parallel_tool_calls")
    functions: dict[str, Function] = {}
    shown = []
    for at, tool in enumerate(tools):
        name, where = tool.function.name, f"tools[{at}].function"
        if name in functions:
            raise RequestError(f"{where}.name: {name} is declared twice", f"{where}.name")
        if tool.function.input_schema is not None:
            field = f"{where}.input_schema"
            raise loggable_refusal(f"{field}: in this protocol it is named parameters", field)
        schema = json_grammar(tool.function.parameters or {}, f"{where}.parameters")
        functions[name] = Function(name, schema.text, schema.field, bool(tool.function.strict))
        extras = tool.function.extras if isinstance(tool.function.extras, Extras) else Extras()
        if grammar := extras.input_grammar:
            functions[name] = Function(name, schema.text, grammar.field, True, grammar)
        if extras.listed:
            shown.append({"type": "function", "function": _shown(tool.function)})
    if isinstance(choice, _Tool):
        if (name := choice.function.name) not in functions:
            raise RequestError(f"tool_choice: {name} is not among the tools", "tool_choice")
        functions, parallel = {name: functions[name]}, False
    elif choice == "required" and not functions:
        raise loggable_refusal("tool_choice: required needs tools", "tool_choice")
    if choice == "none" or not functions:
        return [], None
    callable_ = Tools(
        functions=tuple(functions.values()),
        required=choice != "auto",
        parallel=parallel is not False,
    )
    return shown, callable_


def described(functions: list[dict[str, Any]]) -> str:
    """The text of a message that tells the model of functions that weren't listed."""
    shown = (_shown(checked(function, _Function, "tools")) for function in functions)
    lines = [json.dumps(function, ensure_ascii=False) for function in shown]
    return "\n".join(["You can now call:", *lines]) if lines else "No tools were found."


def _shown(function: _Function) -> dict[str, Any]:
    return {
        "name": function.name,
        "description": function.description or "",
        "parameters": function.parameters or {"type": "object", "properties": {}},
    }
