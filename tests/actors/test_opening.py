"""What `Runtime.open` takes, what it refuses before the load, and a runtime that is misused."""

import asyncio
import json
import re
import threading
from contextlib import contextmanager

import anyio
import httpx
import pytest

import stepfuse
from stepfuse import ConfigError, ModelError, Request, RequestError, Runtime, StepfuseError
from stepfuse.actors.models import hosting
from stepfuse.config.progress import stage
from support.adapters import write_adapter
from support.hub import local_hub
from support.serving import until

pytestmark = pytest.mark.anyio
ONCE = Request(prompt="Once", max_tokens=3, ignore_eos=True)


class LoadBegan(Exception):
    pass


@pytest.fixture
def no_load(monkeypatch, tmp_path):
    def load(config, *_):
        raise LoadBegan(config.model.id)

    monkeypatch.setattr(hosting, "load", load)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
async def runtime(tiny):
    async with Runtime.open({"model": {"id": tiny()}, "composition.max_rows": 3}) as runtime:
        yield runtime


async def open_and_close(source):
    async with Runtime.open(source):
        pass


@pytest.mark.usefixtures("no_load")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.chat_template": "absent.jinja"}, "model.chat_template: can't read absent.jinja"),
        ({"model.chat_template": "folder"}, "model.chat_template: can't read folder"),
        ({"model.chat_template": "empty"}, "model.chat_template: empty is empty"),
        (
            {"model.chat_template": "broken"},
            "model.chat_template: broken is not valid Jinja: line 2",
        ),
        ({"model.chat_template": "{{ x"}, "the template is not valid Jinja: line 1"),
        ({"adapters.mine": "absent"}, "adapters.mine: absent is not a folder"),
        ({"adapters.mine": "folder"}, "adapters.mine: folder has no adapters.safetensors"),
        ({"adapters.mine": "cut"}, "adapters.mine: Error while deserializing"),
        ({"adapters.m": "cut", "model.aliases": ["m"]}, "adapters.m: an adapter needs a name"),
        ({"composition.draft.model": "./absent"}, "composition.draft.model: model folder ./absent"),
        ({"composition.kv.turbo_quant": "k3v3"}, "composition.kv.turbo_quant can't be 'k3v3'"),
        ({"composition.greedy_draft": True}, "composition.greedy_draft needs"),
        ({"model.id": "folder", "composition.kv.override": "config"}, "needs kv_config.json"),
        (
            {"memory.prefix_cache_dir": "empty"},
            "prefix_cache_dir: can't use empty: Not a directory",
        ),
    ],
)
async def test_mistakes_are_named_before_the_load(tmp_path, settings, message):
    (tmp_path / "folder").mkdir()
    (tmp_path / "empty").touch()
    (tmp_path / "broken").write_text("text\n{% endif %}")
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut" / "adapters.safetensors").write_bytes(b"half")
    (tmp_path / "cut" / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with pytest.raises((ConfigError, ModelError), match=re.escape(message)):
        await open_and_close({"model.id": "org/model"} | settings)


@pytest.mark.usefixtures("no_load")
async def test_what_is_right_reaches_the_load(tiny, tmp_path):
    loop = (
        "{% for m in messages %}{% generation %}{{ m }}{% endgeneration %}{% break %}{% endfor %}"
    )
    settings = {
        "model": {"id": "org/model", "chat_template": loop},
        "adapters": {"mine": write_adapter(tmp_path, tiny(), 0)[0]},
        # CUDA's preset would refuse this size, but the device isn't known yet.
        "composition": {"preset": "auto", "paged_kv.block_size": 24, "draft.model": "org/small"},
    }
    with pytest.raises(LoadBegan):
        await open_and_close(settings)


@pytest.mark.usefixtures("no_load")
@pytest.mark.parametrize("name", ["model.gguf", "MODEL.GGUF", "model.safetensors"])
async def test_a_file_of_weights_is_not_read_as_settings(tmp_path, name):
    (tmp_path / name).write_bytes(b"GGUF\xff")
    with pytest.raises(LoadBegan, match=name):
        await open_and_close(tmp_path / name)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "a dict of settings or a stepfuse.Config, not None"),
        (stepfuse.Config, "not the class Config"),
        (["org/model"], "not a value of type list"),
        ({"model": "org/model"}, "a model's name goes in model.id"),
        ({"max_rows": 2}, "did you mean composition.max_rows?"),
    ],
)
async def test_a_wrong_source_is_told_what_is_wanted(source, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        await open_and_close(source)


async def test_a_cancelled_load_stops_at_its_next_report(monkeypatch):
    began, go_on, steps = threading.Event(), threading.Event(), []

    @contextmanager
    def load(*_):
        with stage("loading", total=2) as advance:
            steps.append(threading.current_thread())
            began.set()
            go_on.wait(60)
            advance(1)
            steps.append("the rest")
        yield

    monkeypatch.setattr(hosting, "load", load)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(open_and_close, "org/model")
        await until(began.is_set)
        tasks.cancel_scope.cancel()
    go_on.set()
    await until(lambda: not steps[0].is_alive())
    assert steps[1:] == []


async def test_a_cancelled_download_stops(tiny, tmp_path):
    asked, go_on, before = threading.Event(), threading.Event(), set(threading.enumerate())

    def hold_back_weights(method, path):
        if method == "GET" and path.endswith(".safetensors"):
            asked.set()
            go_on.wait(60)
        return answer(method, path)

    with local_hub(tmp_path) as hub:
        hub.publish("org/model", tiny())
        answer, hub.answer = hub.answer, hold_back_weights
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(open_and_close, "org/model")
            await until(asked.is_set)
            (device,) = (t for t in set(threading.enumerate()) - before if "device" in t.name)
            tasks.cancel_scope.cancel()
        go_on.set()
        await until(lambda: not device.is_alive())
    assert not list(tmp_path.rglob("model.safetensors"))


async def test_a_dict_of_settings_opens(runtime):
    assert runtime.config.composition.max_rows == 3
    assert len((await runtime.generate(ONCE)).tokens) == 3


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ("a secret", "stepfuse.Request(prompt=text)"),
        ({"prompt": "a secret"}, "stepfuse.Request(**fields)"),
        ([{"role": "user", "content": "a secret"}], "stepfuse.Request(messages=messages)"),
        ([ONCE, ONCE], "a call for each"),
        (None, 'stepfuse.Request(prompt="...")'),
    ],
)
async def test_what_is_no_request_is_told_what_is_wanted(runtime, given, remedy):
    with pytest.raises(RequestError, match=re.escape(remedy)) as raised:
        await runtime.generate(given)
    assert "secret" not in str(raised.value)


