"""Several models in one runtime: loading, unloading, memory and turns."""

import asyncio
import gc
import io
import json
import re
import shutil
import threading
import time
import weakref
from contextlib import AsyncExitStack
from itertools import groupby
from types import SimpleNamespace

import anyio
import mlx.core as mx
import pytest

from stepfuse import (
    ConfigError,
    ModelError,
    OverloadedError,
    Request,
    RequestError,
    Runtime,
    UnavailableError,
)
from stepfuse.actors.models import text_side
from stepfuse.config.long_work import pause
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.loading import assembly
from support.adapters import write_adapter
from support.engines import PAGED, active_memory, needs_cpu
from support.hub import local_hub
from support.models import stock_greedy, tokens_for
from support.pooling import prose
from support.serving import engine_of, opened, until

pytestmark = pytest.mark.anyio
PROMPT = tokens_for(0, 12)
TOKEN_BYTES = 2048


def ask(model=None, prompt=PROMPT, count=6, **more):
    return Request(
        model=model, prompt=prompt, max_tokens=count, temperature=0, ignore_eos=True, **more
    )


def endless(model=None):
    return ask(model, count=20_000)


def states(runtime):
    """A letter for each model. A capital one is still on its way there."""
    letters = {"loaded": "l", "loading": "L", "unloaded": "u", "unloading": "U", "failed": "f"}
    return "".join(letters[model.state] for model in runtime.registry.all)


@pytest.fixture(scope="module")
def three(tiny):
    """Opens the default model and `b` and `c`, which have its shape and other weights."""

    def opening(settings=None, layout=PAGED):
        own = {name: {"id": tiny(seed=at), "dtype": "float32"} for at, name in enumerate("bc", 1)}
        named = {name: table | layout for name, table in own.items()}
        return opened(tiny(), layout | {"models": named} | (settings or {}))

    return opening


@pytest.fixture(scope="module")
async def weights(three):
    async with three() as runtime:
        return runtime.capabilities["weight_bytes"]


async def test_each_answers_as_it_does_alone_and_loads_once(three, tiny):
    async with three({"models.c.aliases": ["see"], "models.c.sampling.max_tokens": 2}) as runtime:
        assert states(runtime) == "luu"
        names = [None, "b", "c", "b", "see", "b"]
        results = await asyncio.gather(*(runtime.generate(ask(name)) for name in names))
        for seed, result in zip([0, 1, 2, 1, 2, 1], results, strict=True):
            assert list(result.tokens) == stock_greedy(tiny(seed=seed), PROMPT, 6)
        assert [model.loads for model in runtime.registry.all] == [1, 1, 1]
        assert len((await runtime.generate(ask("c", count=None))).tokens) == 2


async def test_only_configured_names_are_served(three, tiny):
    async with three() as runtime:
        said = dict.fromkeys(("org/model", "../b"), "is not served")
        for name, message in (said | {str(tiny(seed=1)): "another name; ask for 'b'"}).items():
            with pytest.raises(RequestError, match=message) as refusal:
                await runtime.generate(ask(name))
            assert refusal.value.code == "model_not_found"
        with pytest.raises(RequestError, match="model: expected str"):
            await runtime.generate(ask(["b"]))
        assert states(runtime) == "luu"


def pending_random_draws():
    mx.export_to_dot(graph := io.StringIO(), *mx.random.state)
    return graph.getvalue()


async def test_an_idle_model_goes_with_all_its_memory_and_comes_back(three, pooling):
    idle = {
        "models.b.idle_seconds": 0.02,
        "models.e": {"id": pooling("bert"), "idle_seconds": 0.02},
    }
    async with three(idle) as runtime:
        found, counts = [], []
        for _ in range(3):
            async with runtime.stream(endless("b")) as events:
                await runtime.embed("tide")
                await until(lambda: states(runtime) == "lluu")  # b is unread, and still in use
                vocabulary = weakref.ref(runtime.registry.all[1].loaded.generation.vocabulary)
            del events
            await until(lambda: states(runtime) == "luuu")
            gc.collect()
            assert vocabulary() is None
            found.append(await runtime.batch.device.call(active_memory))
            counts.append(runtime.batch.stats_of("e").forwards)
        assert (runtime.batch.stats.kv_bytes, runtime.batch.stats.rows) == (0, 0)
        assert "->" not in await runtime.batch.device.call(pending_random_draws)
    assert max(found[1:]) - min(found[1:]) <= 64  # the random key may lie in a larger buffer
    assert counts == [1, 2, 3]


