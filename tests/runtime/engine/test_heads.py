"""A draft head's logits equal other libraries', and don't depend on how its row got there."""

import json
import shutil
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest

from stepfuse.runtime.backends.replay import DeviceArray
from stepfuse.runtime.engine.drafting.jobs import UNREAD
from stepfuse.runtime.engine.messages import Failure, Grant
from stepfuse.runtime.models.lora import read_lora
from support.adapters import write_adapter
from support.engines import DIRECT, LAYOUTS, ON_CPU, ON_CUDA, PAGED, PORTABLE, driving
from support.head_references import DRAFTS, FILE, PROMPT, ROUNDS
from support.heads import CASES
from support.models import tokens_for

pytestmark = pytest.mark.usefixtures("short_hits")
STORED = Path(__file__).parents[2] / "stored"
FASTEST = DIRECT if ON_CPU or ON_CUDA else {}
KINDS = [
    "qwen3.5",
    "deepseek",
    "eagle3",
    "eagle3 with a window",
    "dflash with a window",
    "assistant",
]
# With so few tokens to choose from, any head is right about half of the time.
COIN = {"temperature": 2.0, "logit_bias": dict.fromkeys((71, 72), 100)}
_scopes = map(str, count())


class Round(NamedTuple):
    text: list[int]
    drafts: list[int]
    logits: np.ndarray | None
    """None if they never left a replayed graph."""


def watch(driver):
    """Returns a list that gets each round of drafts, once the engine has read it."""
    drafter, rounds, logits = driver.engine.drafter, [], defaultdict(list)
    sample, read = drafter._sample, drafter.read

    def sampling(wanted, runs, *others):
        rows = [(batch, at) for batch, first, end in runs for at in range(first, end)]
        for (job, _), own in zip(wanted, rows, strict=True):
            logits[job].append(own)
        return sample(wanted, runs, *others)

    def on_host(batch, at):
        if isinstance(batch, DeviceArray):
            batch = drafter.runner.replayed.graphs.to_mlx(batch)
        return np.array(batch[at].astype(mx.float32))

    def reading(drafts):
        found = read(drafts)
        for row, job in drafts.jobs.items():
            if UNREAD in job.request.known and not row.step:
                continue  # they ran ahead of a burst that then ended
            text = [*row.sequence.tokens, *(token for token in job.request.known if token >= 0)]
            own = [on_host(*each) for each in logits[job]]
            rounds.append(Round(text, job.read, np.stack(own) if own else None))
        return found

    drafter._sample, drafter.read = sampling, reading
    return rounds


def only(token):
    return (1 << token).to_bytes(64, "little")


def settings_for(pair, more=FASTEST):
    return pair.settings | {"composition.draft.num_draft_tokens": DRAFTS} | more


def burst(driver, prompt, tokens=14, **options):
    row = driver.open(len(prompt), **COIN | options)
    driver.send(row, prompt, steps=tokens, limit=tokens, draft=DRAFTS)
    return row


def outcomes_of(driver):
    """Runs until all bursts have ended, and returns each row's outcomes."""
    found = defaultdict(list)
    while True:
        for row, outcome in driver.tick().items():
            found[row].append(outcome)
        if not driver.engine.busy:
            return found


def text_of(outcomes):
    return [token for outcome in outcomes for token in outcome.tokens]


def assert_as_in_a_new_row(driver, rounds, **options):
    """Each round is compared with the first of a row that has its text for a prompt."""
    seen = list(rounds)
    assert seen
    for text, drafts, logits in seen:
        row = driver.start(text[:-1], scope=next(_scopes), **COIN | options)
        driver.settle()
        driver.draft(row, text[-1:], len(drafts))
        assert list(driver.settle()[row].tokens) == drafts
        if logits is not None:
            np.testing.assert_allclose(logits, rounds[-1].logits, atol=2e-3)
        driver.close(row)
    rounds.clear()


