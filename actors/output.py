"""Turns a choice's committed tokens into outputs, once their text can be sent."""

from collections.abc import Iterable

from msgspec import Struct

from stepfuse.actors.chat.parser import Parsed
from stepfuse.actors.plan import Plan
from stepfuse.actors.types import Delta, FinishReason, TokenLogprob, ToolCall
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.runtime.sampling.types import NO_LOGPROBS, Logprob
from stepfuse.runtime.sampling.types import Logprobs as Logprobs  # for the protocols


class Output(Struct, frozen=True, gc=False):
    """A `Delta` as the runtime holds it, with its logprobs in arrays."""

    choice: int
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: tuple[int, ...] = ()
    sources: tuple[str, ...] = ()
    logprobs: Logprobs = NO_LOGPROBS
    prompt_logprobs: Logprobs = NO_LOGPROBS
    finish_reason: FinishReason | None = None
    stop: str | None = None

    @property
    def size(self) -> int:
        """About how many bytes it takes."""
        scored = len(self.logprobs.ids) + len(self.prompt_logprobs.ids)
        return 256 + 48 * len(self.tokens) + (scored and 320 + 12 * scored)

    def delta(self, vocabulary: Vocabulary) -> Delta:
        def described(logprobs: Logprobs) -> tuple[TokenLogprob, ...]:
            return tuple(vocabulary.describe(*each) for each in logprobs) if logprobs else ()

        return Delta(
            choice=self.choice,
            text=self.text,
            reasoning=self.reasoning,
            tool_calls=self.tool_calls,
            tokens=self.tokens,
            logprobs=described(self.logprobs),
            prompt_logprobs=described(self.prompt_logprobs),
            finish_reason=self.finish_reason,
            stop=self.stop,
            sources=self.sources,
        )


class OutputProcessor:
    """Groups tokens into outputs. If logprobs are wanted, a forced token waits to be scored."""

    def __init__(self, index: int, plan: Plan, one_token_deltas: bool) -> None:
        """With `one_token_deltas`, each has one token or the ending, however the tokens came."""
        self._index, self._one_token_deltas = index, one_token_deltas
        self._with_logprobs = plan.sampling.logprobs is not None
        self._unscored_prompt = len(plan.prompt) - 1 if plan.score_prompt else 0
        self._tokens: list[tuple[int, Parsed, str]] = []
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs = NO_LOGPROBS

    @property
    def unscored(self) -> int:
        """How many of the row's last tokens still need their logprobs."""
        waiting = len(self._tokens) - len(self._logprobs) if self._with_logprobs else 0
        return self._unscored_prompt + waiting

    def add(self, token: int, texts: Parsed, logprob: Logprob | None, source: str) -> None:
        self._tokens.append((token, texts, source))
        self._logprobs += [logprob] if logprob else []

    def score(self, logprobs: Logprobs) -> None:
        if self._unscored_prompt:
            self._prompt_logprobs, logprobs = logprobs.split(self._unscored_prompt)
        self._logprobs += logprobs
        self._unscored_prompt = 0

    def take(self) -> list[Output]:
        if len(self._tokens) == 1 and not self._with_logprobs:  # the usual case, kept cheap
            token, (reasoning, text, calls), source = self._tokens.pop()
            pieces = joined_calls(calls) if calls else ()
            return [Output(self._index, text, reasoning, pieces, (token,), (source,))]
        ready = len(self._logprobs) if self._with_logprobs else len(self._tokens)
        sizes = [1] * ready if self._one_token_deltas or not ready else [ready]
        return [self._output(size, ("", "", [])) for size in sizes]

    def last(self, rest: Parsed, finish: FinishReason, stop: str | None) -> list[Output]:
        singles = self.take() if self._one_token_deltas else []
        return [*singles, self._output(len(self._tokens), rest, finish, stop)]

    def _output(
        self, count: int, rest: Parsed, finish: FinishReason | None = None, stop: str | None = None
    ) -> Output:
        sent = self._tokens[:count]
        reasoning, content, calls = zip(*(texts for _, texts, _ in sent), rest, strict=True)
        output = Output(
            choice=self._index,
            text="".join(content),
            reasoning="".join(reasoning),
            tool_calls=joined_calls(call for some in calls for call in some),
            tokens=tuple(token for token, _, _ in sent),
            sources=tuple(source for _, _, source in sent),
            logprobs=Logprobs(self._logprobs[:count]) if self._logprobs else NO_LOGPROBS,
            prompt_logprobs=self._prompt_logprobs,
            finish_reason=finish,
            stop=stop,
        )
        del self._tokens[:count], self._logprobs[:count]
        self._prompt_logprobs = NO_LOGPROBS
        return output


def joined(choice: int, outputs: Iterable[Output]) -> Output:
    """All of a choice's outputs as one, without their sources."""
    texts, thoughts, last = [], [], Output(choice)
    calls: list[ToolCall] = []
    tokens: list[int] = []
    logprobs, prompt_logprobs = Logprobs(), NO_LOGPROBS
    for last in outputs:
        texts.append(last.text)
        thoughts.append(last.reasoning)
        calls += last.tool_calls
        tokens += last.tokens
        logprobs.extend(last.logprobs)
        prompt_logprobs = prompt_logprobs or last.prompt_logprobs  # only the first has any
    return Output(
        choice=choice,
        text="".join(texts),
        reasoning="".join(thoughts),
        tool_calls=joined_calls(calls),
        tokens=tuple(tokens),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        finish_reason=last.finish_reason,
        stop=last.stop,
    )


def joined_calls(pieces: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    by_index: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return tuple(
        ToolCall(index, own[0].id, own[0].name, "".join(piece.arguments for piece in own))
        for index, own in by_index.items()
    )
