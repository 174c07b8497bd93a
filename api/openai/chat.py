"""`/v1/chat/completions`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta

from stepfuse.actors.hints import dropped
from stepfuse.actors.output import Output
from stepfuse.actors.stream import Stream
from stepfuse.actors.types import Done, Request, ToolCall, Usage
from stepfuse.api.http.bodies import check_generation_prompt, reasoning_budget
from stepfuse.api.http.encoding import Event
from stepfuse.api.http.targets import Target
from stepfuse.api.openai.envelope import Envelope, scored
from stepfuse.api.openai.fields import Body, decode
from stepfuse.config.errors import loggable_refusal


class _ChatBody(Body, kw_only=True):
    messages: list[Any]
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    documents: list[Any] | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    verbosity: Literal["low", "medium", "high"] = "medium"
    token_sources: bool = False


class ChatExchange(Envelope):
    def __init__(self, raw: bytes, request_id: str, target: Target) -> None:
        body, shared = decode(raw, _ChatBody)
        kinds = ("chat.completion", "chat.completion.chunk")
        super().__init__(body, f"chatcmpl-{request_id}", target, kinds)
        if body.top_logprobs and not body.logprobs:
            raise loggable_refusal("top_logprobs needs logprobs to be true", "top_logprobs")
        if body.token_sources and not (body.stream and body.logprobs):
            raise loggable_refusal("token_sources needs stream and logprobs", "token_sources")
        check_generation_prompt(body.add_generation_prompt, body.continue_final_message)
        if body.verbosity != "medium":
            dropped("verbosity")
        budget = reasoning_budget(effort := body.reasoning_effort, "reasoning_effort")
        self._with_logprobs, self._with_sources = body.logprobs, body.token_sources
        self.requests: Sequence[Request] = [
            Request(
                messages=body.messages,
                chat_template_kwargs=target.template_variables(effort, body.chat_template_kwargs),
                continue_final_message=body.continue_final_message,
                documents=body.documents,
                tools=body.tools,
                tool_choice=body.tool_choice,
                parallel_tool_calls=body.parallel_tool_calls,
                logprobs=body.top_logprobs if body.logprobs else None,
                max_reasoning_tokens=budget,
                **shared,
            )
        ]

    def begin(self, stream: Stream) -> Iterator[Event]:
        for index in range(stream.plans[0].n):
            yield self._delta(index, {"role": "assistant", "content": ""})

    def events(self, event: Output | Done) -> Iterator[Event]:
        if isinstance(event, Done):
            yield from self.ending(event.usage)
            return
        if (said := _said(event, numbered=True)) or event.logprobs:
            sources = {"token_sources": event.sources} if self._with_sources else {}
            yield self._delta(
                event.choice, said or {"content": ""}, logprobs=self._logprobs(event), **sources
            )
        if event.finish_reason:
            self.finished.add(event.choice)
            yield self._delta(event.choice, {}, finish_reason=event.finish_reason)

    def keep_alive(self, replayable: bool) -> Event:
        return self._delta(self.unfinished, {})

    def whole(self, choices: Iterator[Output], usage: Usage) -> Any:
        worded = (
            {
                "index": choice.choice,
                "message": {
                    "role": "assistant",
                    "content": None if choice.tool_calls else "",
                    "refusal": None,
                }
                | _said(choice, numbered=False),
                "logprobs": self._logprobs(choice),
                "finish_reason": choice.finish_reason,
            }
            for choice in choices
        )
        return self.reply(worded, usage)

    def _delta(self, index: int, delta: dict[str, Any], **rest: Any) -> Event:
        return self.chunk(
            {"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | rest
        )

    def _logprobs(self, part: Output) -> dict[str, Any] | None:
        if not self._with_logprobs:
            return None
        return {"content": scored(part.logprobs, self.vocabulary), "refusal": None}


def _said(part: Output, numbered: bool) -> dict[str, Any]:
    calls = [_call(call, numbered) for call in part.tool_calls]
    said = {"reasoning_content": part.reasoning, "content": part.text, "tool_calls": calls}
    return {key: value for key, value in said.items() if value}


def _call(call: ToolCall, numbered: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {"index": call.index} if numbered else {}
    if not call.name:
        return entry | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return entry | {"id": call.id, "type": "function", "function": function}
