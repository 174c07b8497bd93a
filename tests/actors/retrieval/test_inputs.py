"""What `embed` and `rerank` take and refuse, and which files make which kind of model."""

import asyncio
import json
import re
import shutil
import threading

import numpy as np
import pytest

import stepfuse
from stepfuse import ConfigError, GenerationError, ModelError, Request, RequestError
from stepfuse.actors.models.abilities import read_abilities
from stepfuse.actors.pooling import PoolingResult
from stepfuse.actors.retrieval.requests import EmbedRequest
from stepfuse.actors.types import Caller
from stepfuse.config.settings import ModelSettings
from stepfuse.runtime.engine.core import Engine
from stepfuse.runtime.models.encoder import EncoderForward
from support.hub import local_hub
from support.pooling import LIMIT, QUERY, TEXTS, assert_same_vectors, prose
from support.serving import opened, until

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def runtime(tiny, pooling):
    names = {"e": "bert", "r": "bert-scores", "judge": "Qwen3-Reranker", "decoder": "qwen3"}
    models = {name: {"id": pooling(recipe), "dtype": "float32"} for name, recipe in names.items()}
    async with opened(tiny(), {"models": models, "server.limits.queue": 64}) as runtime:
        yield runtime


async def test_texts_come_in_any_sequence(runtime):
    want = await runtime.embed(TEXTS[:2])
    assert (want.shape, want.dtype, want.flags.writeable) == ((2, 96), np.float32, True)
    for given in (tuple(TEXTS[:2]), np.array(TEXTS[:2]), iter(TEXTS[:2])):
        assert_same_vectors(await runtime.embed(given), want)
    np.testing.assert_allclose(await runtime.embed(TEXTS[0], "e"), want[0], atol=1e-6)
    assert (await runtime.embed([])).shape == (0, 96)
    assert await runtime.rerank(QUERY, []) == []


async def test_token_ids_are_taken_as_they_are_and_cut_before_their_end(runtime):
    tokenizer = runtime.registry.names.listed()["e"]
    want = await runtime.embed([TEXTS[1], TEXTS[-1]], truncate=True)
    ids = [tokenizer.loaded.pooling._tokenizer.encode(text).ids for text in (TEXTS[1], TEXTS[-1])]
    assert_same_vectors(await runtime.embed(ids, truncate=True), want)


async def test_a_text_is_refused_only_past_the_limit_and_read_only_so_far(runtime):
    fits, spaced = "a " * (LIMIT - 2), " " * 50_000 + "a " * 10**6
    want = await runtime.embed(fits)
    assert_same_vectors(await runtime.embed(spaced, truncate=True), want)
    with pytest.raises(RequestError, match=rf"texts\[1\]: it has {LIMIT + 1} tokens") as refusal:
        await runtime.embed([fits, fits + "a"])
    assert (refusal.value.param, refusal.value.code) == ("texts[1]", "context_length_exceeded")


async def test_fewer_dimensions_keep_unit_length(runtime):
    whole, short = [await runtime.embed(QUERY, dimensions=size) for size in (96, 8)]
    np.testing.assert_allclose(short, whole[:8] / np.linalg.norm(whole[:8]), atol=1e-6)


