"""The parts of a reply that chat and text completions share."""

import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from stepfuse.actors.output import Logprobs
from stepfuse.actors.types import TokenLogprob, Usage
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.api.http.encoding import Event, data
from stepfuse.api.http.errors import openai_error
from stepfuse.api.http.targets import Target
from stepfuse.api.openai.fields import Body
from stepfuse.config.errors import StepfuseError


class Envelope:
    endings: tuple[bytes, ...] = (b"data: [DONE]",)

    def __init__(self, body: Body, reply_id: str, target: Target, kinds: tuple[str, str]) -> None:
        """`kinds` has the `object` of a whole reply and that of a chunk."""
        self.streamed, self.vocabulary = body.stream, target.model.vocabulary
        self.names: dict[str, str] = {}
        self.finished: set[int] = set()
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.kind, self._object = kinds[0], kinds[body.stream]
        self._model = target.name
        self.rename(reply_id, int(time.time()))

    def rename(self, reply_id: str, created: int) -> None:
        self.reply_id, self.created = reply_id, created
        self._head = {
            "id": reply_id,
            "object": self._object,
            "created": created,
            "model": self._model,
        }

    @property
    def unfinished(self) -> int:
        """The first choice that hasn't ended."""
        return next(index for index in count() if index not in self.finished)

    def chunk(self, choice: dict[str, Any]) -> Event:
        return data(
            self._head | {"choices": [choice]} | ({"usage": None} if self._with_usage else {})
        )

    def ending(self, usage: Usage) -> Iterator[Event]:
        if self._with_usage:
            yield data(self.reply([], usage))
        yield iter([b"data: [DONE]\n\n"])

    def failure(self, error: StepfuseError) -> Event:
        return data(openai_error(error))

    def reply(self, choices: Iterable[dict[str, Any]], usage: Usage) -> dict[str, Any]:
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning_tokens,
                "accepted_prediction_tokens": usage.accepted_prediction_tokens,
                "rejected_prediction_tokens": usage.rejected_prediction_tokens,
            },
            "execution": execution(usage),
        }
        return self._head | {"choices": choices, "usage": counts}


def execution(usage: Usage) -> dict[str, int]:
    names = ("steps", "forced_tokens", "proposed_tokens", "accepted_tokens")
    return {name: getattr(usage, name) for name in names}


def scored(logprobs: Logprobs, vocabulary: Vocabulary) -> Iterator[dict[str, Any]]:
    """Words each entry only as it is written."""

    def entry(own: TokenLogprob) -> dict[str, Any]:
        return {"token": own.text, "logprob": own.logprob, "bytes": list(own.bytes)}

    for logprob in logprobs:
        described = vocabulary.describe(*logprob)
        yield entry(described) | {"top_logprobs": list(map(entry, described.top))}
