"""Shows a model the Responses API's kinds of tool as plain functions, and maps its calls back."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stepfuse.actors.chat.tools.declarations import Extras, described
from stepfuse.actors.checks import checked
from stepfuse.actors.grammar.sources import Grammar, lark_grammar
from stepfuse.actors.hints import dropped
from stepfuse.api.http.bodies import type_of, unsupported_value

_HOSTED = re.compile(
    r"(web_search|file_search|code_interpreter|image_generation|mcp|tool_search)(_preview)?[_0-9]*"
)
_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_SYNTAXES = {"lark": "Lark grammar", "regex": "regex"}


class _Named(Struct):
    name: str
    description: str | None = None
    namespace: str | None = None


class _Namespace(Struct):
    name: str
    tools: list[dict[str, Any]]
    description: str | None = None


class _Format(Struct, frozen=True):
    type: Literal["text", "grammar"]


class _GrammarFormat(Struct):
    syntax: Literal["lark", "regex"]
    definition: str


class _Custom(Struct):
    format: _Format | None = None


class Declared(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    kind: str
    """`function`, `custom` or `tool_search`."""


class Toolbox:
    def __init__(self) -> None:
        self.declared: dict[str, Declared] = {}
        """By the name that the model sees."""
        self._functions: list[tuple[str, dict[str, Any]]] = []

    @property
    def functions(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": function} for _, function in self._functions]

    @property
    def fields(self) -> dict[str, str]:
        """The body's name for each of the functions."""
        return {f"tools[{at}].function": own for at, (own, _) in enumerate(self._functions)}

    def add(self, tools: list[dict[str, Any]], where: str) -> None:
        self._functions += self._flattened(tools, where, listed=True)

    def add_later(self, tools: list[dict[str, Any]], where: str) -> str:
        """For tools that arrive in mid-conversation, and replace any of their names. Returns the
        text that describes them there."""
        later = list(self._flattened(tools, where, listed=False))
        places = {function["name"]: at for at, (_, function) in enumerate(self._functions)}
        for field, function in later:
            if (at := places.get(function["name"])) is None:
                self._functions.append((field, function))
            else:
                extras = replace(function["extras"], listed=self._functions[at][1]["extras"].listed)
                self._functions[at] = field, function | {"extras": extras}
        return described([function for _, function in later])

    def choice(self, choice: str | dict[str, Any]) -> str | dict[str, Any]:
        if isinstance(choice, str):
            return choice
        if (kind := type_of(choice, "tool_choice")) not in ("function", "custom"):
            raise unsupported_value("tool_choice.type", kind, ": name one of your own tools")
        named = checked(choice, _Named, "tool_choice")
        name = flat_name(named.name, named.namespace)
        inside = [flat for flat, own in self.declared.items() if own.name == name]
        name = inside[0] if name not in self.declared and len(inside) == 1 else name
        return {"type": "function", "function": {"name": name}}

    def _flattened(
        self, tools: list[dict[str, Any]], where: str, listed: bool
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        for at, tool in enumerate(tools):
            kind = type_of(tool, field := f"{where}[{at}]")
            if kind == "tool_search" and tool.get("execution") == "client":
                yield field, self._function(tool | {"name": kind}, field, None, "", listed)
            elif hosted := _HOSTED.fullmatch(kind):
                dropped(f"the hosted tool {hosted[1]}")
            elif kind == "namespace":
                group = checked(tool, _Namespace, field)
                for number, own in enumerate(group.tools):
                    about, inner = "" if number else group.description, f"{field}.tools[{number}]"
                    yield inner, self._function(own, inner, group.name, about or "", listed)
            else:
                yield field, self._function(tool, field, None, "", listed)

    def _function(
        self, tool: dict[str, Any], where: str, namespace: str | None, about: str, listed: bool
    ) -> dict[str, Any]:
        if (kind := type_of(tool, where)) not in ("function", "custom", "tool_search"):
            raise unsupported_value(f"{where}.type", kind, ": only your own tools are served")
        named = checked(tool, _Named, where)
        function, texts, grammar = tool, [about, named.description], None
        if kind == "custom":
            function = {"parameters": _INPUT, "strict": True}
            if grammar := _grammar(tool, f"{where}.format"):
                texts.append(
                    f"The input must match this {_SYNTAXES[grammar.kind]}:\n{grammar.text}"
                )
        if listed and tool.get("defer_loading"):
            dropped("defer_loading")
        name, description = flat_name(named.name, namespace), "\n\n".join(filter(None, texts))
        self.declared[name] = Declared(named.name, namespace, kind)
        return function | {
            "name": name,
            "description": description,
            "extras": Extras(grammar, listed),
        }


def flat_name(name: str, namespace: str | None) -> str:
    """`functions` is the namespace of the tools that have none."""
    if not namespace or namespace == "functions":
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def _grammar(tool: dict[str, Any], where: str) -> Grammar | None:
    form = checked(tool, _Custom, where.removesuffix(".format")).format
    if not form or form.type == "text":
        return None
    given = checked(tool["format"], _GrammarFormat, where)
    if given.syntax == "lark":
        return lark_grammar(given.definition, where)
    return Grammar("regex", given.definition, where)


class InputReader:
    """Takes a custom tool's input out of `{"input": "..."}`, as that comes piece by piece."""

    def __init__(self) -> None:
        self._text, self._begun = "", False

    def feed(self, arguments: str) -> str:
        self._text += arguments
        if not self._begun:
            if not (opening := re.match(r'\{\s*"input":\s*"', self._text)):
                return ""
            self._text, self._begun = self._text[opening.end() :], True
        whole = re.match(r'(?:[^"\\]+|\\[^u]|\\u.{4})*', self._text)
        assert whole
        self._text = self._text[whole.end() :]
        return str(json.loads(f'"{whole[0]}"'))
