"""Turns the body of `/v1/responses` into a request."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from stepfuse.actors.checks import checked
from stepfuse.actors.grammar.sources import Grammar, json_grammar
from stepfuse.actors.hints import dropped
from stepfuse.actors.types import Request
from stepfuse.api.http.bodies import (
    fields_in,
    reasoning_budget,
    unsupported_value,
)
from stepfuse.api.http.known import SAMPLING
from stepfuse.api.http.targets import Target
from stepfuse.api.openai.toolbox import Declared, Toolbox, flat_name
from stepfuse.config.errors import loggable_refusal

_PASSED = (*SAMPLING, "stop")
_LOGPROBS = "message.output_text.logprobs"
# A reasoning item carries its text, and is taken back so. There is nothing to encrypt.
_INCLUDES = (_LOGPROBS, "reasoning.encrypted_content")
_ECHOED = ("instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "metadata")


class _Item(Struct):
    type: str = "message"


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Any]


class _Text(Struct):
    text: str


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None


class _Call(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(Struct):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _Search(Struct):
    arguments: str | dict[str, Any]
    call_id: str | None = None


class _MoreTools(Struct):
    tools: list[dict[str, Any]]
    call_id: str | None = None


class _Output(Struct):
    call_id: str
    output: str | list[Any]


class _Thought(Struct):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None


class _TextOptions(Struct):
    format: _Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _Body(Struct, kw_only=True):
    input: str | list[Any]
    model: str | None = None
    adapter: str | None = None
    instructions: str = ""
    stream: bool = False
    max_output_tokens: int | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions | None = None
    reasoning: _Reasoning | None = None
    include: list[str] = []
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    chat_template_kwargs: dict[str, Any] | None = None


class Decoded(NamedTuple):
    request: Request
    streamed: bool
    names: dict[str, str]
    """The body's name for each of the request's fields."""
    echoed: dict[str, Any]
    """What a response repeats of its request."""
    tools: dict[str, Declared]


def decode(raw: bytes, target: Target) -> Decoded:
    fields = fields_in(raw, {*_Body.__struct_fields__, *_PASSED})
    body = checked(fields, _Body)
    for at, name in enumerate(body.include):
        if name not in _INCLUDES:
            raise unsupported_value(f"include[{at}]", name)
    toolbox = Toolbox()
    toolbox.add(body.tools, "tools")
    turns = _turns(body, toolbox)
    names = {f"messages[{at}]": where for at, (where, _) in enumerate(turns)}
    names |= toolbox.fields | {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "tool_choice.function": "tool_choice",
    }
    if body.text and body.text.verbosity not in (None, "medium"):
        dropped("verbosity")
    choice, effort = body.tool_choice, body.reasoning.effort if body.reasoning else None
    budget = reasoning_budget(effort, "reasoning.effort")
    request = Request(
        messages=[turn for _, turn in turns],
        chat_template_kwargs=target.template_variables(effort, body.chat_template_kwargs),
        model=body.model,
        adapter=body.adapter,
        max_tokens=body.max_output_tokens,
        tools=toolbox.functions,
        tool_choice=toolbox.choice(choice),
        parallel_tool_calls=body.parallel_tool_calls,
        grammar=_grammar(body.text.format if body.text else None),
        max_reasoning_tokens=budget,
        logprobs=body.top_logprobs if body.top_logprobs or _LOGPROBS in body.include else None,
        **{name: fields[name] for name in _PASSED if name in fields},
    )
    echoed = {name: fields.get(name) for name in _ECHOED} | {
        "model": target.name,
        "tools": body.tools,
        "tool_choice": choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": fields.get("text", {"format": {"type": "text"}}),
    }
    return Decoded(request, body.stream, names, echoed, toolbox.declared)


def _grammar(form: _Format | None) -> Grammar | None:
    if form and (form.type == "json_schema") != (form.schema is not None):
        raise loggable_refusal(
            'text.format: a schema goes with "type": "json_schema"', "text.format"
        )
    if not form or form.type == "text":
        return None
    return json_grammar({"type": "object"} if form.schema is None else form.schema, "text.format")


def _turns(body: _Body, toolbox: Toolbox) -> list[tuple[str, dict[str, Any]]]:
    """Each with where it began. The items of one reply make one turn again."""
    turns: list[tuple[str, dict[str, Any]]] = []
    if body.instructions:
        turns.append(("instructions", {"role": "system", "content": body.instructions}))
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for at, item in enumerate(items):
        where = f"input[{at}]"
        if checked(item, _Item, where).type == "additional_tools" and at == 0:
            toolbox.add(checked(item, _MoreTools, where).tools, f"{where}.tools")
            continue
        turn, last = _turn(item, where, toolbox), turns[-1][1] if turns else {}
        joins = turn["role"] == last.get("role") == "assistant"
        if joins and "tool_calls" in turn:
            last.setdefault("tool_calls", []).extend(turn["tool_calls"])
        elif joins and not turn.keys() & last.keys() - {"role"}:
            last |= turn
        elif joins and "tool_calls" in last:  # their results must come next
            for key in turn.keys() - {"role"}:
                last[key] = _joined(last[key], turn[key])
        else:
            turns.append((where, turn))
    return turns


def _joined(first: str | list[Any], second: str | list[Any]) -> str | list[Any]:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n{second}"
    lists = ([{"type": "text", "text": x}] if isinstance(x, str) else x for x in (first, second))
    return [part for own in lists for part in own]


def _turn(item: Any, where: str, toolbox: Toolbox) -> dict[str, Any]:
    match kind := checked(item, _Item, where).type:
        case "message":
            message = checked(item, _Message, where)
            return {"role": message.role, "content": _content(message.content, f"{where}.content")}
        case "function_call":
            call = checked(item, _Call, where)
            return _calling(call, call.arguments)
        case "custom_tool_call":
            custom = checked(item, _CustomCall, where)
            return _calling(custom, {"input": custom.input})
        case "function_call_output" | "custom_tool_call_output":
            result = checked(item, _Output, where)
            content = _content(result.output, f"{where}.output")
            return {"role": "tool", "tool_call_id": result.call_id, "content": content}
        case "tool_search_call":
            search = checked(item, _Search, where)
            return _calling(_Call(search.call_id or "", "tool_search", ""), search.arguments)
        case "tool_search_output" | "additional_tools":
            more = checked(item, _MoreTools, where)
            text = toolbox.add_later(more.tools, f"{where}.tools")
            role = "system" if kind == "additional_tools" else "tool"
            return {"role": role, "tool_call_id": more.call_id, "content": text}
        case "reasoning":
            thought = checked(item, _Thought, where)
            texts = (part.text for part in thought.content or thought.summary or ())
            return {"role": "assistant", "reasoning_content": "\n".join(texts)}
    raise unsupported_value(f"{where}.type", kind)


def _calling(call: _Call | _CustomCall, arguments: str | dict[str, Any]) -> dict[str, Any]:
    function = {"name": flat_name(call.name, call.namespace), "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]}


def _content(content: str | list[Any], where: str) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    parts: list[dict[str, Any]] = []
    for at, part in enumerate(checked(content, list[_Part], where)):
        if part.type in ("input_text", "output_text", "text", "refusal"):
            parts.append({"type": "text", "text": part.refusal or part.text})
        elif part.type == "input_image" and part.image_url:
            image = {"url": part.image_url, "detail": part.detail}
            parts.append({"type": "image_url", "image_url": image})
        else:
            why = ": a part is text, or an image with an image_url"
            raise unsupported_value(f"{where}[{at}].type", part.type, why)
    return parts