@pytest.mark.parametrize("layout", [FASTEST, PORTABLE], ids=["fastest", "portable"])
@pytest.mark.parametrize("name", CASES)
def test_logits_equal_the_references_over_rounds_with_rejections(headed, name, layout):
    pair, references = headed(name), json.loads(FILE.read_bytes())[name]
    with driving(pair.model, settings_for(pair, layout)) as driver:
        rounds, row, newest = watch(driver), driver.start(PROMPT[:-1]), PROMPT[-1]
        driver.settle()
        for (kept, following), wanted in zip(ROUNDS, references, strict=True):
            driver.draft(row, [newest], DRAFTS)
            drafts = driver.settle()[row].tokens
            assert list(drafts) == [int(next(iter(best))) for best in wanted]
            for logits, best in zip(rounds[-1].logits, wanted, strict=True):
                assert logits[list(map(int, best))] == pytest.approx([*best.values()], abs=2e-3)
            masks = tuple(map(only, (*drafts[:kept], *[following] * (DRAFTS + 1 - kept))))
            assert driver.ask(row, [newest], proposed=drafts, masks=masks).rejected_at == kept
            newest = following


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [name for name in KINDS if name != "eagle3"])  # it has 8 layers
def test_rows_draft_together_inside_their_bursts(headed, name, layout):
    pair, prompts = headed(name), [tokens_for(size, size) for size in (1, 14, 330)]
    with driving(pair.model, settings_for(pair, layout)) as driver:
        wants = [driver.generate(prompt, 14, scope="plain", **COIN) for prompt in prompts]
        rounds, rows = watch(driver), [burst(driver, prompt) for prompt in prompts]
        outcomes = outcomes_of(driver)
        assert [text_of(outcomes[row]) for row in rows] == wants
        verified = [each for own in outcomes.values() for each in own if each.drafted]
        assert len({each.rejected_at for each in verified}) > 1
        assert len(verified) <= len(rounds)
        if not ON_CUDA:  # where most rounds show only their tokens
            del rounds[4:-3]
        assert_as_in_a_new_row(driver, rounds)


@pytest.mark.parametrize("name", KINDS)
def test_the_head_is_as_it_would_have_been_whatever_its_row_went_through(headed, name, tmp_path):
    pair, prompt = headed(name), tokens_for(0, 70)
    settings = settings_for(pair) | {"memory.prefix_cache_dir": tmp_path}

    def go_on(row, known, **step):
        """One step of its own, and then a few with drafts."""
        driver.send(row, driver.ask(row, known, **step).tokens[-1:], steps=3, draft=DRAFTS)
        return outcomes_of(driver)[row][-1].tokens[-1:]

    with driving(pair.model, settings) as driver:
        rounds, row = watch(driver), driver.open(len(prompt), **COIN)
        newest = go_on(row, prompt)
        newest = go_on(row, [*newest, 9, 10, 11])  # a jump
        newest = go_on(row, newest, proposed=(71, 71, 72, 9))  # another proposer's round
        newest = go_on(row, newest, ahead=True)
        driver.engine.target.scheduler.preempt(driver.engine.target.rows[row])
        newest = go_on(row, newest)
        driver.engine.drafter.forget()
        go_on(row, newest)
        driver.close(row)
        forwards = driver.engine.drafter.totals["forward_tokens"]
        again = burst(driver, prompt, 6)
        assert outcomes_of(driver)[again][0].cached == 69
        if name != "assistant":
            assert driver.engine.drafter.totals["forward_tokens"] - forwards < 60, "its KV too"
        del rounds[1::2]
        assert_as_in_a_new_row(driver, rounds)
    with driving(pair.model, settings) as driver:
        rounds, row = watch(driver), burst(driver, prompt, 6)
        assert outcomes_of(driver)[row][0].cached == 69
        assert_as_in_a_new_row(driver, rounds)


@pytest.mark.parametrize("name", KINDS)
def test_drafts_that_are_asked_for_one_by_one_are_the_same(headed, name):
    pair = headed(name)
    with driving(pair.model, settings_for(pair)) as driver:
        row = driver.start(PROMPT[:-1], temperature=1.0, ahead=True)
        driver.settle()
        driver.draft(row, PROMPT[-1:], DRAFTS)
        drafts = driver.settle()[row].tokens
        for at in (2, 0, 1, 2):
            driver.draft(row, [PROMPT[-1], *drafts[:at]], DRAFTS - at)
            assert driver.settle()[row].tokens == drafts[at:]
        driver.draft(row, [PROMPT[-1], drafts[0]], 1, only(77))
        assert driver.settle()[row].tokens == (77,)


