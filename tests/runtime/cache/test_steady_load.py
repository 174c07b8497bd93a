"""A load that stays the same stops resizing the pools."""

import random

import pytest

from support.engines import PAGED, driving
from support.models import tokens_for


def serve(driver, draw, requests, drafts):
    """Keeps four rows running, each with a prompt and a length of its own."""
    left = {}
    while requests or left:
        while requests and len(left) < 4:
            requests -= 1
            row = driver.start(tokens_for(draw.randrange(10**6), draw.randrange(40, 300)))
            left[row] = draw.randrange(2, 30)
        for row, answer in driver.tick().items():
            left[row] -= 1
            if not left[row]:
                driver.close(row)
                del left[row]
            elif drafts and left[row] % 2 and hasattr(answer, "cached"):
                driver.draft(row, answer.tokens, 1)
            else:
                driver.send(row, [5])


@pytest.mark.parametrize("budget", [5000 * 2048, 2**30], ids=["full", "ample"])
@pytest.mark.parametrize("pools", ["pages and a window", "slabs and a window", "a drafter's"])
def test_a_steady_load_copies_nothing(tiny, pools, budget):
    drafts = pools == "a drafter's"
    settings = {"memory.kv_budget": budget, "memory.prefix_cache": budget < 2**30}
    settings |= {} if pools.startswith("slabs") else PAGED
    settings |= {"composition.draft.model": tiny()} if drafts else {}
    draw = random.Random(0)
    with driving(tiny("llama" if drafts else "gemma3"), settings) as driver:
        driver.ask(driver.open(1), [5])  # so that the server is never empty
        serve(driver, draw, 80, drafts)
        before = driver.engine.memory.budget.resizes
        serve(driver, draw, 80, drafts)
        assert (driver.stats.preemptions, bool(driver.stats.draft_forwards)) == (0, drafts)
        assert driver.stats.cached_prefixes > 3 or budget == 2**30
        assert driver.engine.memory.budget.resizes - before <= 1 < before


def test_spare_memory_goes_back_once_it_has_not_been_needed_for_a_while(tiny, monkeypatch):
    with driving(tiny(), {"memory.prefix_cache": False}) as driver:
        driver.ask(driver.open(1), [5])
        alone = driver.stats.kv_bytes
        rows = [driver.start([6 + at]) for at in range(7)]
        driver.settle()
        driver.close(*rows)
        driver.tick()
        sizes, now = [], driver.engine.memory._period_ends
        for period in range(3):
            monkeypatch.setattr("time.monotonic", lambda later=31 * period + 1: now + later)
            driver.tick()
            sizes.append(driver.stats.kv_bytes)
        assert sizes == [8 * alone, 8 * alone, alone]


@pytest.mark.parametrize(("kind", "slabs"), [("plain", 1), ("staged", 2), ("with a head", 2)])
def test_each_slab_grows_once_for_rows_that_start_together(tiny, headed, kind, slabs):
    model, settings = tiny(), {}
    if kind == "staged":
        settings = {"composition.kv.override": 8, "composition.kv.quantized_kv_start": 4}
    elif kind == "with a head":
        model, head = headed("eagle3").model, headed("eagle3").head
        settings = {"composition.draft.model": head}
    with driving(model, settings | {"memory.prefix_cache": False}) as driver:
        budget = driver.engine.memory.budget
        before = budget.resizes
        for seed in range(8):
            driver.start(tokens_for(seed, 6))
        driver.tick()
        assert budget.resizes - before == slabs
