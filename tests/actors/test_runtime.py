"""The embedded runtime, and the invariants that hold between requests."""

import asyncio
import gc
import json
import random
import subprocess
import sys
import threading
from contextlib import AsyncExitStack

import anyio
import httpx
import mlx.core as mx
import pytest
from msgspec.structs import replace
from starlette.applications import Starlette

import stepfuse
from stepfuse import Delta, Done, Request, Runtime
from stepfuse.actors.grammar.matcher import Matcher
from stepfuse.runtime.backends import startup
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.engine.messages import Open, Step
from stepfuse.runtime.sampling.types import Sampling
from support.engines import PAGED
from support.models import EOS, stock_greedy, tokens_for
from support.serving import assert_same, engine_of, evictions_of, opened, until

pytestmark = pytest.mark.anyio
ENDLESS = Request(prompt="The", ignore_eos=True, seed=0)
SHORT = Request(prompt="The river", max_tokens=8, ignore_eos=True, seed=1)
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}


def random_request(draw):
    shared = tokens_for(0, draw.choice([0, 0, 40, 400]))
    options = [
        {"temperature": 0},
        {"top_p": 0.8, "top_k": 30},
        {"min_p": 0.05, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"logit_bias": {EOS: 3.0}, "stop": ["e", "th"]},
        {"grammar": SCHEMA},
        {"n": 3},
        {"prompt_logprobs": True},
    ]
    return Request(
        prompt=shared + tokens_for(draw.randrange(10**6), draw.choice([1, 5, 30, 280])),
        max_tokens=draw.randint(1, 40),
        seed=draw.randrange(100),
        logprobs=draw.choice([None, 2]),
        **draw.choice(options) | draw.choice(options),
    )


@pytest.fixture(scope="module", params=["qwen3", "gemma3"])
async def traffic(request, tiny):
    """A model, and random requests with the reply that each gets alone."""
    folder, draw = tiny(request.param), random.Random(request.param)
    requests = [random_request(draw) for _ in range(24)]
    plain = {
        "composition.compiled_decode": False,
        "composition.max_rows": 1,
        "memory.prefix_cache": False,
    }
    async with opened(folder, plain) as runtime:
        return folder, [(each, await runtime.generate(each)) for each in requests]


@pytest.mark.parametrize(
    "settings",
    [
        {"composition": {"max_rows": 3, "vector_greedy_sampling": False}},
        {"composition": {"preset": "auto", "mixed_token_budget": 50}},
        PAGED | {"composition.mixed_prefill": True, "memory.kv_budget": "2500kB"},
        {"memory.kv_budget": "2500kB"},
    ],
    ids=["few-rows", "auto", "paged-tight", "unpaged-tight"],
)
async def test_random_traffic_gives_solo_outputs_and_leaks_nothing(traffic, settings):
    (folder, solo), draw = traffic, random.Random(str(settings))

    async def client(request, want, after, leave_after):
        await until(lambda: runtime.batch.stats.forwards >= after or not runtime.batch.stats.rows)
        if leave_after is None:
            assert_same(await runtime.generate(request), want)
            return
        async with runtime.stream(request) as events:
            for _ in range(leave_after):
                await anext(events, None)

    async with opened(folder, settings) as runtime:
        tasks_before, evictions = len(asyncio.all_tasks()), evictions_of(runtime)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(runtime.generate, replace(ENDLESS, max_tokens=60))
            await until(lambda: runtime.batch.stats.rows)
            for request, want in draw.sample(solo, len(solo)):
                tasks.start_soon(
                    client, request, want, draw.randrange(60), draw.choice([None] * 5 + [0, 3])
                )
        await until(
            lambda: not runtime.batch.stats.rows and len(asyncio.all_tasks()) == tasks_before
        )
        load, memory = runtime.batch.stats, engine_of(runtime).memory
        assert evictions or "memory.kv_budget" not in settings, "the budget is not tight"
        assert load.forward_rows > 1.2 * load.forwards
        assert not memory._live


async def test_greedy_equals_the_stock_model_and_streams_as_it_joins(tiny):
    request = Request(prompt=tokens_for(0, 40), max_tokens=20, temperature=0, ignore_eos=True)
    async with opened(tiny()) as runtime:
        result = await runtime.generate(request)
        async with runtime.stream(request) as stream:
            events = [event async for event in stream]
    assert list(result.tokens) == stock_greedy(tiny(), request.prompt, 20)
    assert [type(event) for event in events] == [Delta] * 20 + [Done]
    assert "".join(event.text for event in events[:-1]) == result.text
    assert events[-1].usage == stepfuse.Usage(
        prompt_tokens=40, cached_tokens=39, completion_tokens=20, steps=20
    )


