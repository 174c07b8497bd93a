"""This process is rank 0 of two. A model that is shared out gives the answers of a whole one."""

from collections import Counter
from unittest import mock

import mlx.core as mx
import pytest
from msgspec.structs import replace

from stepfuse import ConfigError, ModelError, Request, RequestError
from stepfuse.runtime.distributed.wire import FRAME
from support import architectures
from support.adapters import write_adapter
from support.engines import ON_CUDA, PAGED, active_memory, driving, on_ranks
from support.models import stock_greedy, tokens_for
from support.serving import opened
from support.sight import noise, write_qwen

both_modes = pytest.mark.parametrize("mode", ["tensor", "pipeline"])


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *(("tensor", name) for name in ("gpt_oss", "granitemoe", "gemma3_text", "deepseek_v3")),
        *(("pipeline", name) for name in ("gemma3n", "gpt_neox", "nemotron_h", "talkie")),
    ],
)
def test_logprobs_equal_the_stock_models(tmp_path, mode, name):
    """`just architectures` checks all the others."""
    assert architectures.check(architectures.write(tmp_path, name), on_ranks(mode)) == "packed"


@both_modes
@pytest.mark.parametrize(("kind", "layout"), [("llama", PAGED), ("llama", {}), ("hybrid", {})])
@pytest.mark.usefixtures("short_hits")
def test_a_cached_prefix_serves_on_every_rank(tiny, mode, kind, layout):
    prompt = tokens_for(0, 40)
    with driving(tiny(kind), layout | on_ranks(mode)) as driver:
        longer = prompt + driver.generate(prompt, 3) + tokens_for(1, 5)
        driver.generate(tokens_for(2, 50), 2)  # over where the first row's KV was
        assert driver.generate(longer, 4) == stock_greedy(tiny(kind), longer, 4)
        assert driver.last.cached >= 39


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("mode", "kind", "changes"),
    [
        ("tensor", "qwen3", {"num_key_value_heads": 1}),
        ("tensor", "latent", {"n_shared_experts": 1}),
        ("pipeline", "gemma2", {}),
    ],
)
async def test_an_adapter_equals_its_merged_model(tiny, tmp_path, mode, kind, changes):
    folder, prompt = tiny(kind, **changes), tokens_for(0, 9)
    adapter, merged = write_adapter(tmp_path, folder, 0, targets=("_proj",))
    request = Request(prompt=prompt, max_tokens=6, temperature=0, ignore_eos=True)
    async with opened(folder, on_ranks(mode) | {"adapters.tuned": adapter}) as runtime:
        got = await runtime.generate(replace(request, adapter="tuned"))
        await runtime.unmount_adapter("tuned")
        plain = await runtime.generate(request)
    assert list(got.tokens) == stock_greedy(merged, prompt, 6) != list(plain.tokens)
    assert list(plain.tokens) == stock_greedy(folder, prompt, 6)


@pytest.mark.skipif(ON_CUDA, reason="MLX takes minutes to build quantised products there")
@both_modes
def test_weights_are_quantised_as_in_one_process(tiny, mode):
    settings, prompt = {"model.quantize": 4, "model.activations": "float"}, tokens_for(0, 9)
    with driving(tiny(), settings) as driver:
        want = driver.generate(prompt, 8)
    with driving(tiny(), settings | on_ranks(mode)) as driver:
        assert driver.generate(prompt, 8) == want != stock_greedy(tiny(), prompt, 8)


@both_modes
def test_a_rank_holds_half_of_the_weights_and_of_the_kv(tiny, mode):
    folder = tiny(num_hidden_layers=4, hidden_size=256, intermediate_size=1024)

    def held(settings):
        before = active_memory()
        with driving(folder, settings) as driver:
            weights = active_memory() - before
            driver.start(tokens_for(0, 1000))
            driver.settle()
            return weights, active_memory() - before - weights, driver.stats.kv_bytes

    for own, whole in zip(held(on_ranks(mode)), held({}), strict=True):
        assert 0.4 < own / whole < 0.6


def test_every_stage_has_a_forward_and_a_row_may_leave_from_one(tiny):
    prompts = [tokens_for(seed, 1) for seed in range(4)]
    with driving(tiny(), on_ranks("pipeline")) as driver:
        rows = {driver.open(1): [] for _ in prompts}
        for row, prompt in zip(rows, prompts, strict=True):
            driver.send(row, prompt, steps=6)
        begun = []
        while not (answers := driver.tick()):
            begun += [[share.row for share in shares] for shares in driver.report.forwards]
        assert (begun, list(answers)) == ([[0, 1], [2, 3]], [0, 1])
        driver.close(2)
        while answers or driver.engine.busy:
            for row, outcome in answers.items():
                rows[row] += outcome.tokens
            answers = driver.tick()
        want = [stock_greedy(tiny(), prompt, 6) for prompt in prompts]
        assert list(rows.values()) == [*want[:2], [], want[3]]


