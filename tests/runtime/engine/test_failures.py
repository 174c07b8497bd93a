"""Whatever goes wrong in a round fails the row at fault alone, and leaves no row unanswered."""

import weakref
from unittest import mock

import mlx.core as mx
import pytest

from stepfuse.runtime.cache.manager import KVCacheManager
from stepfuse.runtime.engine.loop import EngineLoop
from stepfuse.runtime.engine.messages import Failure, Outcome
from stepfuse.runtime.engine.runner import ModelRunner
from stepfuse.runtime.models.packed import PackedForward
from support.engines import LAYOUTS, PAGED, PORTABLE, driving
from support.models import stock_greedy, tokens_for

POISON = 1
PROMPT, EARLIER = ([t for t in tokens_for(at, 60) if t != POISON] for at in (0, 1))


def poison(driver):
    """Gives one token a NaN embedding, as an overflow would, so its row's KV is NaN too."""
    network = driver.engine.target.runner.forward._network
    look_up = network._embedding
    network._embedding = lambda ids: mx.where((ids == POISON)[:, None], mx.nan, look_up(ids))


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("prompt", [[POISON], [POISON, 5, 6]], ids=["together", "in turn"])
def test_a_forward_that_raises_fails_only_the_row_at_fault(tiny, monkeypatch, prompt, ahead):
    build = PackedForward.build

    def failing(self, batch, tokens):
        if any(POISON in sequence.tokens[:1] for sequence in batch.sequences):
            raise RuntimeError("out of memory")
        return build(self, batch, tokens)

    with driving(tiny(), {"composition.prefill_tail_split": False}) as driver:
        monkeypatch.setattr(PackedForward, "build", failing)
        good = driver.open(len(PROMPT))
        first = driver.ask(good, PROMPT).tokens
        driver.send(good, first, ahead=ahead)
        bad = driver.start(prompt)
        answers = driver.settle()
        assert answers[bad] == Failure("the forward failed: out of memory")
        assert [*first, *answers[good].tokens] == stock_greedy(tiny(), PROMPT, 2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_nan_fails_its_row_and_keeps_all_other_kv(tiny, kind, layout):
    folder = tiny(kind, tie_word_embeddings=False)
    with driving(folder, layout | {"composition.compiled_decode": False}) as driver:
        poison(driver)
        earlier = driver.generate(EARLIER, 3)
        good, tokens = driver.open(len(PROMPT)), []
        driver.send(good, PROMPT, steps=12)
        bad = driver.start([5, 6, 7, POISON, 8, 9], ahead=True)
        before, failures = driver.stats.forward_tokens, {}
        while len(tokens) < 12:
            answers = driver.tick()
            tokens += answers.pop(good).tokens if good in answers else ()
            failures |= answers
        assert failures == {bad: Failure("the forward failed: the model's logits are NaN")}
        assert tokens == stock_greedy(folder, PROMPT, 12)
        assert driver.stats.forward_tokens - before < len(PROMPT) + 12 + 16, "KV was computed again"
        driver.close(bad)
        # The next row takes the blocks that had the NaN, and must not meet it.
        before = driver.stats.forward_tokens
        assert driver.generate([5], 1) == stock_greedy(folder, [5], 1)
        assert driver.stats.forward_tokens == before + 1
        assert (driver.generate(EARLIER, 3), driver.last.cached) == (earlier, len(EARLIER) - 1)


@pytest.mark.parametrize("layout", [{}, PORTABLE], ids=["unpaged", "portable"])
def test_nan_that_a_cancelled_row_left_behind_fails_nobody(tiny, layout):
    folder = tiny(tie_word_embeddings=False)
    with driving(folder, layout | {"memory.prefix_cache": False}) as driver:
        poison(driver)
        driver.ask(driver.open(len(PROMPT)), PROMPT)  # it keeps the slab alive
        bad = driver.start([5, 6, 7, POISON, 8, 9])
        assert not driver.tick()  # all but its last token are in the KV
        driver.close(bad)
        assert driver.generate([5], 3) == stock_greedy(folder, [5], 3)


@pytest.mark.parametrize(
    ("owner", "method"), [(ModelRunner, "rewind"), (KVCacheManager, "publish")]
)
@pytest.mark.parametrize("steps", [1, 3])
def test_an_exception_after_sampling_leaves_no_row_unanswered(
    tiny, monkeypatch, owner, method, steps
):
    def once(*_):
        monkeypatch.undo()
        raise RuntimeError("broken")

    prompts = [tokens_for(at, 5) for at in range(3)]
    with driving(tiny("gemma3"), PAGED) as driver:
        monkeypatch.setattr(owner, method, once)
        rows = {driver.open(len(prompt)): [] for prompt in prompts}
        for row, prompt in zip(rows, prompts, strict=True):
            driver.send(row, prompt, steps=steps)
        for _ in range(30):
            for row, answer in driver.tick().items():
                assert isinstance(answer, Outcome)
                rows[row] += answer.tokens
        assert getattr(owner, method) is not once
    assert list(rows.values()) == [stock_greedy(tiny("gemma3"), each, steps) for each in prompts]


def test_an_error_that_ends_the_loop_carries_no_array_to_the_event_loop():
    posted, arrays = [], []

    def run_round(messages):
        array = mx.zeros(3)
        arrays.append(weakref.ref(array))
        raise RuntimeError("lost the device")

    loop = EngineLoop(posted.append)
    loop.add("", mock.Mock(run_round=run_round))
    loop.run_round()
    assert [str(error) for error in posted] == ["lost the device"]
    assert arrays[0]() is None
