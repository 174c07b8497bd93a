"""Penalties that are kept token by token equal those counted from the whole context."""

from array import array

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.engine.input_batch import Draw, InputBatch
from stepfuse.runtime.engine.messages import Open
from stepfuse.runtime.sampling.types import Sampling

SAMPLING = Sampling(
    repetition_penalty=1.3, presence_penalty=0.3, frequency_penalty=0.7, logit_bias={2: 1.1, 99: -4}
)
tokens = st.lists(st.integers(-1, 90), max_size=60)


def counted(context, prompt_length):
    changes = {token: (1.0, bias) for token, bias in SAMPLING.logit_bias.items()}
    for token in set(context) - {-1}:
        count = context[prompt_length:].count(token)
        changes[token] = (1.3, SAMPLING.logit_bias.get(token, 0) - (count and 0.3 + count * 0.7))
    return {token: tuple(np.float32(change)) for token, change in changes.items()}


@given(st.integers(0, 30), st.lists(st.tuples(tokens, tokens, tokens), max_size=4))
def test_tokens_that_are_taken_back_leave_no_trace(prompt_length, steps):
    batch, sequence, settled = InputBatch(0, Budget(0)), Sequence([], ""), []
    opening = Open(sampling=SAMPLING, seed=0, choice=0, prompt_length=prompt_length, request=0)
    batch.add(sequence, opening)
    for known, drafted, proposed in steps:
        settled += known
        sequence.tokens, sequence.unsettled_from = array("i", settled + drafted), len(settled)
        draws = [
            Draw(sequence, tuple(proposed[:at]), None) for at in range(0, len(proposed) + 1, 3)
        ]
        adjustments = batch.sampling_batch(draws).adjustments
        for at, draw in enumerate(draws):
            ids, changes = adjustments[at]
            want = counted([*sequence.tokens, *draw.uncommitted], prompt_length)
            assert dict(zip(ids.tolist(), map(tuple, changes), strict=True)) == want
