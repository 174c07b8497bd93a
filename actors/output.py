"""Turns a choice's committed tokens into deltas, once their text can be sent."""

from collections.abc import Iterable, Sequence

from stepfuse.actors.chat.parser import Parsed
from stepfuse.actors.plan import Plan
from stepfuse.actors.types import Delta, FinishReason, ToolCall
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.runtime.sampling.types import Logprob


class OutputProcessor:
    """Groups tokens into deltas. If logprobs are wanted, a forced token waits to be scored."""

    def __init__(
        self, index: int, plan: Plan, vocabulary: Vocabulary, one_token_deltas: bool
    ) -> None:
        """With `one_token_deltas`, a delta has one token or the ending, however the tokens came."""
        self._index, self._vocabulary, self._one_token_deltas = index, vocabulary, one_token_deltas
        self._with_logprobs = plan.sampling.logprobs is not None
        self._unscored_prompt = len(plan.prompt) - 1 if plan.score_prompt else 0
        self._tokens: list[tuple[int, Parsed, str]] = []
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: Sequence[Logprob] = ()

    @property
    def unscored(self) -> int:
        """How many of the row's last tokens still need their logprobs."""
        waiting = len(self._tokens) - len(self._logprobs) if self._with_logprobs else 0
        return self._unscored_prompt + waiting

    def add(self, token: int, texts: Parsed, logprob: Logprob | None, source: str) -> None:
        self._tokens.append((token, texts, source))
        self._logprobs += [logprob] if logprob else []

    def score(self, logprobs: Sequence[Logprob]) -> None:
        if self._unscored_prompt:
            self._prompt_logprobs = logprobs[: self._unscored_prompt]
        self._logprobs += logprobs[self._unscored_prompt :]
        self._unscored_prompt = 0

    def take(self) -> list[Delta]:
        if len(self._tokens) == 1 and not self._with_logprobs:  # the usual case, kept cheap
            token, (reasoning, text, calls), source = self._tokens.pop()
            delta = Delta(
                choice=self._index,
                text=text,
                reasoning=reasoning,
                tool_calls=joined_calls(calls) if calls else (),
                tokens=(token,),
                sources=(source,),
            )
            return [delta]
        ready = len(self._logprobs) if self._with_logprobs else len(self._tokens)
        sizes = [1] * ready if self._one_token_deltas or not ready else [ready]
        return [self._delta(size, ("", "", [])) for size in sizes]

    def last(self, rest: Parsed, finish: FinishReason, stop: str | None) -> list[Delta]:
        singles = self.take() if self._one_token_deltas else []
        return [*singles, self._delta(len(self._tokens), rest, finish, stop)]

    def _delta(
        self, count: int, rest: Parsed, finish: FinishReason | None = None, stop: str | None = None
    ) -> Delta:
        sent, describe = self._tokens[:count], self._vocabulary.describe
        reasoning, content, calls = zip(*(texts for _, texts, _ in sent), rest, strict=True)
        delta = Delta(
            choice=self._index,
            text="".join(content),
            reasoning="".join(reasoning),
            tool_calls=joined_calls(call for some in calls for call in some),
            tokens=tuple(token for token, _, _ in sent),
            sources=tuple(source for _, _, source in sent),
            logprobs=tuple(describe(*logprob) for logprob in self._logprobs[:count]),
            prompt_logprobs=tuple(describe(*logprob) for logprob in self._prompt_logprobs),
            finish_reason=finish,
            stop=stop,
        )
        del self._tokens[:count], self._logprobs[:count]
        self._prompt_logprobs = ()
        return delta


def joined_calls(pieces: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    by_index: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return tuple(
        ToolCall(index, own[0].id, own[0].name, "".join(piece.arguments for piece in own))
        for index, own in by_index.items()
    )
