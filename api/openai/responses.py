"""`/v1/responses`, which keeps no state."""

import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from msgspec.structs import replace

from stepfuse.actors.output import Logprobs, Output
from stepfuse.actors.stream import Stream
from stepfuse.actors.types import Done, Request, ToolCall, Usage
from stepfuse.api.http.encoding import Event, named
from stepfuse.api.http.errors import openai_error
from stepfuse.api.http.sections import Section, Sections
from stepfuse.api.http.targets import Target
from stepfuse.api.openai.envelope import execution, scored
from stepfuse.api.openai.items import decode
from stepfuse.api.openai.toolbox import InputReader
from stepfuse.config.errors import StepfuseError

# The start of a section's id, the stem of its events' names if any, and the key of its whole text.
_WORDS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "text": ("msg", "output_text", "text"),
    "function": ("fc", "function_call_arguments", "arguments"),
    "custom": ("ctc", "custom_tool_call_input", "input"),
    "tool_search": ("tsc", "", "arguments"),
}


class ResponseExchange:
    kind = "response"
    endings: tuple[bytes, ...] = (b"event: response.completed", b"event: response.incomplete")

    def __init__(self, raw: bytes, request_id: str, target: Target) -> None:
        request, self.streamed, self.names, self._echoed, self._tools = decode(raw, target)
        self.requests: Sequence[Request] = [request]
        self._sections, self._number = Sections(), -1
        self._inputs: dict[int, InputReader] = {}
        self._vocabulary = target.model.vocabulary
        self._logprobs, self._unsent_logprobs = Logprobs(), Logprobs()
        self.rename(f"resp_{request_id}", int(time.time()))

    def rename(self, reply_id: str, created: int) -> None:
        self.reply_id, self.created = reply_id, created

    def begin(self, stream: Stream) -> Iterator[Event]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response(None))

    def events(self, event: Output | Done) -> Iterator[Event]:
        if isinstance(event, Done):
            response = self._response(event.usage)
            yield self._event(response["status"], response=response)
            return
        self._unsent_logprobs.extend(event.logprobs)
        for change, section in self._fed(event):
            _, stem, key = self._words(section)
            in_parts = section.kind != "call"
            place = {"item_id": self._id(section), "output_index": section.index}
            place |= {"content_index": 0} if in_parts else {}
            if change == "open":
                item = self._item(section, "in_progress")
                item |= {"content": []} if in_parts else {}
                yield self._event("output_item.added", output_index=section.index, item=item)
                if in_parts:
                    yield self._event(
                        "content_part.added", **place, part=self._part(section, Logprobs())
                    )
            elif change == "more" and stem:
                fresh = self._scores(section, self._unsent_logprobs)
                if fresh and self._unsent_logprobs:
                    self._unsent_logprobs = Logprobs()
                yield self._event(f"{stem}.delta", **place, delta=section.parts[-1], **fresh)
            elif change == "close":
                extras = self._scores(section, self._logprobs) if in_parts else self._name(section)
                if stem:
                    yield self._event(f"{stem}.done", **place, **{key: section.text}, **extras)
                if in_parts:
                    part = self._part(section, self._logprobs)
                    yield self._event("content_part.done", **place, part=part)
                item = self._item(section, self._status(section))
                yield self._event("output_item.done", output_index=section.index, item=item)

    def keep_alive(self, replayable: bool) -> Event:
        self._number -= replayable  # it repeats the last event's number
        return self._event("in_progress", response=self._response(None) | {"output": []})

    def failure(self, error: StepfuseError) -> Iterator[bytes]:
        """Some clients look for a failed response, and the official ones for an `error` key."""
        body = openai_error(error)
        problem = {"code": "server_error", "message": body["error"]["message"]}
        response = self._response(None) | {"status": "failed", "error": problem}
        return chain(
            self._event("failed", response=response),
            named("error", sequence_number=self._number + 1, param=None, **problem, **body),
        )

    def whole(self, choices: Iterator[Output], usage: Usage) -> Any:
        list(self._fed(next(choices)))
        return self._response(usage)

    def _fed(self, part: Output) -> Iterator[tuple[str, Section]]:
        self._logprobs.extend(part.logprobs)
        calls = tuple(map(self._with_plain_input, part.tool_calls))
        return self._sections.feed(replace(part, tool_calls=calls) if calls else part)

    def _with_plain_input(self, call: ToolCall) -> ToolCall:
        if call.name and self._tools[call.name].kind == "custom":
            self._inputs[call.index] = InputReader()
        reader = self._inputs.get(call.index)
        return replace(call, arguments=reader.feed(call.arguments)) if reader else call

    def _words(self, section: Section) -> tuple[str, str, str]:
        return _WORDS[self._tools[section.call.name].kind if section.call.name else section.kind]

    def _name(self, section: Section) -> dict[str, str]:
        tool = self._tools[section.call.name]
        return {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})

    def _event(self, name: str, /, **fields: Any) -> Event:
        self._number += 1
        return named(f"response.{name}", sequence_number=self._number, **fields)

    def _response(self, usage: Usage | None) -> dict[str, Any]:
        sections = self._sections.all
        status = self._status(sections[-1]) if usage else "in_progress"
        return self._echoed | {
            "id": self.reply_id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "store": False,
            "output": [self._item(section, self._status(section)) for section in sections],
            "usage": usage and _usage(usage),
        }

    def _status(self, section: Section) -> str:
        last = self._sections.last
        cut = section is self._sections.all[-1] and last and last.finish_reason == "length"
        return "incomplete" if cut else "completed"

    def _id(self, section: Section) -> str:
        return f"{self._words(section)[0]}_{self.reply_id.removeprefix('resp_')}{section.index:02}"

    def _item(self, section: Section, status: str) -> dict[str, Any]:
        item: dict[str, Any] = {"id": self._id(section), "status": status}
        if section.kind == "call":
            _, stem, key = self._words(section)
            item["call_id"] = section.call.id
            if not stem:
                search = {"type": "tool_search_call", "execution": "client"}
                return item | search | {key: section.arguments}
            item["type"] = stem.removesuffix(f"_{key}")
            return item | self._name(section) | {key: section.text}
        item["content"] = [self._part(section, self._logprobs)]
        if section.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _part(self, section: Section, logprobs: Logprobs) -> dict[str, Any]:
        part: dict[str, Any] = {"type": _WORDS[section.kind][1], "text": section.text}
        if section.kind == "text":
            part["annotations"] = []
        return part | self._scores(section, logprobs)

    def _scores(self, section: Section, logprobs: Logprobs) -> dict[str, Any]:
        if section.kind != "text":
            return {}
        return {"logprobs": scored(logprobs, self._vocabulary) if logprobs else []}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "execution": execution(usage),
    }
