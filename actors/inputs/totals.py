"""Adds up what a request's prompts and choices would hold, and refuses one that is too large."""

from collections import Counter

from stepfuse.actors.limits import (
    MAX_BIASES,
    MAX_CHOICE_TOKENS,
    MAX_PROMPT_LOGPROBS,
    max_prompt_tokens,
)
from stepfuse.actors.plan import Plan
from stepfuse.actors.types import Caller
from stepfuse.config.errors import loggable_refusal
from stepfuse.config.settings import Limits

_REMEDY = "send fewer prompts or choices in a request"


class Totals:
    """One prompt that fits the context is never too many tokens."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._sums: Counter[str] = Counter()

    def add(self, plan: Plan, field: str) -> None:
        tokens, sums = len(plan.prompt) + len(plan.suffix), self._sums
        scored = tokens * (1 + (plan.sampling.logprobs or 0)) if plan.score_prompt else 0
        sums.update(
            tokens=tokens,
            choice_tokens=tokens * plan.n,
            logprobs=scored * plan.n,
            biases=len(plan.sampling.logit_bias) * plan.n,
        )
        check_tokens(sums["tokens"], self._context, field)
        if sums["choice_tokens"] > (most := max(MAX_CHOICE_TOKENS, self._context)):
            raise loggable_refusal(f"n: the prompts' tokens times n can be {most}; {_REMEDY}", "n")
        if sums["logprobs"] > MAX_PROMPT_LOGPROBS:
            problem = f"a request can have {MAX_PROMPT_LOGPROBS} of its prompts, with alternatives"
            raise loggable_refusal(f"logprobs: {problem}; ask for fewer, or {_REMEDY}", "logprobs")
        if sums["biases"] > MAX_BIASES:
            problem = f"its entries times the choices can be {MAX_BIASES}; {_REMEDY}"
            raise loggable_refusal(f"logit_bias: {problem}", "logit_bias")


def check_tokens(total: int, context: int, field: str) -> None:
    if total > (most := max_prompt_tokens(context)):
        raise loggable_refusal(f"{field}: a request's prompts can have {most} tokens in all", field)


def check_choices(count: int, field: str, limits: Limits, caller: Caller) -> None:
    """Refuses a request that no queue could ever hold, since a 429 would invite retries."""
    for name, limit in (("queue", limits.queue), ("queue_per_caller", caller.max_choices)):
        if limit and count > limit:
            unit = "choices" if field == "n" else "inputs"
            problem = f"{field}: a request can have {limit} {unit} (server.limits.{name})"
            raise loggable_refusal(problem, field)
