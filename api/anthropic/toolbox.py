"""Turns the tools of a Messages request into functions. Deferred ones come once they are found."""

import re
from typing import Any, Literal

from msgspec import Struct

from stepfuse.actors.chat.tools.declarations import Extras, described
from stepfuse.actors.checks import checked
from stepfuse.actors.hints import dropped
from stepfuse.api.http.bodies import type_of, unsupported_value

_HOSTED = re.compile(r"(web_search|web_fetch|code_execution|tool_search_tool|advisor)_\w+")


class Tool(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Reference(Struct):
    tool_name: str


class Toolbox:
    def __init__(self, tools: list[Tool]) -> None:
        self._tools, self._by_name = tools, {tool.name: tool for tool in tools}
        self._found: set[str] = set()

    def resolved(self, content: str | list[Any], where: str) -> str | list[Any]:
        """A result's content, with each `tool_reference` as the text that describes its tool."""
        if isinstance(content, str):
            return content
        return [self._block(block, f"{where}[{at}]") for at, block in enumerate(content)]

    def functions(self, choice: ToolChoice) -> dict[str, dict[str, Any]]:
        """By their fields. Call this once the messages are resolved."""
        # Without the hosted search, the model could never find a deferred tool.
        defers = not any((tool.type or "").startswith("tool_search") for tool in self._tools)
        functions = {}
        for at, tool in enumerate(self._tools):
            is_demanded = (choice.type, choice.name) == ("tool", tool.name)
            if (hosted := _HOSTED.fullmatch(tool.type or "")) and not is_demanded:
                dropped(f"the hosted tool {hosted[1]}")
                continue
            if tool.type not in (None, "custom"):
                why = ": only your own tools are served"
                raise unsupported_value(f"tools[{at}].type", tool.type, why)
            listed = is_demanded or not (defers and tool.defer_loading)
            if listed and tool.defer_loading:
                dropped("defer_loading")
            if listed or tool.name in self._found:
                function = _function(tool) | {"extras": Extras(listed=listed)}
                functions[f"tools[{at}]"] = {"type": "function", "function": function}
        return functions

    def _block(self, block: Any, field: str) -> Any:
        if type_of(block, field) != "tool_reference":
            return block
        name = checked(block, _Reference, field).tool_name
        self._found.add(name)
        tool = self._by_name.get(name)  # its server may have gone since
        text = described([_function(tool)]) if tool else f"{name} is no longer available."
        return {"type": "text", "text": text}


def _function(tool: Tool) -> dict[str, Any]:
    named = {"name": tool.name, "description": tool.description}
    return named | {"parameters": tool.input_schema, "strict": tool.strict}
