"""Who gets a place and a share of the prompt budget, and what a step costs the host."""

import sys
from collections import Counter, defaultdict
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepfuse.runtime.engine.costs import ChunkSizer, CostModel
from stepfuse.runtime.engine.messages import Open, Step
from stepfuse.runtime.engine.queue import FairQueue
from stepfuse.runtime.engine.rows import Row
from stepfuse.runtime.sampling.types import Sampling
from support.engines import PAGED, driving
from support.models import tokens_for

MIXED = {"composition.mixed_prefill": True, "composition.mixed_token_budget": 64}
LONG = {"max_position_embeddings": 8192}


def ticks_until_answered(driver, rows):
    found, ticks = {}, count(1)
    while not found.keys() >= set(rows):
        found |= dict.fromkeys(driver.tick(), next(ticks))
    return [found[row] for row in rows]


@pytest.mark.parametrize("settings", [{}, MIXED], ids=["alternating", "mixed"])
@pytest.mark.parametrize("caller", ["", "another"])
def test_a_short_prompt_passes_a_long_one(tiny, settings, caller):
    with driving(tiny(**LONG), settings) as driver:
        long = driver.start(tokens_for(0, 6000))
        driver.tick()
        short = driver.start(tokens_for(1, 5), caller=caller)
        short_ticks, long_ticks = ticks_until_answered(driver, [short, long])
        assert short_ticks == 2 < long_ticks


def test_a_flood_of_short_prompts_cannot_starve_a_long_one(tiny):
    with driving(tiny(), MIXED | {"composition.max_rows": 64}) as driver:
        decoding = driver.open(1)
        driver.send(decoding, [5], steps=999)
        long, answers = driver.start(tokens_for(0, 640)), {}
        for tick in range(22):  # at half of the budget, its prompt takes 20
            for at in range(3):
                driver.start(tokens_for(100 + 3 * tick + at, 30))
            answers |= driver.tick()
        assert long in answers


def test_priority_orders_one_callers_prompts_and_no_others(tiny):
    with driving(tiny(), MIXED) as driver:
        driver.send(driver.open(1), [5], steps=999)
        driver.tick()
        other = driver.start(tokens_for(0, 150), caller="b", priority=9)
        usual = driver.start(tokens_for(1, 100), caller="a")
        urgent = driver.start(tokens_for(2, 400), caller="a", priority=-1)
        ticks = ticks_until_answered(driver, [other, urgent, usual])
        assert ticks == sorted(set(ticks))


def test_chunks_shrink_to_their_time_and_not_for_one_slow_forward():
    decode = CostModel(0.1)
    chunks = ChunkSizer(256, decode)
    chunks.observe(256, 0.01)
    chunks.observe(256, 9.0)
    assert chunks.size(256, beside_decode=True) == 256
    chunks.observe(256, 2.0)
    assert [chunks.size(256, beside) for beside in (True, False)] == [32, 128]
    decode.observe(1, 0.55)  # with so much fixed time, small chunks would waste it
    assert [chunks.size(256, beside) for beside in (True, False)] == [192, 256]


def test_the_scheduler_sizes_chunks_by_their_measured_time(tiny, monkeypatch):
    with driving(tiny(**LONG), {"composition.prefill_tail_split": False}, timed=True) as driver:
        totals = driver.engine.target.totals
        monkeypatch.setattr("time.perf_counter", lambda: totals["forward_tokens"] / 100)
        driver.start(tokens_for(0, 6000))
        sizes = [driver.tick() or driver.report.forwards[0][0].known for _ in range(4)]
        assert sizes[0] == sizes[1] > sizes[2] == sizes[3] == 96


@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.integers(0, 1), st.lists(st.booleans(), max_size=3))
    ),
    st.sets(st.integers(0, 20)),
)
def test_the_queue_gives_turns_to_callers_and_then_to_requests(requests, closed):
    queue, rows, ids = FairQueue(), [], count()
    for number, (caller, priority, choices) in enumerate(requests):
        fields = {"request": number, "caller": caller, "priority": priority}
        opening = Open(sampling=Sampling(), seed=0, choice=0, prompt_length=1, **fields)
        rows += [Row(next(ids), opening, None, Step(known=(1,)) if on else None) for on in choices]
    for row in rows:
        queue.add(row)
    for row in rows:
        if row.id in closed:
            queue.remove(row)
    order = list(queue)
    assert Counter(order) == Counter(row for row in rows if row.step and row.id not in closed)

    def turns(some, owner):
        seen = defaultdict(count)
        return [next(seen[getattr(row.open, owner)]) for row in some]

    assert turns(order, "caller") == sorted(turns(order, "caller"))
    for caller in "abc":
        own = [row for row in order if row.open.caller == caller]
        pairs = zip(own, turns(own, "request"), strict=True)
        keys = [(row.open.priority, turn, row.open.request) for row, turn in pairs]
        assert keys == sorted(keys)


