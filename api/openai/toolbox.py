"""Shows a model the Responses API's kinds of tool as plain functions, and maps its calls back."""

import json
import re
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from stepfuse.actors.checks import checked
from stepfuse.actors.grammar.sources import Grammar, lark_grammar
from stepfuse.actors.hints import dropped
from stepfuse.api.bodies import type_of, unsupported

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
    is_custom: bool


class Toolbox:
    def __init__(self, tools: list[dict[str, Any]]) -> None:
        self.functions: list[dict[str, Any]] = []
        self.fields: dict[str, str] = {}
        """The body's name for each of the functions."""
        self.declared: dict[str, Declared] = {}
        """By the name that the model sees."""
        for at, tool in enumerate(tools):
            kind = type_of(tool, where := f"tools[{at}]")
            if hosted := _HOSTED.fullmatch(kind):
                dropped(f"the hosted tool {hosted[1]}")
            elif kind == "namespace":
                group = checked(tool, _Namespace, where)
                for number, own in enumerate(group.tools):
                    about = "" if number else group.description or ""
                    self._add(own, f"{where}.tools[{number}]", group.name, about)
            else:
                self._add(tool, where, None, "")

    def choice(self, choice: str | dict[str, Any]) -> str | dict[str, Any]:
        if isinstance(choice, str):
            return choice
        if (kind := type_of(choice, "tool_choice")) not in ("function", "custom"):
            raise unsupported("tool_choice.type", f"can't be {kind}: name one of your own tools")
        named = checked(choice, _Named, "tool_choice")
        name = flat_name(named.name, named.namespace)
        inside = [flat for flat, own in self.declared.items() if own.name == name]
        name = inside[0] if name not in self.declared and len(inside) == 1 else name
        return {"type": "function", "function": {"name": name}}

    def _add(self, tool: dict[str, Any], where: str, namespace: str | None, about: str) -> None:
        if (kind := type_of(tool, where)) not in ("function", "custom"):
            raise unsupported(f"{where}.type", f"can't be {kind}: only your own tools are served")
        named = checked(tool, _Named, where)
        function, texts = dict(tool), [about, named.description]
        if kind == "custom":
            function = {"parameters": _INPUT, "strict": True}
            if grammar := _grammar(tool, f"{where}.format"):
                function["input_grammar"] = grammar
                texts.append(
                    f"The input must match this {_SYNTAXES[grammar.kind]}:\n{grammar.text}"
                )
        name = flat_name(named.name, namespace)
        function |= {"name": name, "description": "\n\n".join(filter(None, texts))}
        self.fields[f"tools[{len(self.functions)}].function"] = where
        self.functions.append({"type": "function", "function": function})
        self.declared[name] = Declared(named.name, namespace, kind == "custom")


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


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