async def test_unread_streams_and_many_choices_block_nobody(tiny):
    async with opened(tiny(), {"composition.max_rows": 2}) as runtime, AsyncExitStack() as stack:
        unread = [await stack.enter_async_context(runtime.stream(ENDLESS)) for _ in range(5)]
        result = await runtime.generate(replace(SHORT, n=7))
        assert len({choice.tokens for choice in result.choices}) == 7
        assert all(stream.usage.completion_tokens < 40 for stream in unread)
        resumed = [(await anext(unread[0])).tokens[0] for _ in range(60)]
        alone = await runtime.generate(replace(ENDLESS, max_tokens=60))
        assert tuple(resumed) == alone.tokens


async def test_cancelling_a_task_frees_its_row(tiny):
    async with opened(tiny()) as runtime:
        task = asyncio.create_task(runtime.generate(ENDLESS))
        await until(lambda: runtime.batch.stats.forwards > 3)
        task.cancel()
        forwards = runtime.batch.stats.forwards
        await until(lambda: not runtime.batch.stats.rows)
        assert runtime.batch.stats.forwards <= forwards + 2


async def test_a_slow_or_failing_grammar_affects_only_its_request(tiny, monkeypatch):
    gate = threading.Event()

    def stuck(self):
        gate.wait()
        raise RuntimeError("broken")

    monkeypatch.setattr(Matcher, "_timed_mask", stuck)
    async with (
        opened(tiny()) as runtime,
        runtime.stream(Request(prompt="a", grammar=SCHEMA)) as slow,
    ):
        assert len((await runtime.generate(SHORT)).tokens) == 8
        gate.set()
        with pytest.raises(stepfuse.GenerationError, match="broken"):
            await slow.result()
        assert await anext(slow, None) is None
        assert len((await runtime.generate(SHORT)).tokens) == 8


def opening_for(runtime):
    name = runtime.config.model.id
    return Open(sampling=Sampling(), seed=0, choice=0, prompt_length=1, request=0, model=name)


async def test_rows_whose_steps_trickle_in_stay_in_one_forward(tiny, monkeypatch):
    monkeypatch.setattr("stepfuse.actors.batch._PATIENCE", 1)

    async def dawdle(row, seconds):
        await row.ask(Step(known=(5,)))
        await anyio.sleep(seconds)
        await row.ask(Step(known=(6,)))
        row.close()

    async with opened(tiny()) as runtime:
        opening = opening_for(runtime)
        rows = runtime.batch.open([replace(opening, scope=str(at)) for at in range(5)], None)
        await asyncio.gather(*(dawdle(row, 0.3 * at) for at, row in enumerate(rows)))
        assert runtime.batch.stats.forwards == 2


async def test_no_row_waits_for_one_that_closed_during_its_forward(tiny, monkeypatch):
    monkeypatch.setattr("stepfuse.actors.batch._PATIENCE", 3600)
    run_round, gate = Engine.run_round, threading.Event()
    async with opened(tiny()) as runtime:
        monkeypatch.setattr(Engine, "run_round", lambda *given: gate.wait(60) and run_round(*given))
        opening = opening_for(runtime)
        gone, kept = runtime.batch.open([replace(opening, scope=name) for name in "ab"], None)
        gone.send(Step(known=(5,)))
        kept.send(Step(known=(5,)))
        await anyio.sleep(0.05)
        gone.close()
        await anyio.sleep(0.05)
        gate.set()
        with anyio.fail_after(30):
            assert (await kept.ask(Step(known=(await kept.outcome()).tokens))).target_length == 2


async def test_priority_reaches_the_scheduler_over_http(tiny, monkeypatch):
    run_round, gate, ended = Engine.run_round, threading.Event(), []
    async with opened(tiny(), {"composition.max_rows": 1}) as runtime:
        monkeypatch.setattr(Engine, "run_round", lambda *given: gate.wait(60) and run_round(*given))
        transport = httpx.ASGITransport(stepfuse.create_app(runtime))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as http:

            async def post(priority):
                body = {"prompt": "a", "max_tokens": 20, "ignore_eos": True, "priority": priority}
                reply = await http.post("/v1/completions", json=body)
                ended.append((priority, reply.status_code))

            await post("high")
            async with anyio.create_task_group() as tasks:
                for count, priority in enumerate((3, 0, -2), 1):
                    tasks.start_soon(post, priority)
                    await until(lambda count=count: len(runtime._streams) == count)
                await anyio.sleep(0.05)
                gate.set()
    assert ended == [("high", 400), (-2, 200), (0, 200), (3, 200)]


async def test_a_row_may_close_before_an_immediate_answer(tiny):
    async with opened(tiny()) as runtime:
        opening = opening_for(runtime)
        (row,) = runtime.batch.open([opening], None)
        asking = row.ask(Step(known=()))
        asking.send(None)  # it has asked, and the batch actor has yet to hear it
        row.close()
        asking.close()
        assert len((await runtime.generate(SHORT)).tokens) == 8


