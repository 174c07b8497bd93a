"""Whatever a row or its drafter takes back leaves no trace in what follows."""

import mlx.core as mx
import pytest

from stepfuse import Request
from stepfuse.runtime.engine.messages import MAX_PROPOSED, Grant
from support.dictation import ASK
from support.engines import DIRECT, driving, needs_kernels
from support.families import family
from support.models import EOS, stock_greedy, stock_logprobs, tokens_for
from support.serving import opened
from support.staging import cheap_proposals

pytestmark = pytest.mark.usefixtures("short_hits")
PROMPT = tokens_for(0, 20)


def assert_follows(folder, text, outcome):
    """Its tokens and their logprobs are the stock model's after this text."""
    want = stock_logprobs(folder, [*text, *outcome.tokens])[len(text) - 1 : -1]
    assert list(outcome.tokens) == want.argmax(axis=1).tolist()
    assert [each.logprob for each in outcome.logprobs] == pytest.approx(want.max(axis=1), abs=1e-3)


def outcomes_of(driver, row):
    outcomes = [driver.tick().get(row)]
    while driver.engine.busy:
        outcomes.append(driver.tick().get(row))
    return list(filter(None, outcomes))


@pytest.mark.parametrize("kind", ["llama", "mamba2"])
def test_a_forward_that_ran_ahead_serves_only_the_step_that_it_guessed(tiny, kind):
    with driving(tiny(kind), {"composition.compiled_decode": False}) as driver:
        row, text = driver.open(len(PROMPT), logprobs=0), list(PROMPT)
        outcome = driver.ask(row, PROMPT, ahead=True)
        for change, more in [(1, ()), (0, (7,))]:
            text += (known := (outcome.tokens[-1] ^ change, *more))
            outcome = driver.ask(row, known, ahead=True)
            assert_follows(tiny(kind), text, outcome)


def test_a_model_with_its_own_caches_forgets_rejected_proposals(tiny):
    with driving(tiny("own caches")) as driver:
        assert not driver.info.packed
        row = driver.open(len(PROMPT), logprobs=0)
        first = driver.ask(row, PROMPT, proposed=(7, 8, 9)).tokens
        assert_follows(tiny("own caches"), [*PROMPT, *first], driver.ask(row, first))


def test_a_revoked_burst_ends_with_its_next_outcome(tiny):
    with driving(tiny()) as driver:
        row, outcomes = driver.open(len(PROMPT), logprobs=0), []
        driver.send(row, PROMPT, steps=9)
        while len(outcomes) < 2:
            outcomes += driver.tick().values()
        driver._output.append((row, Grant(0)))
        outcomes += outcomes_of(driver, row)
        assert [each.continues for each in outcomes] == [True, True, False]
        text = [*PROMPT, *(each.tokens[0] for each in outcomes)]
        assert_follows(tiny(), text, driver.ask(row, text[-1:], proposed=(7, 8)))


def test_drafts_stop_where_the_kv_becomes_quantised(tiny):
    kv = {"override": 8, "quantized_kv_start": len(PROMPT) + 3}
    with driving(tiny(), {"composition.kv": kv, "composition.draft.model": tiny()}) as driver:
        row = driver.open(len(PROMPT), logprobs=0)
        driver.send(row, PROMPT, steps=2, draft=4)
        first, second = outcomes_of(driver, row)
    assert second.drafted == 2
    assert_follows(tiny(), [*PROMPT, *first.tokens], second)


def test_a_drafts_penalties_count_the_drafts_before_it(tiny):
    sampling = {"frequency_penalty": 20.0, "logit_bias": dict.fromkeys(range(70, 76), 100)}
    with driving(tiny(), {"composition.draft.model": tiny()}) as driver:
        row = driver.open(len(PROMPT), **sampling)
        driver.send(row, PROMPT, steps=2, draft=4)
        first, second = outcomes_of(driver, row)
    assert sorted(first.tokens + second.tokens) == list(range(70, 76))