async def test_top_n_gives_the_best_and_ties_keep_their_order(runtime):
    ranked = await runtime.rerank(QUERY, documents := [*TEXTS[:3], ""])
    best = await runtime.rerank(QUERY, documents, top_n=2)
    assert [each.index for each in best] == [each.index for each in ranked[:2]]
    tied = PoolingResult("", np.array([[0.0], [1.0]] * 20), 0).ranked(None)
    assert [each.index for each in tied] == [*range(1, 40, 2), *range(0, 40, 2)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": ["a", ""]}, "texts[1]: is empty"),
        ({"texts": [[]]}, "texts[0]: is empty"),
        ({"texts": ["a", None]}, "texts[1]: expected array"),
        ({"texts": [[5, 300]]}, "check_embedding_ctx_length=False"),
        ({"texts": [[-1]]}, "the token -1"),
        ({"texts": ["\ud800"]}, "texts[0]: is not valid Unicode"),
        ({"texts": ["a" * 2**23], "truncate": True}, "the most that are read"),
        ({"texts": ["a"] * 65}, "64 inputs (server.limits.queue)"),
        ({"texts": 5}, "texts: expected array"),
        ({"texts": "a", "dimensions": 97}, "vectors have 96"),
        ({"texts": "a", "dimensions": 0}, "dimensions: expected int >= 1"),
        ({"texts": "a", "prompt_name": "passage"}, "the model has query, document"),
        (
            {"texts": "a", "model": "r"},
            "r reranks documents, and this request needs one that makes",
        ),
        ({"query": "", "documents": ["a"]}, "query: is empty"),
        ({"query": "a", "documents": "abc"}, "documents: expected array"),
        ({"query": "a", "documents": ["a", TEXTS[-1]]}, "documents[1]: it has at least"),
        ({"query": TEXTS[-1], "documents": ["a"]}, "query: it has at least"),
        ({"query": "a", "documents": ["a"], "instruction": "b"}, "this reranker takes none"),
        ({"query": "a", "documents": [TEXTS[-1]], "model": "judge"}, "documents[0]: it has"),
        ({"query": TEXTS[-1], "documents": ["a"], "model": "judge", "truncate": True}, "it fills"),
        ({"query": "a", "documents": ["a"], "model": "e"}, "e makes embeddings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_input_is_named(runtime, arguments, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        await (runtime.embed if "texts" in arguments else runtime.rerank)(**arguments)


@pytest.mark.parametrize("name", ["e", "decoder"])
async def test_a_model_with_no_output_head_does_not_generate(runtime, name):
    with pytest.raises(RequestError, match="makes embeddings") as refusal:
        await runtime.generate(Request(model=name, prompt="Once"))
    assert refusal.value.code == "wrong_model_kind"
    with pytest.raises(RequestError, match="makes embeddings"):
        await runtime.mount_adapter("mine", "folder", model=name)


async def test_an_input_that_breaks_a_forward_fails_only_its_request(runtime, monkeypatch):
    build, want = EncoderForward.build, await runtime.embed(TEXTS[:3])

    def choosy(forward, batch, tokens):
        if 7 in batch.sizes:
            raise RuntimeError("unlucky")
        return build(forward, batch, tokens)

    monkeypatch.setattr(EncoderForward, "build", choosy)
    calls = runtime.embed(TEXTS[:3]), runtime.embed([[5] * 7])
    good, bad = await asyncio.gather(*calls, return_exceptions=True)
    np.testing.assert_allclose(good, want, atol=1e-6)
    assert isinstance(bad, GenerationError)


async def test_callers_take_turns_and_a_cancelled_request_frees_its_rows(pooling, monkeypatch):
    run_round, gate = Engine.run_round, threading.Semaphore(0)
    async with opened(pooling("bert"), {"composition.max_rows": 2}) as runtime:
        monkeypatch.setattr(
            Engine, "run_round", lambda *own: gate.acquire(True, 60) and run_round(*own)
        )
        many = asyncio.ensure_future(runtime.embed([prose(at, 9) for at in range(500)]))
        await until(lambda: len(runtime.batch._rows) == 500)
        one = asyncio.ensure_future(
            runtime.pool(EmbedRequest(texts=[prose(0, 200)]), Caller("late"))
        )
        await until(lambda: len(runtime.batch._rows) == 501)
        await until(lambda: gate.release() or one.done())
        assert len(runtime.batch._rows) > 300
        many.cancel()
        gate.release(10**6)
        await until(lambda: not (runtime.batch._rows or runtime.batch.stats.rows or runtime.busy))
        assert runtime.batch.stats.forward_rows < 400


async def test_stopping_ends_a_request(pooling):
    async with opened(pooling("bert")) as runtime:
        running = asyncio.ensure_future(runtime.embed([prose(0, 200)] * 2000))
        await until(lambda: runtime.batch._rows)
        runtime.stop("it is late")
        with pytest.raises(stepfuse.UnavailableError, match="it is late"):
            await running


def test_the_same_calls_block(pooling):
    settings = {"model.id": pooling("bert"), "models.r.id": pooling("bert-scores")}
    with stepfuse.SyncRuntime.open(settings) as runtime:
        assert runtime.embed([TEXTS[-1]], dimensions=4, truncate=True).shape == (1, 4)
        (best,) = runtime.rerank(QUERY, TEXTS, model="r", top_n=1, truncate=True)
    assert isinstance(best, stepfuse.RerankResult)


def edited(folder, scratch, file, change):
    copy = shutil.copytree(folder, scratch / folder.name)
    if change is None:
        (copy / file).unlink()
    else:
        content = json.loads((copy / file).read_text())
        (copy / file).write_text(
            json.dumps(content + change if isinstance(change, list) else content | change)
        )
    return copy


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("bert", "1_Pooling/config.json", None, "copy that folder"),
        ("bert", "1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode: invalid"),
        ("bert", "modules.json", [{"path": "x", "type": "a.Router"}], "Router is not supported"),
        ("bert", "config.json", {"position_embedding_type": "alibi"}, "alibi positions"),
        ("bert", "config.json", {"hidden_act": "mish"}, "the activation mish"),
        ("bert", "config.json", {"model_type": "mpnet"}, "mpnet"),
        ("bert-every-module", "2_Dense/model.safetensors", None, "can't read"),
        ("bert-scores", "config.json", {"id2label": {"0": "a", "1": "b"}}, "into 2 classes"),
        ("qwen3", "config.json", {"use_bidirectional_attention": True}, "attends both ways"),
    ],
)
async def test_files_that_cannot_be_served_say_why(pooling, tmp_path, name, file, change, message):
    with pytest.raises(ModelError, match=message):
        async with opened(edited(pooling(name), tmp_path, file, change)):
            pass


