"""Prefix reuse and the memory budget, on real tensors. Neither may change an answer."""

import mlx.core as mx
import pytest

from stepfuse import ConfigError
from stepfuse.runtime.cache.tensors import PoolTensors
from support.engines import LAYOUTS, ON_CUDA, PAGED, PORTABLE, active_memory, driving, is_paged
from support.models import stock_greedy, tokens_for

TOKEN_BYTES = 2 * 2 * 2 * 64 * 4  # layers, keys and values, heads, dimensions, float32

by_layout = pytest.mark.parametrize("layout", LAYOUTS)


@by_layout
def test_the_next_turn_reuses_all_up_to_the_first_different_token(tiny, layout):
    prompt = tokens_for(0, 45)
    with driving(tiny(), layout) as driver:
        reply = driver.generate(prompt, 10, ahead=True)
        assert driver.last.cached == 0
        for turn, cached in [
            (prompt + reply + [7, 8], 54),  # the reply's last token never entered the KV
            (prompt + reply[:4] + [1, 9], 49),
            ([*prompt[:37], 1], 37),
            (prompt, 44),
        ]:
            assert driver.generate(turn, 5) == stock_greedy(tiny(), turn, 5)
            assert driver.last.cached == cached
        driver.generate(prompt, 1, scope="another")
        assert driver.last.cached == 0


@by_layout
def test_a_hit_stops_before_the_first_scored_token(tiny, layout):
    prompt = tokens_for(0, 60)
    with driving(tiny(), layout) as driver:
        cold = driver.ask(driver.open(60, logprobs=0), prompt, score=59)
        warm = driver.ask(driver.open(60, logprobs=0), prompt, score=10)
        assert warm.cached == 49
        want = [entry.logprob for entry in cold.known_logprobs][-10:]
        assert [entry.logprob for entry in warm.known_logprobs] == pytest.approx(want, abs=1e-4)


@by_layout
@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_rows_that_arrive_together_prefill_their_prefix_once(tiny, kind, layout):
    prompts = [tokens_for(0, 700) + [1 + row] * 5 for row in range(4)]
    with driving(tiny(kind), layout) as driver:
        rows = [driver.start(prompt) for prompt in prompts]
        answers = driver.settle()
        assert driver.stats.forward_tokens == 700 + 4 * 5
        for row, prompt in zip(rows, prompts, strict=True):
            assert list(answers[row].tokens) == stock_greedy(tiny(kind), prompt, 1)


def test_choices_share_their_prompts_pages(tiny):
    with driving(tiny(), PAGED | {"memory.kv_budget": 400 * TOKEN_BYTES}) as driver:
        rows = [driver.start(tokens_for(0, 250), request=0, choice=choice) for choice in range(8)]
        assert driver.settle().keys() == set(rows)
        assert (driver.stats.forward_tokens, driver.stats.preemptions) == (249 + 8, 0)


@by_layout
def test_a_cancelled_prefill_keeps_what_it_computed(tiny, layout):
    prompt = tokens_for(0, 2500)
    with driving(tiny(), layout) as driver:
        row = driver.start(prompt)
        assert not driver.tick()
        done = driver.stats.forward_tokens
        driver.close(row)
        driver.generate(prompt, 1)
        assert driver.last.cached == done > 0


@by_layout
def test_windows_fall_back_to_the_last_snapshot_before_the_match(tiny, layout):
    folder, prompt = tiny("gemma3"), tokens_for(0, 400)
    with driving(folder, layout) as driver:
        row = driver.open(400)
        driver.ask(row, prompt)
        reply = tokens_for(1, 500)
        driver.ask(row, reply)
        driver.close(row)
        for turn, cached in [
            (prompt + reply + [5], 900),
            (prompt + reply[:50] + [1], 400),
            ([*prompt[:40], 1], 0),
        ]:
            assert driver.generate(turn, 3) == stock_greedy(folder, turn, 3)
            assert driver.last.cached == cached


@by_layout
def test_the_least_recently_used_prefix_goes_first(tiny, layout):
    first, second, third = (tokens_for(seed, 250) for seed in range(3))
    budget = (
        (2.2 if is_paged(layout) else 3) * 256 * TOKEN_BYTES
    )  # unpaged, a running row is a copy
    with driving(tiny(), layout | {"memory.kv_budget": int(budget)}) as driver:
        cached = []
        for prompt in (first, second, first, third, first, second):
            driver.generate(prompt, 1)
            cached.append(driver.last.cached)
        assert cached == [0, 0, 249, 0, 249, 0]


