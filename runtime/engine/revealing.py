"""Which of a block's masked positions a denoising step reveals. No MLX here."""

from collections.abc import Sequence
from itertools import takewhile
from math import exp

from stepfuse.runtime.engine.messages import Block


def revealed(block: Block, logprobs: Sequence[float]) -> list[int]:
    """Indices into `block.masked`, in order. `logprobs` are those of each one's sample."""
    indices = list(range(len(logprobs)))
    order = indices if block.in_order else sorted(indices, key=lambda at: -logprobs[at])
    sure = takewhile(lambda at: exp(logprobs[at]) > block.threshold, order[block.least :])
    return sorted([*order[: block.least], *sure])
