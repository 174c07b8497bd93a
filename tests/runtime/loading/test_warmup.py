"""How much the warm-up does, and how it reports. Metal's sizes run on the device at hand."""

import threading
from contextlib import contextmanager

import mlx.core as mx
import pytest

from stepfuse.config import long_work, progress
from stepfuse.runtime.backends import startup
from stepfuse.runtime.backends.devices import DEVICES
from stepfuse.runtime.loading.warmup import warm_up
from support.engines import driving, needs_cuda
from support.models import stock_greedy, tokens_for

METAL = DEVICES["metal"]


@pytest.fixture(scope="module")
def driver(tiny):
    settings = {"composition.max_rows": 32, "composition.draft.model": tiny()}
    with driving(tiny(), settings) as driver:
        yield driver


def shown(report):
    @contextmanager
    def display(name, total):
        yield lambda amount: report(name, amount / total)

    return progress.shown_by(display)


def test_metal_is_recognised_by_mlxs_answers(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr(mx, "default_device", lambda: mx.gpu)
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    assert startup.start.__wrapped__() is METAL


def test_metal_takes_one_short_prompt_and_a_few_steps(driver, tiny, monkeypatch):
    sizes, run_round = [], driver.engine.run_round

    def counted(messages):
        sizes.extend(len(getattr(message, "known", ())) for _, message in messages)
        return run_round(messages)

    with monkeypatch.context() as patch:
        patch.setattr(driver.engine, "run_round", counted)
        warm_up(driver.engine, driver.info, METAL)
    assert max(sizes) > 33, "it must reach the kernels that only prompts use"
    assert sum(sizes) < 100
    assert driver.stats.cached_prefixes == 0
    assert driver.generate(tokens_for(0, 9), 4) == stock_greedy(tiny(), tokens_for(0, 9), 4)


@needs_cuda
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, "bfloat16") for kind in ("modernbert", "hybrid", "experts", "sinks")),
        ("modernbert", "float32"),
        ("gemma2", "bfloat16"),
    ],
)
def test_cuda_can_launch_a_forward_of_every_size(tiny, monkeypatch, kind, dtype):
    monkeypatch.setattr(startup, "start", lambda: DEVICES["cuda"])
    settings, reports = {"composition.preset": "auto", "model.dtype": dtype}, []
    with shown(lambda *report: reports.append(report)), driving(tiny(kind), settings) as driver:
        assert driver.info.packed
    stage = "warming up" if driver.info.why_no_replay else "capturing graphs"
    shares = [share for name, share in reports if name == stage]
    assert len(shares) > 50
    assert sum(shares) == pytest.approx(1)


def test_its_progress_comes_in_small_parts_that_add_up(driver):
    reports = []
    with shown(lambda *report: reports.append(report)):
        warm_up(driver.engine, driver.info, METAL)
    names, shares = zip(*reports, strict=True)
    assert set(names) == {"warming up"}
    assert sum(shares) == pytest.approx(1)
    assert max(shares) < 0.2


def test_it_stops_within_a_round_of_being_cancelled(driver):
    cancelled, before = threading.Event(), driver.stats.forwards
    with (
        shown(lambda *_: cancelled.set()),
        long_work.cancelled_by(cancelled),
        pytest.raises(long_work.Cancelled),
    ):
        warm_up(driver.engine, driver.info, DEVICES["cuda"])
    assert 0 < driver.stats.forwards - before <= 3
    driver.engine.reset()