async def test_the_idle_model_that_was_used_longest_ago_makes_way(three, weights):
    async with three({"memory.budget": int(2.5 * weights)}) as runtime:
        for name, after in [("b", "llu"), (None, "llu"), ("c", "lul"), ("b", "ull"), (None, "llu")]:
            await runtime.generate(ask(name))
            await until(lambda: not any(model.users for model in runtime.registry.all))
            assert states(runtime) == after
        assert runtime.capabilities["models"]["c"]["max_context"] > 0


async def test_cached_prefixes_go_before_a_model_does(three, weights):
    room = 600 * TOKEN_BYTES
    async with three({"memory.budget": 2 * weights + room}) as runtime:
        for seed in range(12):
            await runtime.generate(ask(prompt=tokens_for(seed, 90)))
        await until(lambda: runtime.batch.stats.cached_prefixes > 8)
        assert runtime.batch.stats.kv_bytes > room
        await runtime.generate(ask("b"))
        assert (states(runtime), runtime.batch.stats.kv_bytes <= room) == ("llu", True)
        await runtime.generate(ask("b", tokens_for(0, 500)))
        assert (states(runtime), runtime.batch.stats.kv_bytes <= room) == ("llu", True)
        assert runtime.batch.stats_of(runtime.registry.default.name).kv_bytes < room / 4


async def test_an_idle_model_makes_way_for_a_row(three, weights, tiny):
    async with three({"memory.budget": 2 * weights + 100 * TOKEN_BYTES}) as runtime:
        result = await runtime.generate(ask("b", prompt := tokens_for(0, 250)))
        assert list(result.tokens) == stock_greedy(tiny(seed=1), prompt, 6)
        assert states(runtime) in ("ulu", "Ulu")  # the row may end before the unloading does
        await until(lambda: states(runtime) == "ulu")


async def test_a_model_in_use_stays_and_the_newcomer_waits_or_is_told_why(three, weights):
    settings = {"memory.budget": int(1.9 * weights), "memory.wait_seconds": 0.6}
    async with three(settings) as runtime:
        async with runtime.stream(endless()) as events:
            with pytest.raises(
                UnavailableError, match=r"no memory to load b while.*memory\.budget"
            ):
                await runtime.generate(ask("b"))
            assert states(runtime) == "luu"
            waiting = asyncio.ensure_future(runtime.generate(ask("b")))
            await until(lambda: runtime.registry.waiting)
            assert (await anext(events)).tokens
        assert len((await waiting).tokens) == 6
        assert states(runtime) == "ulu"


async def test_a_row_that_other_weights_leave_no_room_for_fails_alone(three, weights):
    settings = {"memory.budget": 2 * weights + 200 * TOKEN_BYTES, "memory.wait_seconds": 0.1}
    async with three(settings) as runtime, runtime.stream(ask(count=80)) as events:
        with pytest.raises(UnavailableError, match="other models that are in use"):
            await runtime.generate(ask("b", tokens_for(0, 300)))
        assert len((await runtime.generate(ask("b"))).tokens) == 6
        assert len((await events.result()).tokens) == 80


