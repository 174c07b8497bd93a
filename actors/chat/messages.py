"""Checks chat messages, and puts them in the form that chat templates expect."""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from stepfuse.actors.checks import checked
from stepfuse.actors.json_size import MAX_OBJECTS, JsonSize, json_size
from stepfuse.actors.limits import MAX_MESSAGES
from stepfuse.config.errors import RequestError, loggable_refusal

IMAGE = f"\U000f0000{secrets.token_hex(8)}\U000f0000"
"""Stands for an image inside a turn's text. No request can guess it."""
Turn = dict[str, Any]
"""A message as templates take it."""
_IMAGE_PARTS = ("image_url", "image")


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None
    type: Literal["function"] | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None


def images_in(messages: Any) -> list[tuple[str, Any]]:
    """Each image with its field. Whatever else is wrong with the messages, `turns_of` says."""
    found = []
    for at, message in enumerate(messages if isinstance(messages, Sequence) else ()):
        parts = message.get("content") if isinstance(message, Mapping) else None
        for number, part in enumerate(parts if isinstance(parts, list | tuple) else ()):
            if isinstance(part, Mapping) and part.get("type") in _IMAGE_PARTS:
                where, source = f"messages[{at}].content[{number}]", part.get(part["type"])
                if isinstance(source, Mapping) and source.get("detail") == "low":
                    problem = "detail: low is not supported; media.max_tiles limits all images"
                    raise RequestError(f"{where}.image_url.{problem}", f"{where}.image_url.detail")
                found.append((where, source.get("url") if isinstance(source, Mapping) else source))
    return found


def text_length(value: Any, most: int) -> int:
    """About how many characters a template could make of it, without images. Stops past `most`."""
    length, unseen = 0, [value]
    while unseen and length <= most:
        value = unseen.pop()
        if isinstance(value, str):
            length += len(value)
        elif isinstance(value, list | tuple):
            length += len(value)
            unseen += value
        elif isinstance(value, dict):
            image = value.get("type") if value.get("type") in _IMAGE_PARTS else None
            length += len(value)
            unseen += (*value, *(own for key, own in value.items() if key != image))
    return length


def turns_of(messages: Any) -> list[Turn]:
    parsed = checked(messages, Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)], "messages")
    if not parsed:
        raise loggable_refusal("messages: needs at least one message", "messages")
    _check_arguments(parsed)
    turns, called = [], {}
    for at, message in enumerate(parsed):  # some clients use the same ids in every turn
        called.update({call.id: call.function.name for call in message.tool_calls or () if call.id})
        turns.append(_turn(message, f"messages[{at}]", called))
    return turns


def joined_text(
    content: str | list[Any], where: str, separator: str = "\n", images: bool = False
) -> str:
    if isinstance(content, str):
        return content
    parts = checked(content, list[_Part], where)
    texts = (
        IMAGE if images and part.type in _IMAGE_PARTS else _text(part, f"{where}[{at}]")
        for at, part in enumerate(parts)
    )
    return "".join(
        separator * (before is not None and IMAGE not in (before, text)) + (text or "")
        for before, text in pairwise([None, *texts])
    )


def _check_arguments(messages: list[_Message]) -> None:
    """Calls' arguments are JSON inside strings, which the limits on a body don't see."""
    calls = (call for message in messages for call in message.tool_calls or ())
    texts = [text for call in calls if isinstance(text := call.function.arguments, str)]
    if sum(map(len, texts)) <= MAX_OBJECTS:
        return
    sizes = [json_size(text.encode(errors="replace")) for text in texts]
    if excess := JsonSize(*map(sum, zip(*sizes, strict=True))).excess:
        raise loggable_refusal(f"messages: the calls' arguments have {excess}", "messages")


def _turn(message: _Message, where: str, called: dict[str, str]) -> Turn:
    for name in ("function_call", "audio", *["tool_calls"] * (message.role != "assistant")):
        if getattr(message, name):
            raise loggable_refusal(f"{where}.{name} is not supported", f"{where}.{name}")
    content = message.refusal if message.content is None else message.content
    if content is None and message.role != "assistant":
        raise loggable_refusal(f"{where}.content: is required", f"{where}.content")
    optional = {
        "name": message.name or called.get(message.tool_call_id or ""),
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": list(map(_call, message.tool_calls or ())),
        "tool_call_id": message.tool_call_id,
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": joined_text(content or "", f"{where}.content", images=True),
        **{key: value for key, value in optional.items() if value},
    }


def _call(call: _Call) -> dict[str, Any]:
    arguments: Any = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):  # templates need an object, and a call can be cut short
        arguments = {"unfinished": call.function.arguments}
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "", "type": "function", "function": function}


def _text(part: _Part, where: str) -> str:
    if part.type not in ("text", "refusal"):
        raise RequestError(f"{where}: {part.type} parts are not supported here", where)
    text: str | None = msgspec.structs.asdict(part)[part.type]
    if text is None:
        raise RequestError(f"{where}.{part.type}: is required", f"{where}.{part.type}")
    return text
