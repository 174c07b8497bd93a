"""Each capability that is reported really runs, in a forward that another row shares."""

import asyncio
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from stepfuse import Delta, Request
from support.adapters import write_adapter
from support.engines import ON_CUDA
from support.models import stock_logprobs, tokens_for
from support.serving import assert_same, opened, until
from support.sight import asking, noise, write_qwen
from support.staging import cheap_proposals

pytestmark = pytest.mark.anyio
FREE = Request(prompt=tokens_for(0, 12), max_tokens=24, temperature=0, ignore_eos=True, logprobs=0)
OPTIONAL = {
    "type": "object",
    "properties": {"first": {"type": "boolean"}},
    "additionalProperties": False,
}
RECORD = replace(FREE, ignore_eos=None, grammar=OPTIONAL | {"required": ["first"]})
REPEATS = replace(FREE, logit_bias={50: 100})
PICTURED = replace(FREE, prompt=None, messages=asking(noise(0, 84, 84), "What?"))
DRAFT = {"draft": {"model": None}}
FACTS = {"device", "dtype", "max_context", "kv_budget", "composition"}
FACTS |= {"state", "kind", "weight_bytes", "models", "graph_replay", "why_no_graph_replay"}


class Run(NamedTuple):
    result: object
    sources: set
    """How its tokens came."""
    shared: list
    """Its part in each forward that had another row too."""
    load: object


def jumped(run):
    return "forced" in run.sources and any(s.known > 1 and not s.prefilling for s in run.shared)


def verified(source):
    return lambda run: source in run.sources and any(share.uncommitted for share in run.shared)


def in_every_step(run):
    return len(run.shared) >= run.result.usage.steps > 1


# Each has the model, the composition that it needs, a request, and the evidence.
PROOFS = {
    "method": (
        "llada",
        {},
        FREE,
        lambda run: all(share.uncommitted == 32 for share in run.shared[:9]) and in_every_step(run),
    ),
    "grouped_methods": ("llama", DRAFT, FREE, verified("draft")),
    "packed": ("llama", {}, FREE, in_every_step),
    "compiled_decode": (
        "llama",
        {"compiled_decode": True},
        FREE,
        lambda run: in_every_step(run) and run.load.compiled_forwards > 10,
    ),
    "grammar_batch": (
        "llama",
        {},
        RECORD,
        lambda run: in_every_step(run) and "first" in run.result.parsed,
    ),
    "shared_grammar_jump": ("llama", {"grammar_jump": True}, RECORD, jumped),
    "shared_grammar_proposals": ("llama", {"grammar_proposals": True}, RECORD, verified("grammar")),
    "shared_fill": (
        "llama",
        {"fill": True},
        replace(FREE, logit_bias={67: 100}, fill=[{"after": "a", "text": " tide runs"}]),
        jumped,
    ),
    "shared_speculative_echo": ("llama", {"echo": True}, REPEATS, verified("echo")),
    "shared_speculative_adapters": (
        "llama",
        DRAFT,
        replace(REPEATS, adapter="tuned"),
        verified("draft"),
    ),
    "speculative_logprobs": (
        "llama",
        DRAFT,
        FREE,
        lambda run: verified("draft")(run) and len(run.result.logprobs) == 24,
    ),
    "media_batch": (
        "qwen2_vl",
        {},
        PICTURED,
        lambda run: in_every_step(run) and run.shared[0].known > 9,
    ),
    "media_prefix_cache": ("qwen2_vl", {}, PICTURED, None),
    "checkpoints": ("llama", {}, FREE, None),
    "shared_checkpoints": ("llama", {}, FREE, None),
}
ALWAYS = {"method", "grouped_methods", "packed", "grammar_batch", "speculative_logprobs"}


async def beside_another_row(runtime, opening, count=None):
    """Reads `count` events, or all. Returns the stream, and its row's part in shared forwards."""
    other = Request(prompt="The", ignore_eos=True, seed=0, max_tokens=3000)
    async with runtime.stream(other) as neighbour:
        await anext(neighbour)
        own = max(runtime.batch._rows)
        reading = asyncio.create_task(neighbour.result())
        runtime.batch.metrics.recent.clear()
        async with opening as stream:
            events = (
                [await anext(stream) for _ in range(count)] if count else [e async for e in stream]
            )
        reading.cancel()
    forwards = (shares for _, shares, _ in runtime.batch.metrics.recent if len(shares) > 1)
    shared = [share for shares in forwards for share in shares if share.row != own]
    await until(lambda: not runtime.batch.stats.rows)
    return stream, events, shared