async def test_an_empty_folder_is_not_mounted_as_the_current_one(runtime):
    with pytest.raises(ConfigError, match=r"adapters\.mine is empty"):
        await runtime.mount_adapter("mine", "")


def test_an_app_needs_an_open_runtime():
    with pytest.raises(ConfigError, match="async with"):
        stepfuse.create_app(Runtime.open("org/model"))


def on_another_loop(function):
    return anyio.to_thread.run_sync(lambda: asyncio.run(asyncio.wait_for(function(), 30)))


async def test_another_event_loop_is_refused_and_harms_nothing(runtime):
    async with runtime.stream(ONCE) as events:
        calls = [
            lambda: runtime.generate(ONCE),
            lambda: runtime.resume(events.checkpoint()).__aenter__(),
            lambda: runtime.mount_adapter("mine", "folder"),
            lambda: runtime.unmount_adapter("mine"),
        ]
        for call in calls:
            with pytest.raises(StepfuseError, match=r"another event loop.*SyncRuntime"):
                await on_another_loop(call)
        assert len((await events.result()).tokens) == 3
    async with runtime.stream(Request(prompt="Once", ignore_eos=True)) as events:
        with pytest.raises(RuntimeError, match="another event loop"):
            await on_another_loop(events.result)
        assert (await anext(events)).tokens


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "a"}], ids=["plain", "resumable"])
async def test_an_app_on_another_event_loop_says_so(runtime, headers):
    transport = httpx.ASGITransport(stepfuse.create_app(runtime))

    async def post():
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            return await http.post("/v1/completions", json={"prompt": "Once"}, headers=headers)

    response = await on_another_loop(post)
    assert response.status_code == 500
    assert "another event loop" in response.json()["error"]["message"]