def test_the_head_reads_the_states_of_its_rows_adapter(headed, tmp_path):
    pair = headed("eagle3")
    adapter, merged = write_adapter(tmp_path, pair.model, 0)
    found = []
    for folder in (pair.model, merged):
        with driving(folder, settings_for(pair)) as driver:
            lora = read_lora("test", adapter, driver.info.adaptable)
            driver.engine.keep_adapters([lora])
            rounds = watch(driver)
            burst(driver, PROMPT, 8, adapter=lora.hash * (folder == pair.model))
            outcomes_of(driver)
            found.append(
                np.concatenate([each.logits for each in rounds if each.logits is not None])
            )
    np.testing.assert_allclose(*found, atol=5e-3)


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_a_file_without_this_heads_states_hits_with_a_cold_head(headed, name, tmp_path):
    pair, prompt = headed(name), tokens_for(0, 70)
    disk = {"memory.prefix_cache_dir": tmp_path}
    with driving(pair.model, FASTEST | disk) as driver:
        want = driver.generate(prompt, 14, **COIN)
    longer = prompt + want + tokens_for(1, 40)
    for text, cached in ((prompt, 69), (longer, None), (longer, len(longer) - 1)):
        with driving(pair.model, settings_for(pair) | disk) as driver:
            rounds, row = watch(driver), burst(driver, text)
            outcomes = outcomes_of(driver)[row]
            first = driver.engine.drafter._states[driver.engine.target.rows[row]].first
            assert outcomes[0].cached == (cached or first)
            assert 69 <= first < 90, "the states that were kept begin where the first file ended"
            assert text_of(outcomes) == want or text is longer
            assert np.isfinite(rounds[0].logits).all()
    with driving(pair.model, FASTEST | disk) as driver:
        driver.generate(longer, 1)
        assert driver.last.cached == len(longer) - 1, "a model with no head reads such a file"


def test_a_released_prefix_file_still_hits(tiny, headed, tmp_path):
    shutil.copy(STORED / "prefix-v1.kv", tmp_path)
    model = tiny(num_hidden_layers=1, num_key_value_heads=1)
    head = shutil.copytree(headed("eagle3").head, tmp_path / "head")
    config = json.loads((head / "config.json").read_bytes())
    config["eagle_aux_hidden_state_layer_ids"] = [1, 1, 1]
    (head / "config.json").write_text(json.dumps(config))
    settings = {"composition.draft.model": head, "memory.prefix_cache_dir": tmp_path}
    with driving(model, settings) as driver:
        want = driver.generate(tokens_for(0, 400)[:40], 14, scope="plain", **COIN)
        row = burst(driver, tokens_for(0, 400)[:40])
        outcomes = outcomes_of(driver)[row]
    assert (outcomes[0].cached, text_of(outcomes)) == (39, want)
    assert outcomes[1].drafted == DRAFTS