def assert_scored_as_by_the_stock_model(folder, prompt, result):
    tokens = list(result.tokens)
    want = stock_logprobs(folder, [*prompt, *tokens])[len(prompt) - 1 :][range(len(tokens)), tokens]
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(want, abs=1e-3)


@pytest.mark.parametrize("key", [key for key, proof in PROOFS.items() if proof[3]])
async def test_it_runs_in_a_shared_forward(tiny, tmp_path, monkeypatch, key):
    cheap_proposals(monkeypatch)
    kind, needed, request, holds = PROOFS[key]
    folder = write_qwen(tmp_path, kind) if "vl" in kind else tiny(kind)
    settings = {"composition": {"mixed_prefill": True, "compiled_decode": False}}
    if request.adapter:
        settings["adapters.tuned"] = write_adapter(tmp_path, folder, 0)[0]
    chosen = {"composition": {"draft.model": folder} if needed is DRAFT else needed}
    async with opened(folder, settings) as runtime:
        plain = runtime.capabilities[key]
        want = None if request.fill else await runtime.generate(request)
    settings["composition"] = settings["composition"] | chosen["composition"]
    async with opened(folder, settings | {"memory.prefix_cache": False}) as runtime:
        stream, events, shared = await beside_another_row(runtime, runtime.stream(request))
        sources = {name for e in events if isinstance(e, Delta) for name in e.sources}
        run = Run(await stream.result(), sources, shared, runtime.batch.stats)
        reported = runtime.capabilities
    assert holds(run), run
    if want:
        assert_same(run.result, want)
    else:  # a rule changes the text, so no plain run gives it
        assert run.result.text.startswith("a tide runs" * 2)
        assert_scored_as_by_the_stock_model(folder, request.prompt, run.result)
    expected = {"method": "denoising", "grouped_methods": ["autoregressive", "speculative"]}
    assert reported[key] == expected.get(key, True)
    assert key in ALWAYS or not needed or plain is False
    assert reported.keys() == PROOFS.keys() | FACTS


@pytest.mark.parametrize("compiled", [False, True])
async def test_it_says_whether_steps_are_replayed_or_else_why_not(tiny, compiled):
    settings = {"composition.preset": "auto", "composition.compiled_decode": compiled}
    async with opened(tiny(), settings) as runtime:
        replays, reason = map(runtime.capabilities.get, ("graph_replay", "why_no_graph_replay"))
    assert replays is (ON_CUDA and compiled)
    assert reason is None if replays else ("compiled_decode" if ON_CUDA else "NVIDIA") in reason


async def test_a_checkpoint_is_taken_and_resumed_in_shared_forwards(tiny):
    async with opened(tiny()) as runtime:
        want = await runtime.generate(FREE)
        stream, _, before = await beside_another_row(runtime, runtime.stream(FREE), count=5)
        stream, _, after = await beside_another_row(runtime, runtime.resume(stream.checkpoint()))
        assert (
            runtime.capabilities["checkpoints"]
            is runtime.capabilities["shared_checkpoints"]
            is True
        )
        assert_same(await stream.result(), want)
    assert len(before) >= 4
    assert len(after) >= 15


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.usefixtures("short_hits")
async def test_an_image_s_prefix_is_reused_beside_another_row(tmp_path, caching):
    async with opened(
        write_qwen(tmp_path, "qwen2_vl"), {"memory.prefix_cache": caching}
    ) as runtime:
        want = await runtime.generate(PICTURED)
        await until(lambda: not runtime.batch.stats.rows)
        stream, _, shared = await beside_another_row(runtime, runtime.stream(PICTURED))
        assert runtime.capabilities["media_prefix_cache"] is caching
        assert_same(await stream.result(), want)
    assert stream.usage.cached_tokens == (want.usage.prompt_tokens - 1) * caching
    assert len(shared) > 20
