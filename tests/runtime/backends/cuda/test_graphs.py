"""Steps that are replayed as CUDA graphs, against the stock model and against MLX's path."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import mlx.core as mx
import numpy as np
import pytest

from stepfuse import Request, SyncRuntime
from stepfuse.config.process import owning_process
from stepfuse.runtime.backends import startup
from stepfuse.runtime.backends.cuda import tracing
from stepfuse.runtime.backends.cuda.cublas import Cublas
from stepfuse.runtime.backends.devices import DEVICES
from stepfuse.runtime.engine.messages import Open
from stepfuse.runtime.models import replayed
from stepfuse.runtime.models.lora import read_lora
from stepfuse.runtime.models.packed import PackedForward
from stepfuse.runtime.sampling.types import Sampling
from support.adapters import write_adapter
from support.engines import DIRECT, config_for, driving, needs_cuda
from support.heads import TOPICS
from support.models import stock_greedy, stock_logprobs, tokens_for

pytestmark = needs_cuda

NARROW = DIRECT | {"model.dtype": "bfloat16"}
THROUGH_MLX = {"composition.compiled_decode": False}
CODED = {"composition.kv.override": 8}
STAGED = CODED | {"composition.kv.quantized_kv_start": 24}


@pytest.fixture
def no_mlx_forward(monkeypatch):
    """Call it once the engine is open."""
    return lambda: monkeypatch.setattr(PackedForward, "build", lambda *_: 1 / 0)


@pytest.fixture(params=[nullcontext, owning_process], ids=["embedded", "server"])
def either_order(request):
    """Each keeps replays in order with MLX's work in its own way."""
    with request.param():
        yield


def graphs_of(driver):
    return driver.engine.target.runner.replayed.graphs


def mount(driver, folder):
    lora = read_lora("test", folder, driver.info.adaptable)
    driver.engine.keep_adapters([lora])
    return lora.hash


def open_row(driver, length, adapter="", **sampling):
    row = next(driver._ids)
    settings = {"seed": 0, "choice": 0, "prompt_length": length, "request": row}
    opening = Open(sampling=Sampling(**sampling), adapter=adapter, **settings)
    driver._output.append((row, opening))
    return row


def scores(driver, adapter=""):
    """The logprobs of three rows' tokens, fed in steps of many sizes. One row has the adapter."""
    texts = [tokens_for(seed, 120) for seed in range(3)]
    rows = [open_row(driver, 1, own, logprobs=0) for own in (adapter, "", "")]
    found, start = [], 0
    for size in (3, 2, 2, 9, 20, 70):
        for row, text in zip(rows[: 1 + size % 3], texts, strict=False):
            known = len(driver.engine.target.rows[row].sequence.tokens) if start else 0
            driver.send(row, text[known : known + size], score=size - 1)
        answers, start = driver.settle(), start + size
        found += [e.logprob for row in sorted(answers) for e in answers[row].known_logprobs]
    return np.array(found)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gemma3", "granite", "hybrid"])
def test_rows_that_run_ahead_get_the_stock_models_tokens(tiny, kind, no_mlx_forward):
    prompts = [tokens_for(seed, size) for seed, size in enumerate((70, 3, 17))]
    with driving(tiny(kind), DIRECT) as driver:
        assert driver.info.why_no_replay is None
        no_mlx_forward()
        tokens = {driver.open(len(prompt)): [] for prompt in prompts}
        for (row, prompt), steps in zip(zip(tokens, prompts, strict=True), (5, 9, 7), strict=True):
            driver.send(row, prompt, steps=steps)
        while (answers := driver.tick()) or driver.engine.busy:
            for row, outcome in answers.items():
                tokens[row] += outcome.tokens
    for prompt, got, steps in zip(prompts, tokens.values(), (5, 9, 7), strict=True):
        assert got == stock_greedy(tiny(kind), prompt, steps)


SHARED_EXPERT = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}


