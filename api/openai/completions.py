"""`/v1/completions`."""

from collections.abc import Iterator, Sequence
from typing import Any

from stepfuse.actors.chat.filters import utf8_decoder
from stepfuse.actors.stream import Stream
from stepfuse.actors.supervisor import Runtime
from stepfuse.actors.types import Choice, Delta, Done, Request, Result, TokenLogprob
from stepfuse.api.openai.envelope import Envelope
from stepfuse.api.openai.fields import Body, decode
from stepfuse.config.errors import RequestError


class _CompletionBody(Body, kw_only=True):
    prompt: str | list[Any]
    suffix: str | None = None
    echo: bool = False
    logprobs: int | None = None


class CompletionExchange(Envelope):
    def __init__(self, raw: bytes, request_id: str, runtime: Runtime) -> None:
        body, shared = decode(raw, _CompletionBody, runtime)
        super().__init__(
            body, f"cmpl-{request_id}", runtime, ("text_completion", "text_completion")
        )
        prompts: Any = body.prompt
        if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
            prompts = [prompts]
        if len(prompts) > (limit := runtime.config.server.limits.queue):
            raise RequestError(
                f"prompt: a request can have {limit} (server.limits.queue)", "prompt"
            )
        scored = body.echo and body.logprobs is not None
        self.requests: Sequence[Request] = [
            Request(
                prompt=prompt,
                suffix=body.suffix,
                logprobs=body.logprobs,
                prompt_logprobs=scored,
                **shared,
            )
            for prompt in prompts
        ]
        self._body, self._vocabulary = body, runtime.model_info.vocabulary
        self._writers: list[_Writer] = []

    def begin(self, stream: Stream) -> Iterator[bytes]:
        for request, plan in zip(self.requests, stream.plans, strict=True):
            given = request.prompt
            text = given if isinstance(given, str) else self._vocabulary.decode(plan.prompt)
            first = self._vocabulary.describe(plan.prompt[0], 0.0)
            for _ in range(plan.n):
                self._writers.append(_Writer(len(self._writers), text, first, self._body))
        if len(self._writers) > 1:  # clients expect choices to first appear in order
            for index in range(len(self._writers)):
                yield self._empty(index)

    def events(self, event: Delta | Done) -> Iterator[bytes]:
        if isinstance(event, Done):
            yield from self.ending(event.usage)
            return
        choice = self._writers[event.choice].write(event)
        if event.finish_reason:
            self.finished.add(event.choice)
        if choice["text"] or choice["logprobs"] or event.finish_reason:
            yield self.chunk(choice)

    def keep_alive(self, replayable: bool) -> bytes:
        return self._empty(self.unfinished)

    def _empty(self, index: int) -> bytes:
        return self.chunk({"index": index, "text": "", "logprobs": None, "finish_reason": None})

    def whole(self, result: Result) -> Any:
        pairs = zip(self._writers, result.choices, strict=True)
        return self.reply([writer.write(choice) for writer, choice in pairs], result.usage)


class _Writer:
    """Words one choice, at once or piece by piece. Offsets count from the start of the prompt."""

    def __init__(self, index: int, prompt: str, first: TokenLogprob, body: _CompletionBody) -> None:
        self._index, self._prompt, self._first = index, prompt, first
        self._echo, self._with_logprobs = body.echo, body.logprobs is not None
        self._offset = len(prompt)
        self._decoder = utf8_decoder()

    def write(self, part: Delta | Choice) -> dict[str, Any]:
        echo, self._echo = self._echo, False
        return {
            "index": self._index,
            "text": self._prompt * echo + part.text,
            "logprobs": self._logprobs(part, echo) if self._with_logprobs else None,
            "finish_reason": part.finish_reason,
        }

    def _logprobs(self, part: Delta | Choice, echo: bool) -> dict[str, Any]:
        echoed = [self._first, *part.prompt_logprobs] * echo
        offsets = self._prompt_offsets(echoed)
        for entry in part.logprobs:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(entry.bytes))
        entries = [*echoed, *part.logprobs]
        scored = entries[echo:]  # nothing comes before a prompt's first token
        return {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [None] * echo + [entry.logprob for entry in scored],
            "top_logprobs": [None] * echo
            + [{other.text: other.logprob for other in (*entry.top, entry)} for entry in scored],
            "text_offset": offsets,
        }

    def _prompt_offsets(self, entries: list[TokenLogprob]) -> list[int]:
        """A tokenizer may add a BOS or a space that the prompt lacks, and those take no room."""
        decoder = utf8_decoder()
        offsets, at = [], 0
        for entry in entries:
            offsets.append(at)
            text = decoder.decode(entry.bytes) if entry.bytes else entry.text
            if not self._prompt.startswith(text, at):
                text = text.removeprefix(" ") if entry.bytes else ""
            at = min(at + len(text), len(self._prompt))
        return offsets
