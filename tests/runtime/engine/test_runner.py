"""A runner returns hidden states, and the output head turns the last of them into logits."""

from array import array

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model

from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.engine.input_batch import NO_SETTINGS, Span
from support.engines import driving
from support.models import tokens_for


def stock_states(folder, tokens):
    """The final hidden states, and the logits."""
    model, seen = load_model(folder)[0], []
    trunk = getattr(model, "language_model", model).model
    stock = type(trunk)

    def noting(*given, **named):
        seen.append(stock.__call__(*given, **named))
        return seen[-1]

    trunk.__class__ = type("Noting", (stock,), {"__call__": noting})
    logits = model(mx.array([tokens]))
    return [np.array(each[0]) for each in (*seen, logits)]


@pytest.mark.parametrize("kind", ["hybrid", "gemma2", "own caches"], ids=["fused", "stock", "own"])
def test_hidden_states_equal_the_stock_models(tiny, kind):
    prompts = [tokens_for(0, 7), tokens_for(1, 12)]
    with driving(tiny(kind)) as driver:
        runner, spans = driver.engine.target.runner, []
        for prompt in prompts:
            sequence = Sequence(runner.stores, "", array("i", prompt))
            runner.batch.add(sequence, NO_SETTINGS)
            assert driver.engine.memory.reserve(sequence, len(prompt))
            spans.append(Span(sequence, len(prompt), 3))
        states = runner.run(spans, mx.array(prompts[0] + prompts[1])).states
        got = [np.array(each) for each in (states, runner.logits(states))]
    wants = zip(*(stock_states(tiny(kind), prompt) for prompt in prompts), strict=True)
    for own, want in zip(got, wants, strict=True):
        np.testing.assert_allclose(own, np.concatenate([w[-3:] for w in want]), atol=2e-3)