@pytest.mark.parametrize(
    ("kind", "changes", "settings"),
    [
        *(
            (kind, {"bits": bits}, {})
            for kind in ("qwen3", "gemma3", "hybrid", "experts", "sinks")
            for bits in (None, 4)
        ),
        ("granite experts", {"bits": 8}, {}),
        ("hybrid", SHARED_EXPERT, {}),
        ("qwen3", {}, CODED),
        ("gemma3", {}, STAGED),
    ],
    ids=str,
)
def test_a_replay_gives_what_mlx_does(tiny, tmp_path, kind, changes, settings, no_mlx_forward):
    folder = tiny(kind, **changes)
    targets = ("q_proj", "o_proj", "qkv", "mlp.up_proj") if not changes.get("bits") else ("o_proj",)
    adapter, _ = write_adapter(tmp_path, folder, 0, targets)
    with driving(folder, NARROW | settings | THROUGH_MLX) as driver:
        assert "compiled_decode" in driver.info.why_no_replay
        want = scores(driver), scores(driver, mount(driver, adapter))
    with driving(folder, NARROW | settings) as driver:
        assert driver.info.why_no_replay is None
        no_mlx_forward()
        got = scores(driver), scores(driver, mount(driver, adapter))
    effect = np.abs(want[1] - want[0]).mean()
    for own, wanted in zip(got, want, strict=True):
        assert np.abs(own - wanted).mean() < min(0.05, effect / 3)


