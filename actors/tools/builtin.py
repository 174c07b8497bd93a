"""A convention for models whose chat template has none that we can follow."""

import json
from typing import Any

from stepfuse.actors.tools.syntax import Joint, Syntax

SYNTAX = Syntax(
    start="<tool_call>",
    head='\n{"name": "',
    after_name=Joint('", "arguments": ', ""),
    after_json=Joint("", "}\n</tool_call>"),
    between='\n<tool_call>\n{"name": "',
    tail="",
)

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, answer in this form. Its result comes back between <tool_response> tags.
<tool_call>
{{"name": "the function's name", "arguments": {{"its parameter": "the value"}}}}
</tool_call>"""


def as_plain_turns(
    turns: list[dict[str, Any]], tools: list[dict[str, Any]], has_system_role: bool
) -> list[dict[str, Any]]:
    """The same conversation, with its tools, calls and results written into ordinary messages."""
    plain: list[dict[str, Any]] = []
    for previous, turn in zip([{}, *turns], turns, strict=False):
        content = turn["content"]
        if turn["role"] == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
            if previous.get("role") == "tool":
                content = f"{plain.pop()['content']}\n{content}"
            turn = {"role": "user"}
        elif calls := [call["function"] for call in turn.get("tool_calls", ())]:
            written = SYNTAX.start + SYNTAX.write([(c["name"], c["arguments"]) for c in calls])
            content = f"{content}\n{written}" if content else written
            turn = {key: value for key, value in turn.items() if key != "tool_calls"}
        plain.append(turn | {"content": content})
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions, first = _INSTRUCTIONS.format(tools=listed), plain[0]
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *plain[1:]]
    if has_system_role:
        return [{"role": "system", "content": instructions}, *plain]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *plain[1:]]
