"""`/v1/messages`."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from stepfuse.actors.output import Output
from stepfuse.actors.stream import Stream
from stepfuse.actors.types import Done, Request, Usage
from stepfuse.api.anthropic.decoding import decode
from stepfuse.api.http.encoding import Event, named
from stepfuse.api.http.errors import anthropic_error
from stepfuse.api.http.sections import Section, Sections
from stepfuse.api.http.targets import Target
from stepfuse.config.errors import StepfuseError

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageExchange:
    kind = "message"
    endings: tuple[bytes, ...] = (b"event: message_stop",)

    def __init__(self, raw: bytes, request_id: str, target: Target) -> None:
        request, self._model, self.streamed, self.names = decode(raw, target)
        self.requests: Sequence[Request] = [request]
        self._sections = Sections()
        self.rename(f"msg_{request_id}", int(time.time()))

    def rename(self, reply_id: str, created: int) -> None:
        self.reply_id, self.created = reply_id, created

    def begin(self, stream: Stream) -> Iterator[Event]:
        usage = Usage(prompt_tokens=len(stream.plans[0].prompt))
        yield named("message_start", message=self._message(usage))

    def events(self, event: Output | Done) -> Iterator[Event]:
        if isinstance(event, Done):
            yield named("message_delta", delta=self._ending(), usage=_usage(event.usage))
            yield named("message_stop")
            return
        for change, section in self._sections.feed(event):
            at = section.index
            if change == "open":
                yield named("content_block_start", index=at, content_block=_block(section))
            elif change == "more":
                kind, key = _DELTAS[section.kind]
                yield named(
                    "content_block_delta", index=at, delta={"type": kind, key: section.parts[-1]}
                )
            else:
                if section.kind == "reasoning":
                    signed = {"type": "signature_delta", "signature": _signature(section.text)}
                    yield named("content_block_delta", index=at, delta=signed)
                yield named("content_block_stop", index=at)

    def keep_alive(self, replayable: bool) -> Event:
        return named("ping")

    def failure(self, error: StepfuseError) -> Event:
        return named("error", error=anthropic_error(error)["error"])

    def whole(self, choices: Iterator[Output], usage: Usage) -> Any:
        list(self._sections.feed(next(choices)))
        return self._message(usage)

    def _message(self, usage: Usage) -> dict[str, Any]:
        head = {"id": self.reply_id, "type": "message", "role": "assistant", "model": self._model}
        content = list(map(_block, self._sections.all))
        return head | {"content": content, **self._ending(), "usage": _usage(usage)}

    def _ending(self) -> dict[str, str | None]:
        last = self._sections.last
        reason = _REASONS[last.finish_reason] if last and last.finish_reason else None
        stop = last.stop if last else None
        return {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}


def _block(section: Section) -> dict[str, Any]:
    text = section.text
    if section.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and _signature(text)}
    if section.kind == "text":
        return {"type": "text", "text": text}
    return {
        "type": "tool_use",
        "id": section.call.id,
        "name": section.call.name,
        "input": section.arguments,
    }


def _signature(thinking: str) -> str:
    """Clients drop a thinking block that has none. Nothing checks it."""
    return hashlib.sha256(thinking.encode()).hexdigest()[:32]


def _usage(usage: Usage) -> dict[str, int]:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }
