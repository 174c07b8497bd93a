"""A head that is built to be right is accepted every time, whatever a request brings."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from msgspec.structs import replace

from stepfuse import Request
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.engine.messages import Costs
from support import sight
from support.adapters import write_adapter
from support.engines import DIRECT, ON_CPU, ON_CUDA, needs_cuda
from support.heads import LOUD, TOPIC_WIDTH, TOPICS
from support.models import tokens_for
from support.serving import assert_same, engine_of, opened, serving

pytestmark = pytest.mark.usefixtures("short_hits")
FASTEST = DIRECT if ON_CPU or ON_CUDA else {}
NO_DRAFTS = FASTEST | {"composition.draft": False}
ON_TOPIC = dict.fromkeys(TOPICS, -100)
SCHEMA = {
    "type": "object",
    "properties": {"the river": {"type": "array", "items": {"type": "integer"}, "minItems": 30}},
    "required": ["the river"],
}


def prompt_on(topic, length=40):
    return [topic, *tokens_for(length, length - 1)]


def complete(server, prompt, **fields):
    """Returns the text, and the counts of how it was made."""
    body = {"model": "m", "prompt": prompt, "max_tokens": 34, "seed": 0, "logit_bias": ON_TOPIC}
    usual = {} if "response_format" in fields else {"ignore_eos": True}
    reply = (
        server.http.post("/v1/completions", json=body | usual | fields).raise_for_status().json()
    )
    usage = reply["usage"]
    return reply["choices"][0]["text"], usage["execution"] | usage["prompt_tokens_details"]


def assert_all_accepted(counts, most_steps=12):
    assert counts["accepted_tokens"] == counts["proposed_tokens"] > 0
    assert counts["steps"] <= most_steps


def in_each_situation(server):
    """Yields each situation's name with its reply."""
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    yield "sampled", complete(server, prompt_on(0))
    yield "cached", complete(server, prompt_on(0), seed=1, top_p=0.9, logprobs=2)
    yield "greedy", complete(server, prompt_on(1, 9), temperature=0)
    yield "masked", complete(server, prompt_on(1), response_format=form)
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda at: complete(server, prompt_on(at % 2, 20 + at)), range(4))
        yield from ((f"together {at}", reply) for at, reply in enumerate(replies))


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        *((name, None) for name in ("qwen3-next", "deepseek", "glm", "dflash", "assistant")),
        *((name, 4) for name in ("qwen3.5", "eagle3")),
        # On a CPU, the quantised forms stand for these too.
        *(pytest.param(name, None, marks=needs_cuda) for name in ("qwen3.5", "eagle3")),
    ],
)
def test_through_the_server(headed, tmp_path, name, bits):
    pair = headed(name, right=True, bits=bits)
    usual = {"composition.grammar_jump": True}
    with serving(pair.model, usual | NO_DRAFTS) as server:
        wants = {situation: text for situation, (text, _) in in_each_situation(server)}
    assert len(set(wants.values())) == len(wants)
    settings = pair.settings | usual | FASTEST | {"memory.prefix_cache_dir": tmp_path}
    with serving(pair.model, settings) as server:
        for situation, (text, counts) in in_each_situation(server):
            assert text == wants[situation], situation
            assert_all_accepted(counts, 16 if situation == "masked" else 12)
            assert counts["cached_tokens"] == 39 or situation != "cached"
            assert counts["forced_tokens"] or situation != "masked"
        assert server.metric("draft_forwards_total") > 0
    with serving(pair.model, settings) as server:
        text, counts = complete(server, prompt_on(0))
    assert (text, counts["cached_tokens"]) == (wants["sampled"], 39)
    assert_all_accepted(counts)


def request_on(topic, **fields):
    usual = {"seed": 0, "max_tokens": 60, "ignore_eos": True, "logit_bias": ON_TOPIC}
    return Request(prompt=prompt_on(topic), **usual | fields)


def assert_right(result):
    assert result.usage.accepted_tokens == result.usage.proposed_tokens > 20


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["qwen3.5", "eagle3", "dflash", "assistant"])
async def test_after_preemption_a_resume_and_another_proposers_rounds(headed, name):
    pair, request = headed(name, right=True), request_on(0, logprobs=1)
    async with opened(pair.model, NO_DRAFTS) as runtime:
        want = await runtime.generate(request)
    async with opened(pair.model, pair.settings | FASTEST) as runtime:
        async with runtime.stream(request) as events:
            await anext(events), await anext(events)
            checkpoint = events.checkpoint()
        async with runtime.resume(checkpoint) as events:
            assert_same(got := await events.result(), want)
        assert_right(got)

        def now_and_then(tokens, limit):
            return want.tokens[len(tokens) - 40 :][:2] if len(tokens) % 8 < 3 else []

        assert_same(got := await runtime.generate(replace(request, propose=now_and_then)), want)
        assert_right(got)
        assert runtime.batch.metrics.accepted["custom"] > 0

        engine = engine_of(runtime)
        run_round, scheduler, rounds = engine.run_round, engine.target.scheduler, iter(range(999))

        def preempting(messages):
            for row in list(scheduler.started) if next(rounds) % 4 == 2 else ():
                scheduler.preempt(row)
                scheduler.preemptions += 1
            return run_round(messages)

        engine.run_round = preempting
        assert_same(got := await runtime.generate(request), want)
        assert_right(got)
        assert runtime.batch.stats.preemptions > 0


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["qwen3.5", "eagle3"])
async def test_with_penalties_and_quantised_kv(headed, name):
    pair, request = headed(name, right=True), request_on(0, frequency_penalty=1.5)
    settings = {"composition.kv": {"override": 8, "quantized_kv_start": 50}}
    async with opened(pair.model, NO_DRAFTS | settings) as runtime:
        want = await runtime.generate(request)
    async with opened(pair.model, pair.settings | FASTEST | settings) as runtime:
        assert_same(got := await runtime.generate(request), want)
    assert got.usage.accepted_tokens > 35


@pytest.mark.parametrize("name", ["qwen3.5", "eagle3", "dflash"])
def test_rows_with_and_without_an_adapter(headed, tmp_path, name):
    pair = headed(name, right=True)
    adapter, _ = write_adapter(tmp_path, pair.model, 0, ("o_proj",))
    tensors = mx.load(file := str(adapter / "adapters.safetensors"))
    for key in filter(lambda key: key.endswith("lora_b"), tensors):  # so that it changes the topic
        tensors[key] *= LOUD * (mx.arange(64) < TOPIC_WIDTH)
    for key in sorted(tensors)[2:]:
        del tensors[key]
    mx.eval(tensors)
    mx.save_safetensors(file, tensors)
    settings = pair.settings | FASTEST | {"adapters.tuned": adapter}
    with serving(pair.model, settings) as server, ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda m: complete(server, prompt_on(0), model=m), ("m", "tuned")))
    assert replies[0][0] != replies[1][0]
    for _, counts in replies:
        assert_all_accepted(counts)


def test_with_images(headed, tmp_path):
    pair = headed("qwen3.5", right=True, model=sight.write_qwen(tmp_path, "qwen3_5"))
    texts = []
    with serving(pair.model, pair.settings | FASTEST) as server:
        for seed in range(2):
            url = sight.data_url(sight.encoded(sight.noise(seed, 84, 56)))
            content = [{"type": "image_url", "image_url": {"url": url}}]
            body = {"messages": [{"role": "user", "content": content}], "logit_bias": ON_TOPIC}
            body |= {"model": "m", "max_tokens": 34, "seed": 0, "ignore_eos": True}
            reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
            assert_all_accepted(reply["usage"]["execution"])
            texts.append(json.dumps(reply["choices"]))
    assert texts[0] != texts[1]


@pytest.fixture
def costs(monkeypatch):
    """Replaces the measured costs, which depend on the machine."""

    def fix(**changes):
        usual = Costs(fixed=1.0, per_token=0.02, draft_fixed=0.05, draft_per_token=0.0)
        monkeypatch.setattr(Engine, "_costs", lambda _: replace(usual, **changes))

    fix()
    return fix


@pytest.mark.anyio
async def test_the_preset_drafts_with_a_checkpoints_own_head_until_that_is_a_loss(headed, costs):
    request, auto = request_on(0, max_tokens=300), {"composition.preset": "auto"}
    async with opened(headed("qwen3.5", right=True).model, auto) as runtime:
        assert (await runtime.generate(request)).usage.steps < 90
        costs(rows=2000)
        await runtime.generate(replace(request, max_tokens=2))
        assert (await runtime.generate(request)).usage.proposed_tokens == 0
    costs()
    async with opened(headed("qwen3.5").model, auto | {"composition.echo": False}) as runtime:
        useless = [await runtime.generate(replace(request, temperature=0)) for _ in range(3)]
        together = await runtime.generate(replace(request, temperature=0, n=8))
    assert 0 < together.usage.proposed_tokens <= 6, "one row's probe serves for all"
    assert 0 < useless[2].usage.proposed_tokens <= 6, "later requests only probe, and seldom"


@pytest.mark.anyio
@pytest.mark.usefixtures("costs")
@pytest.mark.parametrize("other", ["echo", "prediction"])
async def test_a_head_and_another_proposer_are_weighed_by_their_gain(headed, other):
    pair = headed("eagle3", right=True)
    settings = pair.settings | {"composition.draft.adaptive": True}
    letters = dict.fromkeys(range(70, 73), 100)

    async def shares(runtime, **fields):
        request = request_on(0, max_tokens=300, **fields)
        if other == "prediction":
            wrong = replace(request, seed=1)
            request = replace(request, prediction=(await runtime.generate(wrong)).text)
        runtime.batch.metrics.proposed.clear()
        await asyncio.wait_for(runtime.generate(request), 60)
        return runtime.batch.metrics.proposed[other], runtime.batch.metrics.proposed["draft"]

    async with opened(pair.model, settings | {"composition.echo": other == "echo"}) as runtime:
        own, drafts = await shares(runtime, logit_bias=letters, temperature=20)
        assert drafts > 4 * own, "short repeats come by chance, and the head does better"
        own, drafts = await shares(runtime, logit_bias={70: 100})
        assert own > 4 * drafts, "a long run beats three drafts"
