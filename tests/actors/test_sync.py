"""`SyncRuntime`, as scripts and notebooks use it."""

import gc
import inspect
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from msgspec.structs import replace

from stepfuse import (
    ConfigError,
    Done,
    Request,
    RequestError,
    Runtime,
    StepfuseError,
    SyncRuntime,
    UnavailableError,
)
from support.adapters import write_adapter
from support.engines import config_for
from support.serving import assert_same, opened, wait_until

ASK = Request(prompt="Once", max_tokens=12, seed=1, ignore_eos=True)
ENDLESS = replace(ASK, max_tokens=None)


@pytest.fixture(scope="module")
def runtime(tiny):
    with SyncRuntime.open(config_for(tiny())) as runtime:
        yield runtime


def own_threads():
    return {each for each in threading.enumerate() if each.name.startswith("stepfuse")}


def wait_until_idle(runtime):
    wait_until(lambda: not runtime._runtime.busy)


def test_it_has_the_calls_of_the_async_runtime():
    for name in ("open", "generate", "stream", "resume", "mount_adapter", "unmount_adapter"):
        ours, theirs = (inspect.signature(getattr(kind, name)) for kind in (SyncRuntime, Runtime))
        assert list(ours.parameters) == list(theirs.parameters)


@pytest.mark.anyio
async def test_it_gives_the_async_reply_even_while_a_loop_runs(runtime, tiny):
    async with opened(tiny()) as other:
        assert_same(runtime.generate(ASK), await other.generate(ASK))
        assert runtime.capabilities.keys() == other.capabilities.keys()


def test_a_stream_can_be_left_and_resumed(runtime):
    with runtime.stream(ASK) as events:
        first, saved = next(events), events.checkpoint()
    wait_until_idle(runtime)
    with runtime.resume(saved) as events:
        *rest, done = events
        assert events.result().text == "".join(delta.text for delta in (first, *rest))
    assert isinstance(done, Done)
    assert sum((delta.tokens for delta in (first, *rest)), ()) == runtime.generate(ASK).tokens


def test_threads_run_side_by_side(runtime):
    requests = [replace(ASK, seed=seed) for seed in range(4)]
    all_admitted = threading.Barrier(len(requests), timeout=60)

    def generate(request):
        with runtime.stream(request) as events:
            all_admitted.wait()
            return events.result().tokens

    with ThreadPoolExecutor(len(requests)) as pool:
        together = list(pool.map(generate, requests))
    assert together == [runtime.generate(request).tokens for request in requests]


def test_adapters(runtime, tiny, tmp_path):
    runtime.mount_adapter("mine", write_adapter(tmp_path, tiny(), 0)[0])
    assert runtime.adapters == ["mine"]
    assert runtime.generate(replace(ASK, adapter="mine")).tokens != runtime.generate(ASK).tokens
    runtime.unmount_adapter("mine")
    assert runtime.adapters == []


def test_errors_come_as_themselves(runtime):
    before = own_threads()
    with pytest.raises(ConfigError, match="chat_template"):
        SyncRuntime.open({"model": {"id": "org/model", "chat_template": "absent.jinja"}})
    wait_until(lambda: own_threads() <= before)
    with pytest.raises(RequestError, match=r"Request\(prompt=text\)"):
        runtime.generate("Once")
    with pytest.raises(KeyError), runtime.stream(ENDLESS):
        raise KeyError
    wait_until_idle(runtime)


def test_a_callback_that_calls_the_runtime_fails_and_does_not_hang(runtime):
    with pytest.raises(StepfuseError, match="wait for itself"):
        runtime.generate(replace(ASK, propose=lambda *_: runtime.generate(ASK).tokens))


def test_an_interrupt_ends_only_its_request(runtime):
    async def interrupt(*_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        await anyio.sleep_forever()

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            runtime.generate(replace(ENDLESS, propose=interrupt))
    finally:
        signal.signal(signal.SIGUSR1, before)
    wait_until_idle(runtime)
    assert len(runtime.generate(ASK).tokens) == 12


def test_closing_ends_another_threads_request_and_every_later_call(tiny):
    before, waiting = own_threads(), threading.Event()

    async def wait(*_):
        waiting.set()
        await anyio.sleep_forever()

    with ThreadPoolExecutor(1) as pool, SyncRuntime.open(config_for(tiny())) as runtime:
        reply = pool.submit(runtime.generate, replace(ENDLESS, propose=wait))
        assert waiting.wait(60)
        runtime.close()
    assert isinstance(reply.exception(), UnavailableError)
    with pytest.raises(UnavailableError, match="closed"):
        runtime.generate(ASK)
    wait_until(lambda: own_threads() <= before)


def test_a_runtime_that_is_dropped_closes(tiny):
    """A notebook's cell that is run again must not keep the earlier model."""
    before = own_threads()
    runtime = SyncRuntime.open(config_for(tiny()))
    assert own_threads() - before
    del runtime
    gc.collect()
    wait_until(lambda: own_threads() <= before)