@pytest.mark.anyio
async def test_drafts_stop_at_the_budget_for_reasoning(tiny, monkeypatch):
    cheap_proposals(monkeypatch)
    folder, results = tiny(**family("json_tools")), []
    for settings in ({}, {"composition.draft": {"model": folder, "num_draft_tokens": 4}}):
        async with opened(folder, settings) as runtime:
            (end,) = runtime.model_info.vocabulary.encode("</think>")
            request = Request(
                messages=ASK,
                chat_template_kwargs={"lead": "<think>\n"},
                logit_bias={EOS: -100, end: -100},
                max_reasoning_tokens=8,
                max_tokens=14,
                seed=0,
            )
            results.append(await runtime.generate(request))
    assert results[1].usage.accepted_tokens
    assert results[1].tokens == results[0].tokens


def test_a_recurrent_drafter_goes_back_to_any_earlier_token(tiny):
    folder = tiny("mamba2")
    with driving(folder, {"composition.draft.model": folder}) as driver:
        totals = driver.engine.drafter.totals

        def fed(row, text, known):
            """Returns how many tokens the drafter computed, for drafts that are right."""
            before = totals["forward_tokens"]
            driver.draft(row, known, 2)
            assert list(driver.settle()[row].tokens) == stock_greedy(folder, [*text, *known], 2)
            return totals["forward_tokens"] - before

        row = driver.start(PROMPT)
        driver.settle()
        fed(row, PROMPT, [5, 6, 7])
        assert fed(row, PROMPT, [5, 8]) == 2, "what follows the first known token is in the log"
        fed(row, PROMPT, [9])  # its state has taken in the 5
        driver.close(row)
        row = driver.start(longer := [*PROMPT, 9, 10])
        driver.settle()
        assert fed(row, longer, [11]) == 3, "its cached state has none of the drafts"


def test_a_heads_guess_does_not_outlast_the_state_of_a_forward_that_ran_ahead(headed):
    pair, found = headed("eagle3 with a window"), []
    with driving(pair.model, pair.settings) as driver:
        for scope in ("plain", "guessed"):
            row = driver.open(len(PROMPT), scope=scope)
            first = driver.ask(row, PROMPT, ahead=True).tokens
            if scope == "guessed":
                driver.draft(row, first, 3)
                driver.settle()
            driver.draft(row, driver.ask(row, first).tokens, 3)
            found.append(driver.settle()[row].tokens)
    assert found[0] == found[1]


@needs_kernels
def test_a_ring_of_pages_serves_no_length_that_rejected_proposals_overwrote(tiny):
    folder, prompt = tiny("gemma3"), tokens_for(0, 512)
    with driving(folder, DIRECT | {"composition.prefill_tail_split": False}) as driver:
        row = driver.open(len(prompt), logprobs=0)
        first = driver.ask(row, prompt, proposed=(7,) * MAX_PROPOSED)
        assert_follows(folder, prompt, first)
        driver.ask(row, first.tokens)
        driver.close(row)
        for length, cached in [(300, 300), (220, 0)]:
            row = driver.start(branch := [*prompt[:length], 1], logprobs=0)
            outcome = driver.settle()[row]
            assert_follows(folder, branch, outcome)
            assert outcome.cached == cached
            driver.close(row)


def test_a_row_that_is_preempted_in_a_pipeline_ignores_its_earlier_forward(tiny, monkeypatch):
    with driving(tiny(), {"composition.prefill_tail_split": False}) as driver:
        worker, run = driver.engine.target, driver.engine.target.runner.run

        def sent_off(*given):
            """As with ranks, its states come only when they are asked for."""
            output = run(*given)
            mx.eval(output.states, output.effects)
            return output._replace(states=None, arrival=lambda: output.states)

        monkeypatch.setattr(worker.runner, "run", sent_off)
        forward = worker.runner.forward
        forward.runs_ahead, forward.stages, worker.scheduler.stages = False, 3, 3
        row = driver.open(len(PROMPT), logprobs=0)
        driver.send(row, PROMPT, steps=3)
        for _ in range(2):
            assert not driver.tick()
            worker.scheduler.preempt(worker.rows[row])
        text, outcomes = list(PROMPT), outcomes_of(driver, row)
    assert len(outcomes) == 3
    for outcome in outcomes:
        assert_follows(tiny(), text, outcome)
        text += outcome.tokens
