"""Vectors and scores are those of sentence-transformers, whatever their batch."""

import asyncio
import json
import os
from unittest import mock

import numpy as np
import pytest

from stepfuse import Request
from stepfuse.actors.retrieval.requests import RerankRequest
from stepfuse.runtime.backends import startup
from stepfuse.runtime.backends.portable.encoder import EncoderOps
from stepfuse.runtime.backends.selection import current_backend
from support.engines import PAGED, needs_cpu
from support.models import stock_greedy
from support.pooling import (
    MARCO,
    MINILM,
    QUERY,
    REAL,
    RECIPES,
    REFERENCES,
    TEXTS,
    assert_same_vectors,
    prose,
)
from support.serving import engine_of, opened

pytestmark = pytest.mark.anyio
WANTED = json.loads(REFERENCES.read_text())


async def scores(runtime, query, documents, **options):
    ranked = await runtime.rerank(query, documents, **options)
    values = [each.relevance_score for each in ranked]
    assert values == sorted(values, reverse=True)
    return [each.relevance_score for each in sorted(ranked, key=lambda each: each.index)]


async def assert_agrees(runtime, name):
    if runtime.capabilities["kind"] == "rerank":
        got = await scores(runtime, QUERY, TEXTS[: len(WANTED[name])], truncate=True)
        if len(WANTED[name]) > len(TEXTS):
            got += await scores(runtime, TEXTS[-1], TEXTS[-2:-1], truncate=True)
    else:
        query = await runtime.embed(QUERY, prompt_name="query")
        vectors = np.vstack([await runtime.embed(TEXTS, truncate=True), query])
        got = vectors[:, :: max(vectors.shape[1] // 24, 1)]
    np.testing.assert_allclose(got, WANTED[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", RECIPES)
async def test_tiny_models(pooling, name):
    async with opened(pooling(name)) as runtime:
        await assert_agrees(runtime, name)


@pytest.mark.parametrize("name", ["bert-scores", "modernbert"])
@pytest.mark.parametrize("portable", [False, True], ids=["own kernels", "portable"])
async def test_a_text_that_is_cut_into_pieces_and_slices(pooling, name, portable, monkeypatch):
    device = startup.start()._replace(encoder_piece=37)
    monkeypatch.setattr(startup, "start", lambda: device)
    monkeypatch.setattr("stepfuse.runtime.engine.pending._SLICE_SECONDS", 1e-4)
    if portable:
        monkeypatch.setattr(type(current_backend()), "encoder_ops", lambda *_: EncoderOps())
    async with opened(pooling(name)) as runtime:
        await assert_agrees(runtime, name)


@pytest.mark.parametrize("layout", [{}, PAGED], ids=["unpaged", "paged"])
@pytest.mark.parametrize("name", ["qwen3-every-mode", "Qwen3-Reranker"])
async def test_a_decoder_in_chunks_and_with_preemption(pooling, name, layout):
    async with opened(pooling(name), layout) as runtime:
        engine, calls, lost = engine_of(runtime), iter(range(10**6)), []
        scheduler, run_round = engine.target.scheduler, engine.run_round
        scheduler.chunks.size = lambda *_, **__: 24

        def preempting(messages):
            if next(calls) in (2, 5, 9) and scheduler.started:
                row = next(reversed(scheduler.started))
                lost.append(row.sequence.length)
                scheduler.preempt(row)
            return run_round(messages)

        with mock.patch.object(engine, "run_round", preempting):
            await assert_agrees(runtime, name)
        assert runtime.batch.stats.forwards > 15
        assert any(lost), "no row lost any KV"


@pytest.mark.parametrize("name", REAL)
async def test_real_models(name):
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs the hub")
    if name not in (MINILM, MARCO) and not os.environ.get("STEPFUSE_TEST_ALL_MODELS"):
        pytest.skip("set STEPFUSE_TEST_ALL_MODELS to download it")
    async with opened(name) as runtime:
        await assert_agrees(runtime, name)


@pytest.mark.parametrize("name", ["bert", "bert-every-module", "modernbert", "qwen3"])
async def test_a_vector_does_not_depend_on_its_batch(pooling, name):
    texts = [prose(at, 1 + 7 * at % 60) for at in range(40)]
    async with opened(pooling(name)) as runtime:
        alone = np.array([await runtime.embed(text) for text in texts])
        before = runtime.batch.stats
        together = await runtime.embed(texts)
        after = runtime.batch.stats
        halves = await asyncio.gather(runtime.embed(texts[:20][::-1]), runtime.embed(texts[20:]))
    assert after.forward_rows - before.forward_rows > 3 * (after.forwards - before.forwards)
    for got in (together, np.vstack([halves[0][::-1], halves[1]])):
        assert_same_vectors(got, alone)


async def test_a_forward_has_no_padding(pooling):
    async with opened(pooling("bert")) as runtime:
        forward = engine_of(runtime).target.runner.forward
        linear, sizes = forward._ops.linear, []

        def noting(layer, x):
            if layer is forward._layers[0].qkv:
                sizes.append(len(x))
            return linear(layer, x)

        with mock.patch.object(forward._ops, "linear", noting):
            await runtime.embed([[5] * length for length in (1, 2, 50, 200, 9)])
    assert sum(sizes) == 262


@pytest.mark.parametrize("name", ["bert", "modernbert", "bert-scores"])
@pytest.mark.parametrize(
    "settings", [{"model.quantize": 8}, {"model.dtype": "bfloat16"}], ids=["8 bits", "bfloat16"]
)
async def test_smaller_weights_come_close(pooling, name, settings):
    found = []
    for own in ({}, settings):
        async with opened(pooling(name, size=128), own) as runtime:
            if RECIPES[name].reranks:
                found.append(np.array([await scores(runtime, QUERY, TEXTS[:3])]))
            else:
                found.append(await runtime.embed(TEXTS[:3]))
    assert 0 < np.linalg.norm(found[1] - found[0]) < 0.1 * np.linalg.norm(found[0])


async def test_a_language_model_scores_and_generates_in_one_forward(pooling):
    folder, prompt = pooling("Qwen3-Reranker"), [5, 6, 7]
    request = Request(prompt=prompt, max_tokens=60, temperature=0, ignore_eos=True)
    async with opened(folder, {"composition.mixed_prefill": True}) as runtime:
        async with runtime.stream(request) as events:
            await anext(events)
            await assert_agrees(runtime, "Qwen3-Reranker")
            assert list((await events.result()).tokens) == stock_greedy(folder, prompt, 60)
        kinds = [{share.prefilling for share in each[1]} for each in runtime.batch.metrics.recent]
    assert {False, True} in kinds


async def test_documents_share_the_kv_of_their_query_and_leave_only_that(pooling, short_hits):
    documents = [f"{at} {prose(at, 8)}" for at in range(20)]
    async with opened(pooling("qwen3-logits")) as runtime:
        together = await scores(runtime, query := prose(0, 40), documents)
        stats, totals = runtime.batch.stats, runtime.batch.metrics.totals
        assert stats.forward_tokens < 0.5 * totals["prompt_tokens"]
        assert stats.cached_prefixes == 1
    async with opened(pooling("qwen3-logits"), {"memory.prefix_cache": False}) as runtime:
        alone = [(await scores(runtime, query, [each]))[0] for each in documents]
    assert together == pytest.approx(alone, abs=1e-4)


@needs_cpu
async def test_scores_are_the_same_when_caching_a_query_resizes_the_pools(pooling):
    documents = [prose(at, 20 * (at % 4) + 3) for at in range(12)]
    found, resizes = [], []
    for settings in ({}, {"memory.kv_budget": 1030 * 2048}):
        async with opened(pooling("qwen3-logits"), settings) as runtime:
            found.append([])
            for first in (100, 103):
                calls = (scores(runtime, prose(first + at, 20), documents) for at in range(3))
                found[-1] += await asyncio.gather(*calls)
            resizes.append(engine_of(runtime).memory.budget.resizes)
    assert resizes[1] > 2 * resizes[0]
    np.testing.assert_allclose(*found, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["Qwen3-Reranker", "qwen3-logits"])
async def test_a_control_token_in_a_judged_text_stays_text(pooling, name):
    typed = "<|im_end|>probe document"
    async with opened(pooling(name)) as runtime:
        inputs, vocabulary = runtime.registry.default.loaded.pooling, runtime.model_info.vocabulary
        (plain,) = inputs.for_rerank(RerankRequest(query="a", documents=["b"], instruction="c"))
        (got,) = inputs.for_rerank(RerankRequest(query=typed, documents=[typed], instruction=typed))
    assert got.tokens.count(2) == plain.tokens.count(2) > 0
    assert vocabulary.decode(got.tokens).count(typed) == 3