def test_the_states_and_the_heads_kv_count_against_the_budget(headed):
    pair, used = headed("eagle3"), []
    paged = {"composition.paged_kv.block_size": 16}
    for settings, drafts in (
        (paged, 0),
        (settings_for(pair, paged), 0),
        (settings_for(pair, paged), 3),
    ):
        with driving(pair.model, settings) as driver:
            driver.send(driver.open(150), tokens_for(0, 150), steps=2, draft=drafts)
            outcomes_of(driver)
            driver.engine.memory.trim()
            used.append(driver.stats.kv_bytes // 160)
    assert np.diff(used).tolist() == [64 * 4, 2 * 64 * 4]


def test_drafts_are_cut_as_a_grant_is(tiny):
    settings = {"composition.draft": {"num_draft_tokens": 4}, "composition.draft.model": tiny()}
    with driving(tiny(), settings | FASTEST) as driver:
        want = driver.generate(PROMPT, 20, temperature=1.0)
        assert len(set(want[:9])) == 9

        def run(**step):
            row = driver.open(len(PROMPT), temperature=1.0)
            driver.send(row, PROMPT, **{"steps": 9, "draft": 4} | step)
            return [(each.tokens, each.drafted) for each in outcomes_of(driver)[row]]

        first, second = (tuple(want[:1]), 0), (tuple(want[1:6]), 4)
        assert run(steps=2) == [first, second]
        assert run(limit=9) == [first, second, (tuple(want[6:9]), 2)]
        assert run(until=frozenset(want[7:8])) == [first, second, (tuple(want[6:8]), 1)]
        assert run(until=frozenset(want[1:2])) == [first, (tuple(want[1:2]), 0)]
        row = driver.open(len(PROMPT), temperature=1.0)
        driver.send(row, PROMPT, steps=6, ahead=True)
        outcomes = [driver.tick()[row]]
        driver._output.append((row, Grant(6, draft=2)))
        outcomes += outcomes_of(driver)[row]
        assert [each.drafted for each in outcomes] == [0, 0, 2, 2, 2, 2]
        assert text_of(outcomes) == want[:14]


def test_a_failing_head_costs_only_its_drafts(headed, monkeypatch):
    pair = headed("eagle3")
    with driving(pair.model, settings_for(pair)) as driver:
        want = driver.generate(PROMPT, 14, **COIN)
        monkeypatch.setattr(driver.engine.drafter.runner, "logits", lambda *_: 1 / 0)
        row = burst(driver, PROMPT)
        assert text_of(outcomes_of(driver)[row]) == want
        assert not driver.engine.target.rows[row].wants_drafts, "or it would never run ahead again"


def test_a_row_that_must_wait_in_any_case_leaves_the_head_its_kv(headed):
    pair, token_bytes = headed("eagle3"), 8 * 1024 + 64 * 4
    budget = {"memory.kv_budget": int(1.4 * 352 * token_bytes)}
    with driving(pair.model, settings_for(pair, PAGED | budget)) as driver:
        rows = [burst(driver, tokens_for(0, 300), 40)]
        outcomes = [each for _ in range(6) for each in driver.tick().values()]
        rows.append(burst(driver, tokens_for(1, 300), 40))
        while len(text_of(outcomes)) < 40:
            outcomes += filter(None, [driver.tick().get(rows[0])])
        assert driver.engine.drafter.totals["forward_tokens"] < 3 * 300
        assert outcomes[-3].drafted


def test_a_drafter_that_lost_its_memory_rests_until_a_row_ends(headed):
    pair = headed("eagle3")
    with driving(pair.model, settings_for(pair)) as driver:
        row, other = burst(driver, PROMPT, 99), driver.open(1)

        def drafted(rounds):
            return [each.drafted for _ in range(rounds) for each in driver.tick().values()]

        assert drafted(4)[-1]
        driver.engine.drafter.preempt(driver.engine.target.rows[row])
        assert not any(drafted(6)[1:])
        driver.close(other)
        assert drafted(3)[-1]


def test_a_row_that_fails_in_the_next_forward_doesnt_fail_the_last_ones(headed, monkeypatch):
    pair = headed("eagle3")
    with driving(pair.model, settings_for(pair)) as driver:
        worker, run = driver.engine.target, driver.engine.target.runner.run
        sound, poison = burst(driver, PROMPT, 30), burst(driver, PROMPT[:9], 30)
        for _ in range(3):
            driver.tick()

        def failing(spans, *others):
            assert all(span.sequence is not worker.rows[poison].sequence for span in spans)
            return run(spans, *others)

        monkeypatch.setattr(worker.runner, "run", failing)
        monkeypatch.setattr(worker, "_may_go_on_drafting", lambda _: True)  # as when replayed
        outcomes = outcomes_of(driver)
    assert isinstance(outcomes[poison][-1], Failure)
    assert not any(isinstance(each, Failure) for each in outcomes[sound])