@pytest.mark.parametrize(
    "settings",
    [
        {"composition.echo": True},
        {"composition.paged_kv": True},
        {"sampling.top_k": 3},
        {"model.max_context": LIMIT + 1},
        {"model.chat_template": "{{ messages }}"},
    ],
    ids=str,
)
async def test_a_setting_with_no_meaning_for_an_encoder_is_refused(pooling, settings):
    with pytest.raises(ConfigError, match=next(iter(settings)).removesuffix(".top_k")):
        async with opened(pooling("bert"), settings):
            pass


async def test_max_context_replaces_the_stated_length(pooling, tmp_path):
    folder = edited(pooling("bert"), tmp_path, "sentence_bert_config.json", {"max_seq_length": 16})
    for settings, limit in [({}, 16), ({"model.max_context": 100}, 100)]:
        async with opened(folder, settings) as runtime:
            assert runtime.capabilities["max_input_tokens"] == limit


async def test_a_decoder_that_lost_its_pooling_folder_takes_the_last_token(
    runtime, pooling, tmp_path
):
    async with opened(edited(pooling("qwen3"), tmp_path, "1_Pooling/config.json", None)) as own:
        np.testing.assert_allclose(
            await own.embed(QUERY), await runtime.embed(QUERY, "decoder"), atol=1e-5
        )


async def test_the_hub_gives_the_kind_without_weights_and_then_every_module(pooling, tmp_path):
    with local_hub(tmp_path) as hub:
        hub.publish("org/vectors", pooling("bert-every-module"))
        assert read_abilities(ModelSettings(id="org/vectors")) == ("embedding", False)
        assert not [name for name in hub.downloaded if name.endswith(".safetensors")]
        async with opened("org/vectors") as runtime:
            assert (await runtime.embed(QUERY)).shape == (24,)