@pytest.fixture
def clock(monkeypatch):
    """The time by which rows wait for memory. It stands still until a test sets `now`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("stepfuse.runtime.engine.contention.time", clock)
    return clock


async def test_such_rows_each_wait_their_own_time_and_small_ones_pass(three, weights, tiny, clock):
    settings = {"memory.budget": 2 * weights + 200 * TOKEN_BYTES, "memory.wait_seconds": 100}
    async with three(settings | {"models.b.preload": True}) as runtime:
        scheduler, prompt = engine_of(runtime, "b").target.scheduler, tokens_for(0, 300)
        async with runtime.stream(ask(count=80)):
            first = asyncio.ensure_future(runtime.generate(ask("b", prompt)))
            await until(lambda: scheduler.starved)
            await runtime.generate(ask("b"))
            assert not first.done()
            clock.now = 90
            second = asyncio.ensure_future(runtime.generate(ask("b", prompt)))
            await until(lambda: len(scheduler.starved) == 2)
            clock.now = 101
            with pytest.raises(UnavailableError):
                await first
        assert list((await second).tokens) == stock_greedy(tiny(seed=1), prompt, 6)


async def test_of_two_rows_that_need_each_other_s_model_gone_one_runs(three, weights, clock):
    settings = {"memory.budget": 2 * weights + 200 * TOKEN_BYTES, "memory.wait_seconds": 100}
    async with three(settings | {"models.b.preload": True}) as runtime:
        async with runtime.using(None, "generation"), runtime.using("b", "generation"):
            calls = []
            for name in (None, "b"):
                calls.append(asyncio.ensure_future(runtime.generate(ask(name, tokens_for(0, 300)))))
                await until(lambda name=name: engine_of(runtime, name).target.scheduler.starved)
                clock.now += 1
        clock.now = 51
        with anyio.fail_after(60):
            both = await asyncio.gather(*calls, return_exceptions=True)
        assert [type(each).__name__ for each in both] == ["Result", "UnavailableError"]


async def test_an_urgent_row_between_two_models_rows_stops_none(three):
    settings = {"memory.kv_budget": 540 * TOKEN_BYTES, "models.b.preload": True}
    async with three(settings) as runtime, AsyncExitStack() as stack:
        asked = [ask(name, tokens_for(at, 200), 300) for at, name in enumerate((None, "b"))]
        streams = [await stack.enter_async_context(runtime.stream(each)) for each in asked]
        for each in streams:
            await anext(each)
        urgent = runtime.generate(ask(None, tokens_for(2, 400), 20, priority=-1))
        with anyio.fail_after(60):
            results = await asyncio.gather(*(each.result() for each in streams), urgent)
    assert [len(each.tokens) for each in results] == [300, 300, 20]


async def test_no_model_goes_unless_that_could_help(three, weights, tiny):
    small = {"models.c": {"id": tiny(num_hidden_layers=1), "preload": True}}
    tight = {"memory.budget": int(1.95 * weights), "memory.wait_seconds": 0}
    async with three(small | tight) as runtime, runtime.stream(endless()):
        with pytest.raises(UnavailableError, match="no memory to load b"):
            await runtime.generate(ask("b"))
        assert states(runtime) == "lul"
    async with three(small | {"memory.kv_budget": 540 * TOKEN_BYTES}) as runtime:
        asked = [ask(name, tokens_for(at, 230), 70) for at, name in enumerate([None, "b"] * 2)]
        await asyncio.gather(*map(runtime.generate, asked))
        assert runtime.batch.stats.preemptions
        assert states(runtime) == "lll"


async def test_a_newcomer_takes_the_moment_in_which_a_model_is_idle(three, weights, monkeypatch):
    monkeypatch.setattr("stepfuse.actors.models.registry._RETRY_SECONDS", 600)
    async with three({"memory.budget": int(1.9 * weights), "memory.wait_seconds": 600}) as runtime:
        async with runtime.stream(endless()):
            waiting = asyncio.ensure_future(runtime.generate(ask("b")))
            await until(lambda: runtime.registry.all[1].need.weights)
        with anyio.fail_after(60):
            assert len((await waiting).tokens) == 6


@pytest.mark.parametrize(
    "layout", [pytest.param({}, marks=needs_cpu), PAGED], ids=["unpaged", "paged"]
)
async def test_rows_of_two_models_that_outgrow_the_budget_all_end_unchanged(three, tiny, layout):
    names, prompts = [None, "b"] * 2, [tokens_for(at, 230) for at in range(4)]
    async with three(layout=layout) as runtime:
        requests = [ask(name, prompt, 70) for name, prompt in zip(names, prompts, strict=True)]
        wanted = await asyncio.gather(*map(runtime.generate, requests))
    limit, most = 540 * TOKEN_BYTES, 0
    async with three({"memory.kv_budget": limit, "models.b.preload": True}, layout) as runtime:
        budgets = [engine_of(runtime, name).memory.budget for name in names[:2]]

        def note(*_):
            nonlocal most
            most = max(most, sum(budget.used for budget in budgets))

        runtime.batch.engines._post = lambda mail, post=runtime.batch.engines._post: (
            note() or post(mail)
        )
        results = await asyncio.gather(*map(runtime.generate, requests))
        assert runtime.batch.stats.preemptions
    assert [each.tokens for each in results] == [each.tokens for each in wanted]
    assert limit / 2 < most <= limit


async def test_what_can_never_fit_is_refused_and_evicts_nothing(three, weights, tiny):
    large = {"models.c.id": tiny(num_hidden_layers=8), "memory.budget": int(2.5 * weights)}
    async with three(large) as runtime:
        with pytest.raises(ModelError, match=r"models\.c: the model doesn't fit.*memory\.budget"):
            await runtime.generate(ask("c"))
        assert states(runtime) == "luf"
    with pytest.raises(ModelError, match=r"models\.b\.preload: the model doesn't fit"):
        async with three({"models.b.preload": True, "memory.budget": int(1.5 * weights)}):
            pass


async def test_no_model_goes_for_a_request_that_must_fail(three, weights, tiny, pooling, tmp_path):
    folders = {"b": tiny(seed=1), "c": pooling("bert-scores")}
    b, c = (shutil.copytree(folder, tmp_path / name) for name, folder in folders.items())
    (b / "tokenizer.json").write_text("{")
    config = json.loads((c / "config.json").read_text())
    (c / "config.json").write_text(json.dumps(config | {"id2label": 3}))
    named = {"models.b.id": b, "models.c.id": c, "models.e.id": pooling("bert")}
    async with three(named | {"memory.budget": int(1.9 * weights)}) as runtime:
        for name, cause in [("b", "tokenizer"), ("c", "id2label"), ("e", "makes embeddings")]:
            with pytest.raises((ModelError, RequestError), match=cause):
                await runtime.generate(ask(name))
        assert states(runtime) == "lffu"


async def test_a_failed_load_fails_only_its_requests_and_is_tried_again(three, tiny, tmp_path):
    folder = shutil.copytree(tiny(seed=1), tmp_path / "b")
    whole = (file := folder / "model.safetensors").read_bytes()
    file.write_bytes(whole[:100])
    async with three({"models.b.id": folder}) as runtime, runtime.stream(ask(count=90)) as events:
        calls = (runtime.generate(ask("b")) for _ in range(3))
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, ModelError)
            assert re.match(r"models\.b: .*is damaged", str(error))
        assert states(runtime) == "lfu"
        file.write_bytes(whole)
        assert list((await runtime.generate(ask("b"))).tokens) == stock_greedy(folder, PROMPT, 6)
        assert len((await events.result()).tokens) == 90


class Gate:
    """Holds a load at one of its stages, until it is opened."""

    def __init__(self, monkeypatch, stage):
        self.reached, self.opened = threading.Event(), threading.Event()
        owner, name = {
            "tokenizer": (text_side, "load_tokenizer"),
            "warm-up": (assembly, "warm_up"),
        }[stage]
        real = getattr(owner, name)

        def held(*arguments):
            self.reached.set()
            while not self.opened.wait(0.021):
                pause()
            return real(*arguments)

        monkeypatch.setattr(owner, name, held)


@pytest.mark.parametrize("stage", ["tokenizer", "warm-up"])
async def test_other_models_go_on_during_a_load(three, monkeypatch, stage):
    async with three({"server.limits.queue": 2}) as runtime:
        gate = Gate(monkeypatch, stage)
        leaving, staying = (asyncio.ensure_future(runtime.generate(ask("b"))) for _ in range(2))
        await until(gate.reached.is_set)
        with pytest.raises(OverloadedError):
            await runtime.generate(ask("b"))
        leaving.cancel()
        began = time.monotonic()
        while time.monotonic() - began < 0.3:
            assert len((await runtime.generate(ask())).tokens) == 6
        assert runtime.batch.device.busy_seconds < time.monotonic() - began
        assert states(runtime) == "lLu"
        gate.opened.set()
        assert len((await staying).tokens) == 6


async def test_closing_during_a_load_ends_its_requests_and_the_thread(three, monkeypatch):
    before = set(threading.enumerate())
    async with three() as runtime:
        gate = Gate(monkeypatch, "warm-up")
        waiting = asyncio.ensure_future(runtime.generate(ask("b")))
        await until(gate.reached.is_set)
        assert runtime.busy
    with pytest.raises(UnavailableError, match="closed"):
        await waiting
    await until(lambda: not any("device" in t.name for t in set(threading.enumerate()) - before))


async def test_a_download_holds_up_no_other_load(three, tiny, tmp_path):
    asked, go_on = threading.Event(), threading.Event()

    def hold_back_weights(method, path):
        if method == "GET" and path.endswith(".safetensors"):
            asked.set()
            go_on.wait(60)
        return answer(method, path)

    with local_hub(tmp_path) as hub:
        hub.publish("org/model", tiny(seed=1))
        answer, hub.answer = hub.answer, hold_back_weights
        async with three({"models.b.id": "org/model"}) as runtime:
            waiting = asyncio.ensure_future(runtime.generate(ask("b")))
            await until(asked.is_set)
            with anyio.fail_after(30):
                await runtime.generate(ask("c"))
            go_on.set()
            assert list((await waiting).tokens) == stock_greedy(tiny(seed=1), PROMPT, 6)


class Turns:
    """Lists the models whose rounds did work, and gives the engine's loop a clock on which each
    such round takes the minutes that a test names. The machine's own delays vanish beside those."""

    def __init__(self, monkeypatch, minutes):
        self.names, self._seconds = [], 0
        run_round = Engine.run_round

        def timed(engine, messages):
            report = run_round(engine, messages)
            if report.forwards or engine.busy:
                self.names.append(engine.name)
                self._seconds += 60 * minutes(engine.name)
                time.sleep(0.002)  # lets the event loop extend the streams' grants
            return report

        clock = SimpleNamespace(monotonic=lambda: time.monotonic() + self._seconds)
        monkeypatch.setattr("stepfuse.runtime.engine.loop.time", clock)
        monkeypatch.setattr(Engine, "run_round", timed)

    def runs_of(self, model):
        return [len(list(run)) for name, run in groupby(self.names) if name == model]