@pytest.mark.parametrize("change", [{"text_config": "x"}, {"model_type": ["a"]}], ids=str)
async def test_a_malformed_config_json_is_named(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(change))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(stepfuse.ModelError, match=f"config.json: {next(iter(change))}"):
        async with opened(tmp_path):
            pass


@pytest.mark.skipif(startup.start().kind == "cuda", reason="a GPU's memory is kept")
async def test_an_idle_runtime_gives_its_spare_buffers_back(tiny, monkeypatch):
    async with opened(tiny()) as runtime:
        async with runtime.stream(ENDLESS) as stream:
            await anext(stream)
            assert mx.get_cache_memory() > 0
            monkeypatch.setattr("stepfuse.runtime.engine.loop.IDLE_SECONDS", 0.5)
        await until(lambda: mx.get_cache_memory() == 0)


async def test_the_loop_runs_during_a_forward_and_mlx_stays_on_one_thread(tiny, monkeypatch):
    step, threads, gate = Engine.run_round, set(), threading.Event()

    def gated(self, messages):
        threads.add(threading.current_thread().name)
        assert gate.wait(60)
        return step(self, messages)

    async with opened(tiny()) as runtime:
        monkeypatch.setattr(Engine, "run_round", gated)
        async with runtime.stream(SHORT) as events:
            await until(lambda: threads)
            gate.set()
            await events.result()
    assert threads == {"stepfuse-device"}


async def test_it_reopens_and_leaves_no_thread_or_memory(tiny):
    folder = tiny()
    gc.collect()
    before = mx.get_active_memory()
    results = []
    for _ in range(3):
        async with Runtime.open(folder) as runtime:
            results.append((await runtime.generate(SHORT)).tokens)
        await until(
            lambda: all(thread.name != "stepfuse-device" for thread in threading.enumerate())
        )
        assert mx.get_active_memory() - before < 10_000
    assert len(set(results)) == 1
    with pytest.raises(stepfuse.UnavailableError):
        await runtime.generate(SHORT)


async def test_a_device_that_fails_every_call_fails_the_start_and_hangs_nothing(tiny, monkeypatch):
    def faulted(*_):
        raise RuntimeError("an illegal memory access was encountered")

    folder = tiny()
    monkeypatch.setattr(Engine, "launch", faulted)
    monkeypatch.setattr(mx, "clear_streams", faulted)
    opening = asyncio.ensure_future(opened(folder).__aenter__())
    await until(opening.done)
    assert "illegal memory access" in str(opening.exception())


async def test_closing_ends_running_requests_and_errors_pass_unwrapped(tiny):
    async def fail_inside():
        async with opened(tiny()) as runtime:
            tasks.append(asyncio.create_task(runtime.generate(ENDLESS)))
            await until(lambda: runtime.batch.stats.forwards)
            raise KeyError("the caller's own")

    tasks = []
    with pytest.raises(KeyError):
        await fail_inside()
    with pytest.raises(stepfuse.UnavailableError):
        await tasks[0]


async def test_cancelling_the_owner_closes_the_runtime(tiny):
    ready = asyncio.Event()

    async def owner():
        async with opened(tiny()):
            ready.set()
            await anyio.sleep_forever()

    task = asyncio.create_task(owner())
    await ready.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await until(lambda: all(thread.name != "stepfuse-device" for thread in threading.enumerate()))


async def test_the_queue_is_bounded(tiny):
    async with opened(tiny(), {"server.limits.queue": 1}) as runtime:
        async with runtime.stream(ENDLESS):
            with pytest.raises(stepfuse.OverloadedError):
                await runtime.generate(SHORT)
        await until(lambda: not runtime.batch._rows)
        assert (await runtime.generate(SHORT)).tokens


async def test_the_app_mounts_under_a_prefix_and_health_reflects_the_batch_actor(tiny, monkeypatch):
    async with opened(tiny()) as runtime:
        host = Starlette()
        host.mount("/llm", stepfuse.create_app(runtime))
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(host), base_url="http://test/llm"
        ) as http:
            body = {"prompt": "a", "max_tokens": 2}
            assert (await http.post("/v1/completions", json=body)).status_code == 200
            assert (await http.get("/health")).status_code == 200
            monkeypatch.setattr(Engine, "run_round", lambda *_: 1 / 0)
            assert (await http.post("/v1/completions", json=body)).status_code == 503
            assert (await http.get("/health")).status_code == 503


def test_importing_starts_and_configures_nothing():
    script = """
import logging, signal, sys, threading, structlog, stepfuse
from stepfuse import *
assert not {"mlx.core", "transformers", "outlines"} & set(sys.modules)
assert threading.active_count() == 1 and not logging.root.handlers and not structlog.is_configured()
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
import resource
limit = resource.getrlimit(resource.RLIMIT_NOFILE)
stepfuse.runtime.backends.startup.import_mlx_lm()
assert resource.getrlimit(resource.RLIMIT_NOFILE) == limit
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
