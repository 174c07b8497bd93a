"""LoRA adapters, mixed in one batch."""

import asyncio
import json

import mlx.core as mx
import pytest
from msgspec.structs import replace

from stepfuse import Config, ConfigError, Request, RequestError
from support.adapters import write_adapter
from support.models import stock_logprobs, tokens_for
from support.serving import assert_same, opened, serving, until

pytestmark = pytest.mark.anyio
PROMPT = tokens_for(0, 40)
ASK = Request(prompt=PROMPT, max_tokens=12, logprobs=0, seed=0, ignore_eos=True)
PATTERNS = {"rank_pattern": {"q_proj": 6}, "alpha_pattern": {"down_proj": 3}, "use_rslora": True}


@pytest.mark.parametrize(
    ("kind", "changes", "drafts"),
    [
        ("qwen3", {}, False),
        ("llama", {"bits": 4}, False),
        ("gemma3", {}, False),
        ("hybrid", {}, False),
        ("experts", {}, False),
        ("own caches", {}, False),
        ("llama", {}, True),
    ],
    ids=str,
)
async def test_rows_with_different_adapters_share_forwards_and_equal_the_merged_models(
    tiny, tmp_path, kind, changes, drafts
):
    base = tiny(kind, **changes)
    made = {
        "all": write_adapter(tmp_path / "a", base, 1),
        "some": write_adapter(tmp_path / "b", base, 2, ("v_proj", "up_proj", "w3")),
        "peft": write_adapter(tmp_path / "c", base, 3, peft=True, **PATTERNS),
    }
    settings = {"adapters": {name: folders[0] for name, folders in made.items()}}
    settings |= {"composition.draft.model": base} if drafts else {}
    async with opened(base, settings) as runtime:
        names = [None, *made]
        results = await asyncio.gather(
            *(runtime.generate(replace(ASK, adapter=name)) for name in names)
        )
        load, capabilities = runtime.batch.stats, runtime.capabilities
        again = await runtime.generate(replace(ASK, adapter="all"))
    for name, result in zip(names, results, strict=True):
        want = stock_logprobs(made[name][1] if name else base, [*PROMPT, *result.tokens])[39:-1]
        got = [entry.logprob for entry in result.logprobs]
        assert got == pytest.approx(want[range(12), list(result.tokens)], abs=5e-4)
        assert result.usage.cached_tokens == 0
        assert (
            bool(result.usage.proposed_tokens)
            == drafts
            == capabilities["shared_speculative_adapters"]
        )
    assert len({round(result.logprobs[0].logprob, 2) for result in results}) == 4
    assert load.forward_rows > 2 * load.forwards
    assert load.compiled_forwards or drafts or kind == "own caches"
    assert (again.tokens, again.usage.cached_tokens) == (results[1].tokens, 39)


async def test_mounting_and_unmounting_while_requests_run(tiny, tmp_path):
    first, second = (write_adapter(tmp_path / str(seed), tiny(), seed)[0] for seed in (1, 2))
    long = replace(ASK, adapter="a", max_tokens=80)
    async with opened(tiny(), {"adapters.a": first}) as runtime:
        want = await runtime.generate(long)
        async with runtime.stream(long) as events:
            await anext(events)
            checkpoint = events.checkpoint()
            await runtime.mount_adapter("a", second)
            other = await runtime.generate(long)
            await runtime.unmount_adapter("a")
            assert_same(await events.result(), want)
        assert (other.tokens != want.tokens, other.usage.cached_tokens) == (True, 0)
        await until(lambda: not runtime.registry.default.adapters._held)
        for name in ("a", str(first)):
            with pytest.raises(RequestError, match="is not mounted"):
                await runtime.generate(replace(ASK, adapter=name))
        with pytest.raises(RequestError, match="adapter that isn't mounted"):
            async with runtime.resume(checkpoint):
                pass
        await runtime.mount_adapter("renamed", first)
        async with runtime.resume(checkpoint) as events:
            assert_same(await events.result(), want)


def rewrite(folder, change):
    file = str(folder / "adapters.safetensors")
    tensors = mx.load(file)
    mx.eval(tensors)
    mx.save_safetensors(file, change(tensors))


async def test_what_is_not_supported_is_refused_by_name(tiny, tmp_path):
    def made(name, base=None, **config):
        return write_adapter(tmp_path / name, base or tiny(), 0, **config)[0]

    cases = {
        "DoRA is not": made("a", fine_tune_type="dora"),
        "use_dora": made("b", peft=True, use_dora=True),
        "another base model": made("c", tiny(hidden_size=32)),
        "lm_head.lora_a is not LoRA": made("d", targets=("lm_head",)),
        "model.norm.weight is not LoRA": (extra := made("e")),
        "only one of its two": (half := made("f")),
        "may be pickled": (pickled := made("g")),
        "has no adapters.safetensors": tmp_path,
        "is not a folder": tmp_path / "absent",
    }
    rewrite(extra, lambda tensors: tensors | {"model.norm.weight": mx.ones(64)})
    rewrite(half, lambda tensors: dict(list(tensors.items())[1:]))
    (pickled / "adapters.safetensors").rename(pickled / "adapter_model.bin")
    async with opened(tiny()) as runtime:
        for complaint, folder in cases.items():
            with pytest.raises(ConfigError, match=rf"^adapters\.x: .*{complaint}"):
                await runtime.mount_adapter("x", folder)
        assert runtime.adapters == []
    with pytest.raises(ConfigError, match=r"adapters\.x: DoRA"):
        async with opened(tiny(), {"adapters.x": cases["DoRA is not"]}):
            pass


def test_over_http_an_adapter_is_a_model_or_a_field(tiny, tmp_path):
    write_adapter(tmp_path, tiny(), 1)
    (tmp_path / "a.toml").write_text('[adapters]\n"sql-v1.2" = "adapter"\n')
    adapters = Config.load(tmp_path / "a.toml").adapters
    body = {"prompt": PROMPT, "max_tokens": 8, "seed": 0}
    with serving(tiny(), {"adapters": adapters}) as server:
        assert [model.id for model in server.openai.models.list()][-1] == "sql-v1.2"
        replies = [
            server.http.post("/v1/completions", json=body | fields)
            for fields in ({}, {"model": "sql-v1.2"}, {"adapter": "sql-v1.2"}, {"adapter": "b"})
        ]
    base, named, field = (reply.json()["choices"][0]["text"] for reply in replies[:3])
    assert base != named == field
    assert json.loads(replies[3].text)["error"]["param"] == "adapter"