def test_an_error_of_rank_zero_alone_costs_only_a_retry(tiny):
    prompt = tokens_for(0, 9)
    with driving(tiny(), on_ranks("pipeline")) as driver:
        rows = [driver.start(prompt), driver.start(prompt[:5])]
        runner = driver.engine.target.runner
        with mock.patch.object(runner, "logits", side_effect=MemoryError) as logits:
            while not logits.called:
                driver.tick()
        answers = driver.settle()
        assert list(answers[rows[0]].tokens) == stock_greedy(tiny(), prompt, 1)


@pytest.mark.parametrize(
    ("mode", "sums", "sent", "received"), [("tensor", 4, 0, 0), ("pipeline", 0, 1, 1)]
)
def test_a_step_moves_what_the_manual_says(tiny, monkeypatch, mode, sums, sent, received):
    """Two layers that are 64 wide, and one row: `sent` and `received` count hidden states."""
    moved = Counter()

    def count(name, stock):
        def call(first, *rest, **options):
            result = stock(first, *rest, **options)
            moved[name, result.nbytes] += 1
            return result

        monkeypatch.setattr(mx.distributed, name, call)

    with driving(tiny(), on_ranks(mode) | {"composition.compiled_decode": False}) as driver:
        row = driver.start(tokens_for(0, 9))
        driver.settle()
        for name in ("all_sum", "all_gather", "send", "recv"):
            count(name, getattr(mx.distributed, name))
        driver.ask(row, [5])
        monkeypatch.undo()
    frames = {("send", 4 * FRAME): 1, ("recv", 4 * FRAME): received}
    states = {("all_sum", 256): sums, ("send", 256): sent, ("recv", 256): received}
    assert moved == Counter(frames | states)


def test_the_budget_is_that_of_the_tightest_rank(tiny, monkeypatch):
    with driving(tiny(), on_ranks("tensor") | {"memory.kv_budget": "1MiB"}) as driver:
        assert (driver.info.kv_budget, driver.info.max_context) == (2**20, 1024)
    # Only rank 0 is told that it has more.
    monkeypatch.setattr("stepfuse.runtime.loading.resources.byte_count", lambda _: 2**30)
    with driving(tiny(), on_ranks("tensor") | {"memory.kv_budget": "1MiB"}) as driver:
        assert (driver.info.kv_budget, driver.info.max_context) == (2**20, 1024)


@pytest.mark.parametrize(
    ("mode", "kind", "changes", "message"),
    [
        ("tensor", "gemma2", {}, 'no way to shard it; use the mode "pipeline"'),
        (
            "tensor",
            "llama",
            {"num_attention_heads": 9, "num_key_value_heads": 3},
            '9 heads and 3 KV heads can\'t be split evenly; use 3 ranks, or the mode "pipeline"',
        ),
        ("tensor", "llama", {"bits": 4, "intermediate_size": 96}, "96 inputs .* groups of 32; use"),
        ("pipeline", "llama", {"num_hidden_layers": 1}, 'stages than 1; .* the mode "tensor"'),
        ("pipeline", "own caches", {}, "keeps its own caches .* serve it from one process"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_what_would(tiny, mode, kind, changes, message):
    with pytest.raises(ConfigError, match=message), driving(tiny(kind, **changes), on_ranks(mode)):
        pass


def test_a_rank_with_other_code_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("stepfuse.runtime.distributed.agreement._code", lambda: "another commit")
    message = "rank 1 and rank 0 differ in their version of stepfuse"
    with pytest.raises(ConfigError, match=message), driving(tiny(), on_ranks("tensor")):
        pass


def test_rank_zero_hears_that_another_rank_could_not_load(tiny, tmp_path):
    """The other rank is given a folder that is empty."""
    settings = on_ranks("pipeline") | {"model.id": tmp_path}
    with pytest.raises(ModelError, match="rank 1 couldn't load"), driving(tiny(), settings):
        pass


@pytest.mark.anyio
async def test_images_heads_and_embedders_are_refused_by_name(tmp_path, headed, pooling):
    write_qwen(tmp_path, "qwen3_vl")
    content = [{"type": "image", "image": noise(0, 56, 56)}]
    async with opened(tmp_path, on_ranks("pipeline")) as runtime:
        with pytest.raises(RequestError, match=r"distributed.mode, and images need one process"):
            await runtime.generate(Request(messages=[{"role": "user", "content": content}]))
        with pytest.raises(ConfigError, match="another runtime in this process"):
            async with opened(tmp_path, on_ranks("pipeline")):
                pass
    target, head = headed("eagle3")
    for folder, settings, error, message in [
        (target, {"composition.draft.model": head}, ModelError, "a draft head can't be used with"),
        (pooling("bert"), {}, ConfigError, "is for a model that generates text"),
        (target, {"distributed.local_ranks": 3}, ConfigError, "only once, and this one has had 2"),
    ]:
        with pytest.raises(error, match=message):
            async with opened(folder, on_ranks("pipeline") | settings):
                pass