async def test_models_get_equal_time(three, monkeypatch):
    """A round of `b` takes much longer, so it gets fewer."""
    async with three({"models.b.preload": True}) as runtime, AsyncExitStack() as stack:
        turns = Turns(monkeypatch, lambda name: 10 if name == "b" else 1)
        await runtime.generate(ask(count=100))  # time that it has had before is not held against it
        turns.names.clear()
        streams = [await stack.enter_async_context(runtime.stream(endless(n))) for n in (None, "b")]
        readers = [asyncio.ensure_future(each.result()) for each in streams]
        await until(lambda: turns.names.count("b") >= 12)
        for reader in readers:
            reader.cancel()
    assert len(turns.names) > 2 * turns.names.count("b")
    assert max(turns.runs_of("b")) <= 2


async def test_a_stream_goes_on_inside_one_long_forward_of_an_encoder(tiny, pooling, monkeypatch):
    monkeypatch.setattr("stepfuse.runtime.engine.pending._SLICE_SECONDS", 1e-5)
    settings = {"models.e": {"id": pooling("bert"), "preload": True}}
    async with opened(tiny(), settings) as runtime, runtime.stream(endless()) as events:
        turns = Turns(monkeypatch, lambda name: 1)
        await anext(events)
        reader = asyncio.ensure_future(events.result())
        await runtime.embed(prose(0, 250))
        reader.cancel()
        assert runtime.batch.stats_of("e").forwards == 1
    assert turns.names.count("e") > 8
    assert len(turns.runs_of("e")) > 1


