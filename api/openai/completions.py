"""`/v1/completions`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from stepfuse.actors.chat.filters import utf8_decoder
from stepfuse.actors.output import Output
from stepfuse.actors.stream import Stream
from stepfuse.actors.types import Done, Request, TokenLogprob, Usage
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.api.http.encoding import Event
from stepfuse.api.http.targets import Target
from stepfuse.api.openai.envelope import Envelope
from stepfuse.api.openai.fields import Body, decode
from stepfuse.config.errors import loggable_refusal


class _CompletionBody(Body, kw_only=True):
    prompt: str | list[Any]
    suffix: str | None = None
    echo: bool = False
    logprobs: int | None = None


class CompletionExchange(Envelope):
    def __init__(self, raw: bytes, request_id: str, target: Target) -> None:
        body, shared = decode(raw, _CompletionBody)
        super().__init__(body, f"cmpl-{request_id}", target, ("text_completion", "text_completion"))
        prompts: Any = body.prompt
        if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
            prompts = [prompts]
        if len(prompts) > (limit := target.limits.queue):
            raise loggable_refusal(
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
        self._body = body
        self._writers: list[_Writer] = []

    def begin(self, stream: Stream) -> Iterator[Event]:
        for request, plan in zip(self.requests, stream.plans, strict=True):
            prompt = _Prompt(request.prompt, plan.prompt, self.vocabulary)
            self._writers += (_Writer(prompt, self.vocabulary, self._body) for _ in range(plan.n))
        if len(self._writers) > 1:  # clients expect choices to first appear in order
            for index in range(len(self._writers)):
                yield self._empty(index)

    def events(self, event: Output | Done) -> Iterator[Event]:
        if isinstance(event, Done):
            yield from self.ending(event.usage)
            return
        choice = self._writers[event.choice].write(event)
        if event.finish_reason:
            self.finished.add(event.choice)
        if choice["text"] or choice["logprobs"] or event.finish_reason:
            yield self.chunk(choice)

    def keep_alive(self, replayable: bool) -> Event:
        return self._empty(self.unfinished)

    def _empty(self, index: int) -> Event:
        return self.chunk({"index": index, "text": "", "logprobs": None, "finish_reason": None})

    def whole(self, choices: Iterator[Output], usage: Usage) -> Any:
        return self.reply((self._writers[own.choice].write(own) for own in choices), usage)


class _Prompt:
    """One prompt, for all of its choices."""

    def __init__(self, given: object, tokens: tuple[int, ...], vocabulary: Vocabulary) -> None:
        self.tokens, self._given, self._vocabulary = tokens, given, vocabulary

    def text(self) -> str:
        return self._given if isinstance(self._given, str) else self._vocabulary.decode(self.tokens)

    @cached_property
    def length(self) -> int:
        return len(self.text())

    def offsets(self) -> Iterator[int]:
        """A tokenizer may add a BOS or a space that the prompt lacks, and those take no room."""
        prompt, decoder, at = self.text(), utf8_decoder(), 0
        for token in self.tokens:
            yield at
            entry = self._vocabulary.describe(token, 0.0)
            text = decoder.decode(entry.bytes) if entry.bytes else entry.text
            if not prompt.startswith(text, at):
                text = text.removeprefix(" ") if entry.bytes else ""
            at = min(at + len(text), len(prompt))


class _Writer:
    """Words one choice, at once or piece by piece. Offsets count from the start of the prompt."""

    def __init__(self, prompt: _Prompt, vocabulary: Vocabulary, body: _CompletionBody) -> None:
        self._prompt, self._vocabulary = prompt, vocabulary
        self._echo, self._with_logprobs = body.echo, body.logprobs is not None
        self._written = 0
        self._decoder = utf8_decoder()

    def write(self, part: Output) -> dict[str, Any]:
        echo, self._echo = self._echo, False
        return {
            "index": part.choice,
            "text": self._prompt.text() + part.text if echo else part.text,
            "logprobs": self._logprobs(part, echo) if self._with_logprobs else None,
            "finish_reason": part.finish_reason,
        }

    def _logprobs(self, part: Output, echo: bool) -> dict[str, Any]:
        """Each list is made only as it is written, since a long prompt's are very large."""
        describe, offsets = self._vocabulary.describe, []
        for token in part.logprobs.tokens():
            offsets.append(self._prompt.length + self._written)
            self._written += len(self._decoder.decode(self._vocabulary.bytes[token]))
        tokens = chain(self._prompt.tokens if echo else (), part.logprobs.tokens())
        unscored = [None] * echo  # nothing comes before a prompt's first token
        values = chain(unscored, part.prompt_logprobs.values(), part.logprobs.values())
        tops = (_top(describe(*each)) for each in chain(part.prompt_logprobs, part.logprobs))
        return {
            "tokens": (describe(token, 0.0).text for token in tokens),
            "token_logprobs": values,
            "top_logprobs": chain(unscored, tops),
            "text_offset": chain(self._prompt.offsets() if echo else (), offsets),
        }


def _top(entry: TokenLogprob) -> dict[str, float]:
    return {other.text: other.logprob for other in (*entry.top, entry)}
