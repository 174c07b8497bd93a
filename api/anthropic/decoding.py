"""Turns the body of `/v1/messages` into a request."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from stepfuse.actors.checks import checked
from stepfuse.actors.grammar.sources import json_grammar
from stepfuse.actors.hints import dropped
from stepfuse.actors.types import Request
from stepfuse.api.anthropic.toolbox import Tool, Toolbox, ToolChoice
from stepfuse.api.http.bodies import (
    fields_in,
    reasoning_budget,
    type_of,
    unsupported,
    unsupported_value,
)
from stepfuse.api.http.known import SAMPLING
from stepfuse.api.http.targets import Target
from stepfuse.config.errors import loggable_refusal

# Claude Code begins its system prompt with this line, and changes it with every request.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class _Text(Struct):
    text: str


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Attachment(Struct):
    source: _Source
    title: str | None = None
    context: str | None = None
    citations: dict[str, bool] | None = None


class _Use(Struct):
    id: str
    name: str
    input: dict[str, Any]


class _Result(Struct):
    tool_use_id: str
    content: str | list[Any] | None = None
    is_error: bool | None = None


class _Thought(Struct):
    thinking: str


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _Output(Struct):
    format: _Format | None = None
    effort: str | None = None


class _Management(Struct):
    edits: list[dict[str, Any]] = []


class _Body(Struct, kw_only=True):
    messages: list[_Message]
    model: str | None = None
    adapter: str | None = None
    max_tokens: int | None = None
    system: str | list[Any] = ""
    stream: bool = False
    stop_sequences: list[str] | None = None
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice("auto")
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None
    context_management: _Management | None = None


class Decoded(NamedTuple):
    request: Request
    model: str
    streamed: bool
    names: dict[str, str]
    """The body's name for each of the request's fields."""


def decode(raw: bytes, target: Target) -> Decoded:
    fields = fields_in(raw, {*_Body.__struct_fields__, *SAMPLING})
    body = checked(fields, _Body)
    for at, edit in enumerate(body.context_management.edits if body.context_management else ()):
        if not (str(edit.get("type")).startswith("clear_thinking") and edit.get("keep") == "all"):
            raise unsupported(f"context_management.edits[{at}]")
    system = _unbilled(_parts(body.system, "system"))
    turns = [("system", {"role": "system", "content": system})] if system else []
    toolbox = Toolbox(body.tools)
    for at, message in enumerate(body.messages):
        turns += [
            (f"messages[{at}]", turn)
            for turn in _turns(message, f"messages[{at}].content", toolbox)
        ]
    if not body.messages:
        raise loggable_refusal("messages: needs at least one message", "messages")
    names = {"stop": "stop_sequences", "continue_final_message": "messages"}
    names["tool_choice.function"] = "tool_choice"
    for at, (where, turn) in enumerate(turns):
        names[f"messages[{at}]"] = where
        for number, part in enumerate(turn["content"] if isinstance(turn["content"], list) else ()):
            names[f"messages[{at}].content[{number}]"] = part.pop("field", where)
    output, choice = body.output_config or _Output(), body.tool_choice
    functions = toolbox.functions(choice)
    for at, where in enumerate(functions):
        names[f"tools[{at}].function"] = where
        names[f"tools[{at}].function.parameters"] = f"{where}.input_schema"
    if body.thinking and body.thinking.display not in (None, "summarized"):
        dropped("thinking.display")
    budget = _budget(body.thinking, output.effort)
    variables = {"enable_thinking": budget != 0}
    if output.format and body.output_format:
        raise loggable_refusal(
            "output_format can't be combined with output_config.format", "output_format"
        )
    form = output.format or body.output_format
    named = {"type": "function", "function": {"name": choice.name}}
    request = Request(
        messages=[turn for _, turn in turns],
        continue_final_message=body.messages[-1].role == "assistant",
        model=body.model,
        adapter=body.adapter,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        tools=list(functions.values()),
        tool_choice=named if choice.type == "tool" else choice.type.replace("any", "required"),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        grammar=form
        and json_grammar(form.schema, "output_config.format" if output.format else "output_format"),
        max_reasoning_tokens=budget,
        chat_template_kwargs=target.template_variables(output.effort, variables),
        **{name: fields[name] for name in SAMPLING if name in fields},
    )
    return Decoded(request, target.name, body.stream, names)


def _budget(thinking: _Thinking | None, effort: str | None) -> int | None:
    limits = [reasoning_budget(effort, "output_config.effort")]
    limits.append(thinking.budget_tokens if thinking and thinking.type != "disabled" else 0)
    return min((limit for limit in limits if limit is not None), default=None)


def _unbilled(system: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without a billing header, which would defeat the prefix cache, and without empty texts."""
    if system and _BILLING.match(text := system[0].get("text", "")):
        dropped("the billing header in a system prompt")
        system = [system[0] | {"text": _BILLING.sub("", text)}, *system[1:]]
    return [part for part in system if part.get("text") != ""]


def _turns(message: _Message, where: str, toolbox: Toolbox) -> Iterator[dict[str, Any]]:
    """Each tool result is a turn of its own, before whatever else its message has."""
    if isinstance(message.content, str):
        yield {"role": message.role, "content": message.content}
        return
    parts, thoughts, calls, answered = [], [], [], False
    for at, block in enumerate(message.content):
        field = f"{where}[{at}]"
        match type_of(block, field), message.role:
            case "tool_use", "assistant":
                use = checked(block, _Use, field)
                calls.append({"id": use.id, "function": {"name": use.name, "arguments": use.input}})
            case "thinking", "assistant":
                thoughts.append(checked(block, _Thought, field).thinking)
            case "redacted_thinking", "assistant":
                pass  # another model's, which only its maker can read
            case "tool_result", "user":
                result, answered = checked(block, _Result, field), True
                said = _parts(
                    toolbox.resolved(result.content or "", f"{field}.content"), f"{field}.content"
                )
                said = [*_parts("Error:", field), *said] if result.is_error else said
                yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": said}
            case _:
                parts.append(_part(block, field))
    if parts or not answered:
        rest = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        yield {"role": message.role, "content": parts} | rest


def _parts(content: str | list[Any], where: str) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [_part(block, f"{where}[{at}]") for at, block in enumerate(content)]


def _part(block: Any, field: str) -> dict[str, Any]:
    """`decode` takes `field` out again, to name the block in errors."""
    return _chat_part(block, field) | {"field": field}


def _chat_part(block: Any, field: str) -> dict[str, Any]:
    kind = type_of(block, field)
    if kind == "text":
        return {"type": "text", "text": checked(block, _Text, field).text}
    if kind not in ("image", "document"):
        raise unsupported_value(f"{field}.type", kind, " here")
    attached = checked(block, _Attachment, field)
    source = attached.source
    if (attached.citations or {}).get("enabled"):
        raise unsupported(f"{field}.citations")
    match kind, source.type:
        case "image", "base64":
            return {
                "type": "image_url",
                "image_url": f"data:{source.media_type};base64,{source.data}",
            }
        case "image", "url":
            return {"type": "image_url", "image_url": source.url}
        case "document", "text":
            lines = (attached.title, attached.context, source.data)
            return {"type": "text", "text": "\n".join(filter(None, lines))}
    raise unsupported_value(f"{field}.source.type", source.type, f" for this {kind}")