async def test_adapters_belong_to_their_model_and_outlive_its_unloading(three, tiny, tmp_path):
    made = [write_adapter(tmp_path / str(seed), tiny(seed=1), seed) for seed in (1, 2)]
    settings = {"models.b.adapters.first": made[0][0], "models.b.idle_seconds": 0.02}
    async with three(settings) as runtime:
        assert runtime.adapters == ["first"]
        await runtime.mount_adapter("second", made[1][0], model="b")
        shutil.rmtree(made[1][0])
        for name, (_, merged) in zip(("first", "second"), made, strict=True):
            await until(lambda: states(runtime) == "luu")
            for request in (ask(name), ask("b", adapter=name)):
                assert list((await runtime.generate(request)).tokens) == stock_greedy(
                    merged, PROMPT, 6
                )
        with pytest.raises(RequestError, match="adapter"):
            await runtime.generate(ask(adapter="first"))
        for taken in ("first", "c"):
            with pytest.raises(ConfigError, match="uses that name"):
                await runtime.mount_adapter(taken, made[0][0])
        await until(lambda: states(runtime) == "luu")
        await runtime.unmount_adapter("first")
        assert (runtime.adapters, states(runtime)) == (["second"], "luu")


async def test_an_adapter_s_name_is_never_answered_by_another(three, tiny, tmp_path, monkeypatch):
    folder, _ = write_adapter(tmp_path, tiny(seed=1), 1)
    async with three({"models.b.adapters.first": folder}) as runtime:
        gate = Gate(monkeypatch, "warm-up")
        waiting = asyncio.ensure_future(runtime.generate(ask("first")))
        await until(gate.reached.is_set)
        await runtime.unmount_adapter("first")
        gate.opened.set()
        with pytest.raises(RequestError, match="'first' is not mounted"):
            await waiting
        mounts = (runtime.mount_adapter("x", folder, model=name) for name in (None, "b"))
        errors = await asyncio.gather(*mounts, return_exceptions=True)
        assert (runtime.adapters, sum(isinstance(e, ConfigError) for e in errors)) == (["x"], 1)