def python_lines(driver, rows):
    """How many lines of Python some single steps run: their cost, whatever the machine's load."""
    lines = count()

    def trace(*_):
        next(lines)
        return trace

    for tick in range(12):
        if tick == 8:
            sys.settrace(trace)
        for row, outcome in driver.tick().items():
            driver.send(row, outcome.tokens)
    sys.settrace(None)
    driver.close(*rows)
    return next(lines)


def test_a_step_costs_the_same_behind_a_long_queue(tiny):
    with driving(tiny(), {"composition.max_rows": 4}) as driver:
        short, long = (
            python_lines(driver, [driver.start([5], caller=str(at % 50)) for at in range(size)])
            for size in (50, 4096)
        )
    assert long < 1.1 * short


@pytest.mark.parametrize("layout", [{}, PAGED], ids=["unpaged", "paged"])
def test_a_step_with_penalties_costs_the_same_in_a_long_context(tiny, layout):
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "temperature": 1}
    with driving(tiny(**LONG), layout | {"composition.compiled_decode": False}) as driver:
        costs = []
        for length in (33, 2081):
            row = driver.open(length, **penalties)
            driver.send(row, driver.ask(row, tokens_for(length, length)).tokens)
            costs.append(python_lines(driver, [row]))
    assert costs[1] < 1.1 * costs[0]


def test_a_paused_row_keeps_only_its_own_logits(tiny):
    with driving(tiny(), {"composition.max_rows": 8}) as driver:
        want = driver.generate([5], 2)
        paused, *others = (driver.start([5 + at], ahead=True) for at in range(8))
        answers = driver.settle()
        for row in others:
            driver.send(row, answers[row].tokens)
        driver.settle()
        logits = driver.engine.target.rows[paused].logits.batch
        assert logits.shape == (1, driver.info.vocab_size)
        forwards = driver.stats.forwards
        assert [*answers[paused].tokens, *driver.ask(paused, want[:1]).tokens] == want
        assert driver.stats.forwards == forwards


def test_a_late_row_holds_up_no_other(tiny):
    with driving(tiny()) as driver:
        late, free = driver.start([5], ahead=True), driver.open(1)
        driver.send(free, [6], steps=10)
        assert driver.tick().keys() == {late, free}
        assert driver.report.awaited == [late]
        assert [driver.tick().keys() for _ in range(9)] == [{free}] * 9


def test_rows_with_many_proposals_take_turns_and_a_plain_row_never_waits(tiny):
    with driving(tiny(), {"composition.max_rows": 64}) as driver:
        plain, *wide = rows = [driver.start([5, 6]) for _ in range(49)]
        driver.settle()
        most, answered = driver.engine.target.scheduler.chunks.most_logits, Counter()
        waiting = rows
        for _ in range(48):
            for row in waiting:
                driver.send(row, [7], proposed=() if row == plain else (8,) * 64)
            waiting = list(driver.tick())
            answered.update(waiting)
            (forward,) = driver.report.forwards
            assert 64 <= sum(share.uncommitted for share in forward) <= most
    assert answered[plain] == 48
    assert max(answered[row] for row in wide) - min(answered[row] for row in wide) <= 1


def test_a_forward_scores_only_so_many_of_its_prompts_tokens(tiny):
    with driving(tiny()) as driver:
        most = driver.engine.target.scheduler.chunks.most_logits
        for seed in range(2):
            row = driver.open(3 * most, logprobs=0)
            driver.send(row, tokens_for(seed, 3 * most), score=3 * most - 1)
        answers = {}
        while len(answers) < 2:
            answers |= driver.tick()
            assert all(sum(s.known for s in own) <= most for own in driver.report.forwards)
    assert [len(each.known_logprobs) for each in answers.values()] == [3 * most - 1] * 2


@pytest.mark.parametrize(("requests", "cached"), [([0] * 4, 1), (range(4), 4)])
def test_one_round_copies_only_so_much_of_a_requests_kv(tiny, requests, cached):
    with driving(tiny(), {"composition.prefill_tail_split": False}) as driver:
        driver.engine.memory.budget.most_copied = 1
        prompt = tokens_for(0, 100)
        rows = [driver.start([*prompt, 5 + at], request=own) for at, own in enumerate(requests)]
        answered = [driver.tick() for _ in rows]
        assert [list(own) for own in answered] == [[row] for row in rows]
        assert [own[row].cached for row, own in zip(rows, answered, strict=True)] == [0, *[100] * 3]
        driver.close(*rows)
        driver.tick()
        assert driver.stats.cached_prefixes == cached
