"""Recurrent state: taking tokens back, sharing it, and counting it."""

import pytest

from support.engines import LAYOUTS, active_memory, driving
from support.models import VOCABULARY, stock_greedy, tokens_for

pytestmark = pytest.mark.usefixtures("short_hits")
PROMPT = tokens_for(0, 40)


@pytest.mark.parametrize("kind", ["hybrid", "mamba2", "short convolution"])
def test_a_rejection_at_any_position_takes_no_second_pass(tiny, kind):
    want = stock_greedy(tiny(kind), PROMPT, 50)
    with driving(tiny(kind), {"composition.draft.model": tiny(kind)}) as driver:
        row = driver.start(PROMPT)
        got = list(driver.settle()[row].tokens)
        before, copied = driver.stats.forward_tokens, None
        for accepted in (0, 1, 2, 3, 0, 0, 0, 1, 2, 2, 2, 2, 3, 1):
            driver.draft(row, got[-1:], 3)
            proposed = list(driver.settle()[row].tokens)
            copied = copied or driver.engine.memory.budget.copied
            assert proposed == want[len(got) : len(got) + 3]
            proposed[accepted:] = [(token + 1) % VOCABULARY for token in proposed[accepted:]]
            outcome = driver.ask(row, got[-1:], proposed=tuple(proposed))
            got += outcome.tokens
            assert (outcome.rejected_at, outcome.target_length) == (accepted, 39 + len(got))
        assert got == want[: len(got)]
        assert driver.stats.forward_tokens - before == 14 * 4
        assert driver.engine.drafter.totals["forward_tokens"] <= len(PROMPT) + 14 * 4
        assert driver.engine.memory.budget.copied == copied, "no state was saved"
        assert "more than 16 proposals" in driver.ask(row, got[-1:], proposed=(7,) * 17).reason


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prompt_that_branches_hits_once_the_branch_has_been_seen(tiny, layout):
    folder, hits = tiny("hybrid"), []
    with driving(folder, layout) as driver:
        for seed in range(3):
            prompt = tokens_for(9, 70) + tokens_for(seed, 45)
            assert driver.generate(prompt, 4, ahead=True) == stock_greedy(folder, prompt, 4)
            hits.append(driver.last.cached)
        longer = prompt + stock_greedy(folder, prompt, 4) + PROMPT
        assert driver.generate(longer, 4) == stock_greedy(folder, longer, 4)
        assert [*hits, driver.last.cached] == [0, 0, 70, len(prompt) + 3]


def test_rows_that_arrive_together_compute_their_shared_prefix_once(tiny):
    prompts = [tokens_for(9, 70) + tokens_for(seed, 45) for seed in range(4)]
    with driving(tiny("hybrid")) as driver:
        rows, answers = [driver.start(prompt) for prompt in prompts], driver.settle()
        assert driver.stats.forward_tokens == 70 + 4 * 45
    for row, prompt in zip(rows, prompts, strict=True):
        assert list(answers[row].tokens) == stock_greedy(tiny("hybrid"), prompt, 1)


def test_a_state_comes_back_from_the_disk(tiny, tmp_path):
    folder, settings = tiny("hybrid"), {"memory.prefix_cache_dir": tmp_path}
    with driving(folder, settings) as driver:
        longer = PROMPT + driver.generate(PROMPT, 6) + PROMPT
    with driving(folder, settings) as driver:
        for prompt, cached in ((longer, 45), (PROMPT, 39), (longer[:42] + PROMPT, 39)):
            assert driver.generate(prompt, 4) == stock_greedy(folder, prompt, 4)
            assert driver.last.cached == cached


def test_cached_states_take_no_memory_beyond_the_budget(tiny):
    folder, budget = tiny("hybrid", linear_key_head_dim=256, linear_value_head_dim=128), 12 * 2**20
    with driving(folder, {"memory.kv_budget": budget}) as driver:
        before = active_memory()
        for turn in range(3):
            rows = [driver.start(tokens_for(8 * turn + at, 9)) for at in range(8)]
            for row, outcome in driver.settle().items():
                driver.send(row, outcome.tokens)
            driver.settle()
            driver.close(*rows)
            driver.tick()
            assert driver.stats.cached_prefixes
            assert active_memory() - before < driver.stats.kv_bytes + 2**19


@pytest.mark.parametrize(
    ("name", "floats"),
    [("latent", 2 * (64 + 64)), ("shared layers", 2 * 2 * 2 * 64)],
)
def test_latent_and_shared_layers_keep_no_more_than_they_need(tiny, name, floats):
    with driving(tiny(name), {"composition.paged_kv.block_size": 16}) as driver:
        stores = driver.engine.target.runner.stores
        assert sum(store.bytes_for(256) for store in stores) == 256 * 4 * floats
