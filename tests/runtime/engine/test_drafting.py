"""A speculative round in the engine: both KV lengths, shared forwards, and shared memory."""

import pytest

from stepfuse.runtime.backends import startup
from stepfuse.runtime.engine.costs import CostModel
from stepfuse.runtime.engine.messages import Drafted, Failure
from support.engines import LAYOUTS, driving
from support.models import VOCABULARY, tokens_for

PROMPT = tokens_for(0, 40)


def with_drafter(folder, **more):
    return {"composition.draft.model": folder, "composition.draft.num_draft_tokens": 4} | more


def drafts(driver, row, known, count=4, mask=None):
    driver.draft(row, known, count, mask)
    return list(driver.settle()[row].tokens)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_rejection_at_each_position_and_full_acceptance(tiny, kind, layout):
    with driving(tiny(kind), layout | with_drafter(tiny(kind))) as driver:
        want = driver.generate(PROMPT, 40, temperature=1.0)
        row = driver.start(PROMPT, temperature=1.0)
        got = list(driver.settle()[row].tokens)
        for accepted in (4, 0, 1, 2, 3, 4, 4, 0):
            before = len(PROMPT) + len(got) - 1
            proposed = drafts(driver, row, got[-1:])
            # The drafter is the target itself, and shares its noise.
            assert proposed == want[len(got) : len(got) + 4]
            if accepted < 4:
                proposed[accepted] = (proposed[accepted] + 1) % VOCABULARY
            outcome = driver.ask(row, got[-1:], proposed=tuple(proposed))
            got += outcome.tokens
            assert outcome.rejected_at == accepted
            assert outcome.target_length == before + accepted + 1
            state = driver.engine.drafter._states[driver.engine.target.rows[row]]
            assert state.sequence.length == before + min(accepted + 1, 4)
            assert outcome.draft_catchup_token == (proposed[-1] if accepted == 4 else None)
        assert got == want[: len(got)]


def test_the_drafter_catches_up_after_steps_without_it(tiny):
    with driving(tiny(), with_drafter(tiny())) as driver:
        want = driver.generate(PROMPT, 20)
        row = driver.start(PROMPT)
        driver.settle()
        drafts(driver, row, want[:1])
        assert driver.ask(row, want[:9]).tokens == (want[9],)
        assert drafts(driver, row, want[9:12]) == want[12:16]
        assert drafts(driver, row, want[9:12], 1, (1 << 77).to_bytes(64, "little")) == [77]


def test_drafting_and_plain_rows_share_forwards(tiny):
    with driving(tiny(), with_drafter(tiny())) as driver:
        *drafting, plain = rows = [driver.start(tokens_for(seed, 9)) for seed in range(4)]
        last, before = driver.settle(), driver.stats
        driver.send(plain, last[plain].tokens)
        for row in drafting:
            driver.draft(row, last[row].tokens, 4)
        answers = {}
        while len(answers) < 3:
            answers |= driver.tick()
        for row in drafting:
            driver.send(row, last[row].tokens, proposed=answers[row].tokens)
        assert sorted(driver.tick()) == rows
        assert driver.stats.forwards == before.forwards + 1
        assert driver.stats.draft_forwards <= 5  # the first is the prompts' own


def test_greedy_draft_ignores_the_noise(tiny):
    with driving(tiny(), with_drafter(tiny(), **{"composition.greedy_draft": True})) as driver:
        want = driver.generate(PROMPT, 4)
        assert drafts(driver, driver.open(len(PROMPT), temperature=5.0), PROMPT) == want


@pytest.mark.parametrize("many_shapes", [False, True], ids=["short warm-up", "long warm-up"])
def test_the_drafters_kv_is_cached_and_gives_way_to_the_targets(tiny, monkeypatch, many_shapes):
    device = startup.start()._replace(builds_per_shape=many_shapes, chunk=2048)
    monkeypatch.setattr(startup, "start", lambda: device)
    prompt, page = tokens_for(1, 600), 16 * 2048
    settings = with_drafter(tiny(), **{"composition.paged_kv.block_size": 16})
    with driving(tiny(), settings | {"memory.kv_budget": 80 * page}) as driver:
        counts = []
        for _ in range(2):
            row, before = driver.start(prompt), driver.stats.draft_forwards
            drafts(driver, row, driver.settle()[row].tokens, 1)
            counts.append(driver.stats.draft_forwards - before)
            driver.close(row)
        assert counts[0] > counts[1] == 1
        first = driver.start(prompt)
        token = driver.settle()[first].tokens
        assert drafts(driver, first, token)
        second = driver.start(tokens_for(2, 600))
        assert second in driver.settle()
        assert drafts(driver, first, token) == []
        forwards = driver.stats.forwards
        driver.ask(first, token)
        assert driver.stats.forwards == forwards + 1, "the target's KV should have been kept"


def test_a_failing_drafter_costs_only_its_drafts(tiny, monkeypatch):
    with driving(tiny(), with_drafter(tiny())) as driver:
        want = driver.generate(PROMPT, 2)
        row = driver.start(PROMPT, ahead=True)
        driver.settle()
        monkeypatch.setattr(driver.engine.drafter.runner.forward, "build", lambda *_: 1 / 0)
        driver.draft(row, want[:1], 2)
        assert driver.settle()[row] == Drafted(())
        monkeypatch.undo()
        assert drafts(driver, row, want[:1]) == []
        tokens = driver.stats.forward_tokens
        assert driver.ask(row, want[:1]).tokens == (want[1],)
        assert (driver.stats.forward_tokens, driver.stats.cached_prefixes) == (tokens, 1)


def test_a_draft_needs_a_drafter(tiny):
    with driving(tiny()) as driver:
        driver.draft(row := driver.open(1), [5], 1)
        assert driver.settle()[row] == Failure("a draft needs composition.draft")


def test_a_slow_first_forward_is_forgotten_at_once():
    model = CostModel(usual_slope=0)
    for seconds in (9.0, 1.0, 1.0):
        model.observe(1, seconds)
    assert sum(model.line()) == pytest.approx(1.0)


def test_costs_are_learnt_from_varied_sizes_and_assumed_from_one():
    model = CostModel(usual_slope=0.1)
    for _ in range(50):
        model.observe(10, 2.0)
    assert model.line() == pytest.approx((1.0, 0.1))
    for at in range(300):
        model.observe(*((1, 1.01), (60, 1.6))[at % 2])
    assert model.line() == pytest.approx((1.0, 0.01), abs=0.15)
    assert model.line()[1] < 0.016
