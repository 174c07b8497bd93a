"""Writes tools and documents into the system message, for a template that has no place for them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from stepfuse.actors.chat.messages import Turn
from stepfuse.actors.chat.tools.syntax import Syntax

_TOOLS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, answer in this form.{results}
{example}"""
_RESULTS = " Its result comes back between <tool_response> tags."
_DOCUMENTS = """You can use these documents:
<documents>
{documents}
</documents>"""


def with_tools(
    turns: list[Turn], tools: Sequence[Mapping[str, Any]], syntax: Syntax, tagged_results: bool
) -> list[Turn]:
    example = syntax.start + syntax.write([("the function's name", {"its parameter": "the value"})])
    listed = _lines([tool["function"] for tool in tools])
    text = _TOOLS.format(tools=listed, results=_RESULTS * tagged_results, example=example)
    return _with_system_text(turns, text)


def with_documents(turns: list[Turn], documents: Sequence[Mapping[str, Any]]) -> list[Turn]:
    return _with_system_text(turns, _DOCUMENTS.format(documents=_lines(documents)))


def _lines(values: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join(json.dumps(value, ensure_ascii=False) for value in values)


def _with_system_text(turns: list[Turn], text: str) -> list[Turn]:
    first = turns[0]
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]