@pytest.mark.parametrize(("kind", "settings"), [("hybrid", {}), ("gemma3", STAGED)], ids=str)
def test_nothing_is_captured_while_rows_come_and_go(
    tiny, tmp_path, monkeypatch, kind, settings, no_mlx_forward
):
    monkeypatch.setattr(startup, "start", lambda: DEVICES["cuda"]._replace(chunk=128))
    sizes = {"composition.max_rows": 12, "composition.mixed_token_budget": 128}
    adapter, _ = write_adapter(tmp_path, tiny(kind), 0)
    with driving(tiny(kind), NARROW | settings | sizes | {"composition.preset": "auto"}) as driver:
        adapters, random, rows = ["", mount(driver, adapter)], np.random.default_rng(0), []
        while driver.engine.capturing:
            driver.tick()
        before = graphs_of(driver).captures
        no_mlx_forward()
        for at in range(24):
            prompt = tokens_for(at, int(random.choice([1, 7, 30, 150])))
            options = {"logprobs": 3, "top_k": 5, "presence_penalty": 0.5} if at % 3 else {}
            rows.append(open_row(driver, len(prompt), adapters[at % 4 // 3], **options))
            driver.send(rows[-1], prompt, steps=20, masks=(b"\x55" * 64,) * (at % 2))
            assert all(answer.tokens for answer in driver.tick().values())
            if random.random() < 0.4:
                driver.close(rows.pop(random.integers(len(rows))))
        assert driver.stats.compiled_forwards == driver.stats.forwards > 20
        assert graphs_of(driver).captures == before


def test_a_row_that_waits_keeps_its_logits_while_others_go_on(tiny):
    prompts = tokens_for(0, 9), tokens_for(1, 9)
    with driving(tiny(), DIRECT) as driver:
        late, other = (driver.open(9) for _ in prompts)
        driver.send(late, prompts[0], ahead=True)
        driver.send(other, prompts[1], steps=12)
        first, before = driver.settle()[late].tokens, driver.stats.forwards
        second = driver.ask(late, first).tokens
        assert driver.stats.forwards == before, "its forward had run ahead"
    assert [*first, *second] == stock_greedy(tiny(), prompts[0], 2)


def test_replays_and_mlxs_forwards_take_turns_on_one_row(tiny, monkeypatch, either_order):
    monkeypatch.setattr(replayed, "MOST_TOKENS", 72)
    prompts = [tokens_for(seed, 100) for seed in range(4)]
    with driving(tiny("hybrid"), DIRECT | {"composition.mixed_prefill": True}) as driver:
        driver.send(row := driver.open(5), prompts[0][:5], steps=16)
        tokens = []
        while len(tokens) < 16:
            if len(tokens) % 4 == 2 and prompts[1:]:
                driver.start(prompts.pop())
            tokens += getattr(driver.tick().get(row), "tokens", ())
        assert 0 < driver.stats.compiled_forwards < driver.stats.forwards
    assert tokens == stock_greedy(tiny("hybrid"), prompts[0][:5], 16)


@pytest.mark.parametrize("kind", ["llama", "gemma3", "hybrid"])
def test_prefixes_are_saved_and_restored_while_a_replay_runs_ahead(
    tiny, kind, short_hits, either_order
):
    """Replays write the KV and read it, and MLX copies it between them."""
    folder, shared, cached = tiny(kind), tokens_for(0, 41), []
    with driving(folder, DIRECT | {"composition.mixed_prefill": True}) as driver:
        driver.send(driver.open(5), tokens_for(1, 5), steps=60)
        for prompt in (shared, shared, [*shared, 7, 8], shared):
            driver.send(row := open_row(driver, len(prompt), temperature=0, logprobs=0), prompt)
            while not (outcome := driver.tick().get(row)):
                pass
            driver.close(row)
            want = stock_logprobs(folder, prompt)[-1].max()
            assert outcome.logprobs[0].logprob == pytest.approx(want, abs=1e-4)
            cached.append(outcome.cached)
    assert min(cached[1:]) >= 40


def test_mlx_reuses_the_pages_of_a_row_that_left_while_it_ran_ahead(
    tiny, monkeypatch, either_order
):
    monkeypatch.setattr(replayed, "MOST_TOKENS", 72)
    folder, prompt = tiny(), tokens_for(0, 110)
    with driving(folder, DIRECT | {"memory.prefix_cache": False}) as driver:
        driver.ask(driver.open(90), tokens_for(2, 90))  # it stays, so that no pool is freed
        driver.send(leaving := driver.open(97), tokens_for(1, 97), steps=9)
        while leaving not in driver.tick():
            pass
        driver.close(leaving)
        row = open_row(driver, len(prompt), temperature=0, logprobs=0)
        (got,) = driver.ask(row, prompt).logprobs
    assert got.logprob == pytest.approx(stock_logprobs(folder, prompt)[-1].max(), abs=1e-4)


@pytest.mark.parametrize("width", [480, 576])
def test_a_drafter_of_another_width_is_replayed_too(tiny, width, no_mlx_forward):
    drafter, prompt = tiny(vocab_size=width), [*tokens_for(0, 8), 499]
    with driving(tiny(), DIRECT | {"composition.draft.model": drafter}) as driver:
        no_mlx_forward()
        driver.draft(row := driver.open(9), prompt, 1)
        drafts = driver.settle()[row].tokens
    known = [min(token, width - 1) for token in prompt]
    assert drafts == (stock_logprobs(drafter, known)[-1, :500].argmax(),)


def test_new_adapters_replace_the_graphs_of_the_old(tiny, tmp_path):
    prompt = tokens_for(0, 9)
    with driving(tiny(), DIRECT) as driver:
        for seed in range(2):
            adapter, merged = write_adapter(tmp_path / str(seed), tiny(), seed)
            row = open_row(driver, 9, mount(driver, adapter), temperature=0, logprobs=0)
            (got,) = driver.ask(row, prompt).logprobs
            assert got.logprob == pytest.approx(stock_logprobs(merged, prompt)[-1].max(), abs=1e-4)
            driver.close(row)
            driver.tick()
            driver.engine.reset()
        held = len(graphs_of(driver)._weights)
        driver.engine.keep_adapters([])
        assert len(graphs_of(driver)._weights) < held


def test_a_weight_that_moves_is_followed(tiny, caplog):
    prompt = tokens_for(0, 9)
    with driving(tiny(), DIRECT) as driver:
        driver.generate(tokens_for(1, 9), 2)
        weights = list(graphs_of(driver)._weights.values())
        for weight in weights:
            np.array(weight.given)
        # New arrays are likely to get the memory that the weights have left.
        mx.eval(litter := [mx.full(w.given.shape, 7, w.given.dtype) + 0 for w in weights * 2])
        assert driver.generate(prompt, 4) == stock_greedy(tiny(), prompt, 4)
        del litter
    assert "have moved" in caplog.text


def test_one_runtime_serves_while_another_in_its_process_loads(tiny):
    prompt, settings = tokens_for(0, 9), {"composition.preset": "auto"}
    request = Request(prompt=prompt, max_tokens=6, temperature=0, ignore_eos=True)
    folder, want = tiny("qwen3"), stock_greedy(tiny(), prompt, 6)

    def load():
        with SyncRuntime.open(config_for(folder, settings)) as other:
            return other.capabilities["graph_replay"]

    with SyncRuntime.open(config_for(tiny(), settings)) as runtime, ThreadPoolExecutor() as pool:
        loading = pool.submit(load)
        while not loading.done():
            assert list(runtime.generate(request).tokens) == want
        assert loading.result()


def test_an_application_runs_mlx_on_its_own_thread_meanwhile(tiny):
    """MLX captures a graph for each product, which an ordering of the whole context would spoil."""
    prompt, ones = tokens_for(0, 9), mx.ones((64, 64))
    request = Request(prompt=prompt, max_tokens=40, temperature=0, ignore_eos=True)
    with SyncRuntime.open(config_for(tiny(), DIRECT)) as runtime, ThreadPoolExecutor() as pool:
        assert runtime.capabilities["graph_replay"]
        reply = pool.submit(runtime.generate, request)
        while not reply.done():
            assert (ones @ ones).sum().item() == 64**3
    assert list(reply.result().tokens) == stock_greedy(tiny(), prompt, 40)


def swap_operands(monkeypatch):
    operations = list(tracing._OPERATIONS)
    operations[:2] = operations[1::-1]
    monkeypatch.setattr(tracing, "_OPERATIONS", tuple(operations))


@pytest.mark.parametrize(
    ("kind", "changes", "damage", "reason"),
    [
        ("granite", {}, swap_operands, "logits differ from MLX's"),
        ("llama", {}, lambda patch: patch.setattr(Cublas, "multiply", lambda *_: 1 / 0), "raises"),
        ("experts", {}, lambda _: None, "argpartition"),
        ("gemma2", {}, lambda _: None, "aren't of the usual kind"),
    ],
)
def test_a_model_that_cannot_be_replayed_is_served_by_mlx(
    tiny, monkeypatch, caplog, kind, changes, damage, reason
):
    damage(monkeypatch)
    folder, prompt = tiny(kind, **changes), tokens_for(0, 9)
    with driving(folder, DIRECT) as driver:
        assert reason in driver.info.why_no_replay
        (token,) = driver.generate(prompt, 1)
    assert token == stock_logprobs(folder, prompt)[-1].argmax()
    assert reason in caplog.text


def test_closing_an_engine_frees_its_graphs_memory(tiny):
    with driving(tiny(), DIRECT) as driver:
        driver.generate(tokens_for(0, 9), 2)
        stream = graphs_of(driver).stream
        assert stream._held
    assert not stream._held


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["qwen3.5", "eagle3", "dflash"])
def test_a_head_drafts_in_graphs_before_the_last_samples_are_read(
    headed, name, dtype, no_mlx_forward, monkeypatch
):
    pair = headed(name, right=True)
    with driving(pair.model, DIRECT | pair.settings | {"model.dtype": dtype}) as driver:
        no_mlx_forward()
        drafter, ahead = driver.engine.drafter, []
        start = drafter.start
        monkeypatch.setattr(
            drafter, "start", lambda *given: ahead.append(given[1:]) or start(*given)
        )
        most = driver.info.composition.draft.num_draft_tokens
        for topic in TOPICS:
            row = driver.open(9, temperature=1.0, logit_bias=dict.fromkeys(TOPICS, -100))
            driver.send(row, [topic, *tokens_for(0, 8)], steps=7, draft=most)
        outcomes = [each for _ in range(9) for each in driver.tick().values()]
    assert [each.drafted for each in outcomes] == [0] * 2 + [most] * 12
    accepted = sum(each.rejected_at for each in outcomes) / (12 * most)
    assert accepted >= (1 if dtype == "float32" else 0.5)
    assert list(map(bool, ahead)) == [False] + [True] * 5
