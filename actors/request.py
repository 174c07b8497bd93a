"""The request actor: owns one choice's tokens, grammar state and text, and drives its row."""

from collections import Counter
from collections.abc import Awaitable, Callable

from stepfuse.actors.batch import RowChannel
from stepfuse.actors.grammar.cursor import Cursor
from stepfuse.actors.planning import Plan
from stepfuse.actors.text.reply import ReplyText
from stepfuse.actors.text.vocabulary import Vocabulary
from stepfuse.actors.types import Delta, FinishReason
from stepfuse.runtime.steps import Logprob, Step


class RequestActor:
    def __init__(
        self, plan: Plan, choice: int, vocabulary: Vocabulary, grammar: Cursor | None
    ) -> None:
        self.usage: Counter[str] = Counter()
        self._plan, self._choice, self._vocabulary, self._grammar = (
            plan,
            choice,
            vocabulary,
            grammar,
        )
        self._text = ReplyText(plan.stops, plan.drop_leading_space)
        self._left = plan.max_tokens
        self._finish: FinishReason | None = None if plan.max_tokens else "length"
        self._unsent: list[tuple[int, str, Logprob | None]] = []

    async def run(self, row: RowChannel, emit: Callable[[Delta], Awaitable[None]]) -> None:
        known = self._plan.prompt
        score = len(known) - 1 if self._plan.score_prompt else 0
        while True:
            masks = (await self._grammar.mask(),) if self._grammar else ()
            outcome = await row.ask(
                Step(known=known, masks=masks, score=score, ahead=self._left > 1)
            )
            self.usage["steps"] += 1
            self.usage["cached_tokens"] = outcome.cached
            for at, token in enumerate(outcome.tokens):
                if not self._finish:
                    self._commit(token, outcome.logprobs[at] if outcome.logprobs else None)
            if self._finish:
                row.close()  # before a slow reader can keep it
            await emit(self._delta(outcome.known_logprobs))
            if self._finish:
                return
            known, score = outcome.tokens[-1:], 0

    def _commit(self, token: int, logprob: Logprob | None) -> None:
        """The one path for every token, wherever it came from: grammar, stop, count, emit."""
        self._left -= 1
        self.usage["completion_tokens"] += 1
        if token in self._plan.eos:
            self._finish = "stop"
            return
        if self._grammar:
            self._grammar.advance(token)
        self._unsent.append((token, self._text.feed(self._vocabulary.bytes[token]), logprob))
        if self._text.stopped or (self._grammar and self._grammar.complete):
            self._finish = "stop"
        elif not self._left:
            self._finish = "length"

    def _delta(self, prompt_logprobs: tuple[Logprob, ...]) -> Delta:
        unsent, self._unsent = self._unsent, []
        describe = self._vocabulary.describe
        return Delta(
            choice=self._choice,
            text="".join(text for _, text, _ in unsent)
            + (self._text.flush() if self._finish else ""),
            tokens=tuple(token for token, *_ in unsent),
            logprobs=tuple(describe(*logprob) for *_, logprob in unsent if logprob),
            prompt_logprobs=tuple(describe(*logprob) for logprob in prompt_logprobs),
            finish_reason=self._finish,
        )
