"""What a Step means: proposals, masks, running ahead, and how forwards are put together."""

import pytest

from stepfuse.runtime.engine.messages import Failure, MaskedSpan
from support.engines import LAYOUTS, driving
from support.models import VOCABULARY, stock_greedy, tokens_for

PROMPT = tokens_for(0, 20)


def only(*tokens):
    return sum(1 << token for token in set(tokens)).to_bytes(-(-VOCABULARY // 32) * 4, "little")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["llama", "gemma3"])
@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 0.9, "top_p": 0.9, "frequency_penalty": 1.0, "repetition_penalty": 1.3}],
)
def test_proposals_are_rejected_where_they_differ_and_roll_back(tiny, kind, layout, sampling):
    prompt = tokens_for(0, 340)  # past the point where a window's slot wraps around
    with driving(tiny(kind), layout) as driver:
        plain = driver.generate(prompt, 30, **sampling)
        row = driver.open(len(prompt), logprobs=0, **sampling)
        got = list(driver.ask(row, prompt).tokens)
        for wrong_at in (0, 1, 2, 3, 4, 0, 4):
            proposed = plain[len(got) : len(got) + 4]
            if wrong_at < 4:
                proposed[wrong_at] = (proposed[wrong_at] + 1) % VOCABULARY
            outcome = driver.ask(row, got[-1:], proposed=tuple(proposed))
            got += outcome.tokens
            assert outcome.rejected_at == wrong_at
            assert outcome.draft_catchup_token == (None if wrong_at < 4 else proposed[-1])
            assert outcome.target_length == len(prompt) + len(got) - 1
            assert [entry.token for entry in outcome.logprobs] == list(outcome.tokens)
        assert got == plain[:22]


def test_each_sampled_position_has_its_own_mask(tiny):
    with driving(tiny()) as driver:
        row = driver.open(len(PROMPT))
        outcome = driver.ask(
            row, PROMPT, proposed=(7, 8, 9), masks=(only(7), only(8), only(499), None)
        )
        assert (outcome.tokens, outcome.rejected_at) == ((7, 8, 499), 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_running_ahead_is_used_and_can_be_discarded(tiny, layout):
    with driving(tiny(), layout | {"composition.prefill_tail_split": False}) as driver:
        row = driver.open(len(PROMPT))
        first = driver.ask(row, PROMPT, ahead=True).tokens
        assert driver.stats.forwards == 2
        # The mask comes after the forward was launched, and still applies.
        assert driver.ask(row, first, masks=(only(7),)).tokens == (7,)
        assert driver.stats.forwards == 2
        driver.ask(row, [7], ahead=True)
        other = driver.ask(row, [11, 12]).tokens
        assert list(other) == stock_greedy(tiny(), [*PROMPT, *first, 7, 11, 12], 1)


def forward_sizes(driver, ticks):
    """Each forward's tokens, while every row that is answered goes on decoding."""
    sizes = []
    for _ in range(ticks):
        before = driver.stats.forward_tokens
        for row, outcome in driver.tick().items():
            driver.send(row, outcome.tokens)
        sizes.append(driver.stats.forward_tokens - before)
    return sizes


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, [99, 2, 2, 2]),
        ({"prefill_tail_split": False}, [100, 2, 2, 2]),
        ({"mixed_prefill": True, "mixed_token_budget": 40}, [41, 41, 20, 2]),
        ({"max_rows": 1}, [1, 1, 1, 1]),
    ],
)
def test_a_prompt_that_arrives_beside_a_decoding_row(tiny, settings, sizes):
    with driving(tiny(), {"composition": settings}) as driver:
        driver.start(PROMPT)
        forward_sizes(driver, 3)
        driver.start(tokens_for(1, 100))
        assert forward_sizes(driver, 4) == sizes


def test_without_mixing_chunks_and_decoding_alternate(tiny):
    with driving(tiny("gemma3")) as driver:
        driver.start(PROMPT)
        forward_sizes(driver, 3)
        driver.start(tokens_for(1, 600))
        assert forward_sizes(driver, 6) == [256, 1, 256, 1, 87, 2]


def test_many_choices_do_not_keep_a_later_request_waiting(tiny):
    with driving(tiny(), {"composition.max_rows": 2}) as driver:
        for choice in range(6):
            driver.start([5], request=0, choice=choice)
        later = driver.start([6], request=1)
        assert later in driver.tick()


@pytest.mark.parametrize(
    ("known", "step", "reason"),
    [
        ([], {}, "needs a known token"),
        ([5], {"masks": (None, None)}, "one mask for each sampled position"),
        ([5, 6], {"score": 1}, "in a row without logprobs"),
        ([5], {"proposed": (5,) * 65}, "more than 64 proposals"),
        ([5], {"proposed": (5,), "steps": 2}, "a burst only without proposals"),
    ],
)
def test_a_malformed_step_is_refused(tiny, known, step, reason):
    with driving(tiny()) as driver:
        assert reason in driver.ask(driver.open(1), known, **step).reason


def test_a_token_without_an_embedding_is_refused_and_the_row_goes_on(tiny):
    with driving(tiny(), {"composition.draft.model": tiny()}) as driver:
        row = driver.open(1, logprobs=0)
        for token in (-1, VOCABULARY):
            refusal = Failure(f"a step has the token {token}, which the model lacks")
            span = MaskedSpan(tokens=(0, token), masked=(0,), least=1, threshold=1, in_order=False)
            assert driver.ask(row, [5, token, 6]) == refusal
            assert driver.ask(row, [5], proposed=(token,)) == refusal
            assert driver.ask(row, [5], masked_span=span) == refusal
            driver.draft(row, [token], 2)
            assert driver.settle()[row] == refusal
        prompt = [0, VOCABULARY - 1]
        assert list(driver.ask(row, prompt).tokens) == stock_greedy(tiny(), prompt, 1)
