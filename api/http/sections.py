"""Cuts a reply into the sections that the Responses and Messages protocols list one by one."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from stepfuse.actors.output import Output
from stepfuse.actors.types import ToolCall

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Section:
    index: int
    kind: Kind
    call: ToolCall
    """Its first piece, if this is a call."""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def arguments(self) -> Any:
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):  # not begun, or cut short by max_tokens
            return {}


_NO_CALL = ToolCall(-1)


class Sections:
    def __init__(self) -> None:
        self.all: list[Section] = []
        self.last: Output | None = None
        """The part with the finish reason, once that has come."""

    def feed(self, part: Output) -> Iterator[tuple[Literal["open", "more", "close"], Section]]:
        """At `more`, the section's last part is the new one."""
        pieces: list[tuple[Kind, ToolCall, str]] = [
            ("reasoning", _NO_CALL, part.reasoning),
            ("text", _NO_CALL, part.text),
            *(("call", call, call.arguments) for call in part.tool_calls),
        ]
        for kind, call, text in pieces:
            current = self.all[-1] if self.all else None
            if not (text or call.name):
                continue
            if not current or (current.kind, current.call.index) != (kind, call.index):
                if current:
                    yield "close", current
                self.all.append(current := Section(len(self.all), kind, call))
                yield "open", current
            if text:
                current.parts.append(text)
                yield "more", current
        if part.finish_reason:
            self.last = part
            if not self.all:  # clients expect a reply to have something in it
                self.all.append(Section(0, "text", _NO_CALL))
                yield "open", self.all[0]
            yield "close", self.all[-1]