@pytest.fixture(scope="module", params=["llama", "gemma3"])
def alone(request, tiny):
    """A kind of model, some prompts, and the tokens that each gets with memory to spare."""
    prompts = [tokens_for(seed, size) for seed, size in enumerate((230, 240, 500, 20, 250))]
    with driving(tiny(request.param)) as driver:
        replies = [driver.generate(prompt, 60, temperature=1.0) for prompt in prompts]
    return request.param, prompts, replies


@by_layout
def test_preempted_rows_continue_unchanged_and_nothing_starves(tiny, alone, layout):
    kind, prompts, want = alone
    paged = is_paged(layout)
    budget = ((520 if paged and kind == "llama" else 770) + 64 * paged) * TOKEN_BYTES
    with driving(tiny(kind), layout | {"memory.kv_budget": budget}) as driver:
        got = {driver.start(prompt, ahead=True, temperature=1.0): [] for prompt in prompts}
        for _ in range(400):
            for row, outcome in driver.tick().items():
                got[row] += outcome.tokens
                if len(got[row]) < 60:
                    driver.send(row, outcome.tokens, ahead=True)
                else:
                    driver.close(row)
        assert list(got.values()) == want
        if paged or not ON_CUDA:  # a GPU keeps these rows in one slab, where they take turns
            assert driver.stats.preemptions > 0


@by_layout
def test_a_paused_row_gives_up_its_memory(tiny, layout):
    first, second = tokens_for(0, 200), tokens_for(1, 200)
    with driving(tiny(), layout | {"memory.kv_budget": 256 * TOKEN_BYTES}) as driver:
        paused = driver.open(200)
        token = driver.ask(paused, first).tokens
        assert driver.generate(second, 2) == stock_greedy(tiny(), second, 2)
        assert [*token, *driver.ask(paused, token).tokens] == stock_greedy(tiny(), first, 2)


@by_layout
def test_memory_is_taken_as_needed_counted_truly_and_given_back(tiny, layout):
    with driving(tiny(), layout | {"memory.prefix_cache": False}) as driver:
        assert driver.stats.kv_bytes == 0
        before = active_memory()
        rows = [driver.start(tokens_for(seed, 600)) for seed in range(4)]
        driver.settle()
        assert 4 * 600 * TOKEN_BYTES <= driver.stats.kv_bytes <= 3 * 4 * 608 * TOKEN_BYTES
        assert active_memory() - before == pytest.approx(driver.stats.kv_bytes, rel=0.05)
        driver.close(*rows)
        driver.tick()
        assert driver.stats.kv_bytes == 0
        assert active_memory() - before < 100_000


@pytest.mark.skipif(ON_CUDA, reason="CUDA's kernels for this take long to compile")
def test_a_long_prompt_needs_no_quadratic_memory(tiny):
    with driving(tiny(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)) as driver:
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        driver.generate(tokens_for(0, 20_000), 1)
        one_head_of_scores = 20_000**2 * 4
        assert mx.get_peak_memory() - before < one_head_of_scores / 8


def test_the_budget_limits_the_context(tiny):
    with driving(tiny(), PAGED | {"memory.kv_budget": 100 * TOKEN_BYTES}) as driver:
        assert (driver.info.max_context, driver.info.context_is_budget) == (96, True)
        assert len(driver.generate(tokens_for(0, 90), 6, ahead=True)) == 6
    with (
        pytest.raises(ConfigError, match="kv_budget"),
        driving(tiny(), {"memory.kv_budget": "1kB"}),
    ):
        pass


def test_rows_that_start_together_grow_their_slab_once(tiny, monkeypatch):
    resize, sizes = PoolTensors.resize, []

    def noted(pool, keep, blocks, width):
        sizes.append(blocks)
        resize(pool, keep, blocks, width)

    with driving(tiny(), PORTABLE) as driver:
        monkeypatch.setattr(PoolTensors, "resize", noted)
        for seed in range(8):
            driver.start(tokens_for(seed, 12))
        assert len(driver.settle()) == 8
        assert sizes == [8]
