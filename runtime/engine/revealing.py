"""Picks the masked positions that a denoising step reveals. No MLX here."""

from collections.abc import Sequence
from itertools import takewhile
from math import exp

from stepfuse.runtime.engine.messages import MaskedSpan


def revealed(masked_span: MaskedSpan, logprobs: Sequence[float]) -> list[int]:
    """Indices into `masked_span.masked`, in order. `logprobs` are those of each one's sample."""
    indices = list(range(len(logprobs)))
    order = indices if masked_span.in_order else sorted(indices, key=lambda at: -logprobs[at])
    sure = takewhile(
        lambda at: exp(logprobs[at]) > masked_span.threshold, order[masked_span.least :]
    )
    return sorted([*order[: masked_span.least], *sure])