async def test_a_checkpoint_loads_its_model(three, tiny):
    async with three() as runtime, runtime.stream(ask("b", count=20)) as events:
        await anext(events)
        saved = json.dumps(events.checkpoint())
    want = stock_greedy(tiny(seed=1), PROMPT, 20)
    for opening in (three(), opened(tiny(seed=1))):
        async with opening as runtime, runtime.resume(saved) as events:
            assert list((await events.result()).tokens) == want
    async with three({"models.b.id": tiny(seed=2)}) as runtime:
        with pytest.raises(RequestError, match="began on another model"):
            await runtime.resume(saved).__aenter__()


async def test_the_disk_cache_keeps_models_apart_within_one_size(three, tiny, tmp_path):
    prompt, size = tokens_for(0, 100), 5 * 100 * TOKEN_BYTES // 2
    settings = {"memory.prefix_cache_dir": tmp_path, "memory.prefix_cache_dir_size": size}
    async with three(settings | {f"models.{name}.idle_seconds": 0.02 for name in "bc"}) as runtime:
        for name, seed, cached in [("b", 1, 0), ("c", 2, 0), ("b", 1, 99), ("c", 2, 99)]:
            result = await runtime.generate(ask(name, prompt, 2))
            assert list(result.tokens) == stock_greedy(tiny(seed=seed), prompt, 2)
            assert result.usage.cached_tokens == cached
            await until(lambda: states(runtime) == "luu")
        await runtime.generate(ask(None, prompt, 2))
    assert len(list(tmp_path.glob("*.kv"))) == 2


async def test_named_models_alone_load_nothing_at_the_start(tiny, pooling):
    named = {"chat": {"id": tiny()}, "e": {"id": pooling("bert")}}
    async with Runtime.open({"models": named}) as runtime:
        assert runtime.capabilities["models"]["e"] == {"state": "unloaded", "kind": "embedding"}
        assert (await runtime.embed("tide")).shape == (96,)
        assert states(runtime) == "ul"
        assert len((await runtime.generate(ask())).tokens) == 6
