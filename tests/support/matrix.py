"""Runs the cases of `pairs`, each beside its plain solo run."""

import asyncio
import json
import shutil
from itertools import count

import mlx.core as mx
import numpy as np
from msgspec.structs import replace

from stepfuse import Request
from stepfuse.actors.chat.messages import images_in
from support.engines import ON_CUDA, portable_attention
from support.families import tool
from support.models import write_model
from support.pairs import SETTINGS, features
from support.serving import assert_same, engine_of, opened
from support.sight import noise, write_qwen

_KINDS = {
    "full attention": "qwen3",
    "sliding window": "gemma3",
    "block diffusion": "llada",
    "masked": "modernbert",
}
_SIGHTED = {"vision": "qwen3_vl", "hybrid": "qwen3_5"}
_DENOISING = {"block_length": 8, "threshold": 0.06}
_SWITCHES = [
    *("greedy_draft", "mixed_prefill", "prefill_tail_split", "vector_greedy_sampling"),
    *("compiled_decode", "grammar_jump", "grammar_proposals", "fill", "echo"),
]
_SETTINGS = {
    "kv 8": {"kv.override": 8},
    "kv 4": {"kv.override": 4},
    "kv config": {"kv.override": "config"},
    "turbo_quant": {"kv.turbo_quant": "k8v4"},
    "quantized_kv_start": {"kv.quantized_kv_start": 60},
    "adaptive draft": {"draft.adaptive": True},
    "paged_kv": {"paged_kv.block_size": 16},
    "max_rows": {"max_rows": 3},
    "mixed_prefill": {"mixed_token_budget": 50},
}
_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 9}, "ok": {"type": "boolean"}},
    "required": ["name"],
    "additionalProperties": False,
}
_FIELDS = {
    "grammar": {"grammar": _SCHEMA},
    "fill rules": {"fill": [{"after": "a", "text": " tide"}]},
    "logprobs": {"logprobs": 2},
    "seed": {"temperature": 0.9, "top_p": 0.95},
    "penalties": {"repetition_penalty": 1.2, "frequency_penalty": 0.3},
    "n": {"n": 2},
    "adapter": {"adapter": "tuned"},
}
# A quantised value on a rounding border can fall either way, which moves logits by up to this.
_CODE_FLIP = 0.1


class Matrix:
    def __init__(self, scratch, more=None):
        """Every run but the solo ones has `more` settings."""
        self._scratch, self._numbers, self._more = scratch, count(), more or {}

    def model(self, name, blur=0.0):
        folder = self._scratch / f"{name} {blur}"
        if not folder.exists():
            folder.mkdir()
            if name in _SIGHTED:
                write_qwen(folder, _SIGHTED[name])
            else:
                write_model(folder, _KINDS[name], blur=blur)
            layers = [{"layer_idx": 1, "bits": 8, "group_size": 32}]
            (folder / "kv_config.json").write_text(json.dumps(layers))
        return folder

    def settings(self, model, on):
        composition = {name: name in on for name in _SWITCHES} | {
            "kv.fused_sdpa": "fused_sdpa" in on
        }
        for name in on:
            composition |= _SETTINGS.get(name, {})
        if on & {"draft", "adaptive draft"}:
            composition["draft.model"] = self.model(model, blur=0.1)
        settings = {"composition": composition}
        if "quantize" in on and not ON_CUDA:  # MLX takes minutes to build its products there
            settings["model.quantize"] = 4
        if model in ("block diffusion", "masked"):
            settings["denoising"] = _DENOISING
        elif ON_CUDA and "paged_kv" in on and "turbo_quant" not in on:
            composition["paged_kv.direct"] = True
        if on >= {"paged_kv", "portable attention"}:
            composition["paged_kv.direct"] = False
        if "prefix_cache_dir" in on:
            settings["memory.prefix_cache_dir"] = self._scratch / f"kv {next(self._numbers)}"
        return settings

    def request(self, on, number):
        text = f"Ticket {number % 2}: the boats wait, the boats wait for the morning tide."
        image = {"type": "image", "image": noise(number % 3, 56, 84)}
        content = [image, {"type": "text", "text": text}] if "image" in on else text
        fields = {"max_tokens": 24, "temperature": 0, "seed": number}
        for name in on:
            fields |= _FIELDS.get(name, {})
        if "tools" in on:
            choice = "auto" if "grammar" in on else "required"
            fields |= {"tools": [tool("go", far={"type": "boolean"})], "tool_choice": choice}
            fields["max_tokens"] = 48
        messages = [{"role": "system", "content": "The river runs down to the harbour."}]
        return Request(messages=[*messages, {"role": "user", "content": content}], **fields)

    def solo(self, case):
        """One row at a time, with only what may change the output."""
        kept = {case["kv"], "quantized_kv_start", "fill", "quantize"}
        kept |= {"grammar_jump"} if case["model"] in ("block diffusion", "masked") else set()
        settings = self.settings(case["model"], features(case) & kept)
        plain = {"composition.max_rows": 1, "memory.prefix_cache": False}
        return opened(self.model(case["model"]), settings | plain)

    async def expected(self, runtime, cases):
        """Each case's request, which guesses well but not always right, and its result."""
        await self.mount(runtime)
        found = []
        for number, case in enumerate(cases):
            want = await runtime.generate(request := self.request(on := features(case), number))
            if "stop" in on:
                request = replace(request, stop=want.text[len(want.text) * 2 // 3 :][:2] or "§")
                if number % 2:
                    middle = want.tokens[len(want.tokens) // 2 :][:1]
                    request = replace(request, stop_token_ids=middle, min_tokens=4)
                want = await runtime.generate(request)
            if "prediction" in on:
                request = replace(request, prediction=f"{want.text[:12]} or {want.text[14:]}")
            if "propose" in on:
                request = replace(request, propose=_oracle(want))
            found.append((request, want))
        return found

    async def together(self, cases, expected, in_turn=False):
        """Returns the results and the runtime, which is closed."""
        model, on = cases[0]["model"], features({name: cases[0][name] for name in SETTINGS})
        async with opened(self.model(model), self.settings(model, on) | self._more) as runtime:
            await self.mount(runtime)
            if "preemption" in on:
                _squeeze(runtime, max(want.usage.prompt_tokens for _, want in expected) + 64)
            runs = (
                _resumed(runtime, request) if case["resume"] else runtime.generate(request)
                for case, (request, _) in zip(cases, expected, strict=True)
            )
            results = [await run for run in runs] if in_turn else await asyncio.gather(*runs)
            return results, runtime

    async def check(self, cases, before=lambda: None, in_turn=False):
        async with self.solo(cases[0]) as solo:
            expected = await self.expected(solo, cases)
            before()
            with portable_attention(cases[0]["path"] == "portable attention"):
                results, runtime = await self.together(cases, expected, in_turn)
            for got, (request, want) in zip(results, expected, strict=True):
                if cases[0]["kv"] and await _parted_on_a_tie(solo, request, got, want):
                    continue
                assert_same(got, want, _CODE_FLIP if cases[0]["kv"] else 1e-3)
        return runtime

    async def mount(self, runtime):
        folder, random = self._scratch / "adapter", np.random.default_rng(0)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        tensors = {}
        for name, (inputs, outputs) in runtime.model_info.adaptable.items():
            for part, shape in (("a", (inputs, 4)), ("b", (4, outputs))):
                tensors[f"model.{name}.lora_{part}"] = mx.array(random.normal(0, 0.1, shape))
        mx.save_safetensors(str(folder / "adapters.safetensors"), tensors)
        (folder / "adapter_config.json").write_text('{"lora_parameters": {"scale": 1}}')
        await runtime.mount_adapter("tuned", folder)


def _oracle(want):
    def propose(tokens, most):
        at = len(tokens) - want.usage.prompt_tokens
        right = list(want.tokens[at : at + min(most, 3)])
        return [right, [*right[:1], 7, 8], []][at % 3][:most]

    return propose


def _squeeze(runtime, length):
    """Room for little more than two rows. And whatever that does, every fifth forward preempts."""
    engine = engine_of(runtime)
    stores = [store for worker in engine._workers for store in worker.runner.stores]
    engine.memory.budget.limit = int(2.2 * sum(store.bytes_for(length) for store in stores))
    step, calls, worker = engine.run_round, count(1), engine.target

    def squeezing(messages):
        held = [row for row in worker.rows.values() if row.answered and row.sequence.entries]
        if held and not (call := next(calls)) % (5 * worker.runner.stages):
            worker.scheduler.preempt(held[call % len(held)])
            worker.scheduler.preemptions += 1
        return step(messages)

    engine.run_round = squeezing


async def _resumed(runtime, request):
    async with runtime.stream_together([request], one_token_deltas=True) as events:
        for _ in range(5):
            await anext(events, None)
        checkpoint = json.dumps(events.checkpoint())
    images = [image for _, image in images_in(request.messages)]
    async with runtime.resume(checkpoint, images) as events:
        return await events.result()


async def _parted_on_a_tie(solo, request, got, want):
    """Whether each choice that differs does so first at a token which the solo run also takes
    once it is nudged that way."""
    parted = [at for at, own in enumerate(got.choices) if own.tokens != want.choices[at].tokens]
    for at in parted:
        ours, theirs = ((*each.choices[at].tokens, 2) for each in (got, want))
        first = next(
            i for i, pair in enumerate(zip(ours, theirs, strict=False)) if len({*pair}) > 1
        )
        nudged = await solo.generate(replace(request, logit_bias={ours[first]: _CODE_FLIP}))
        if (*nudged.choices[at].tokens, 2)[: first + 1] != ours[: first + 1]:
            return False
    return bool(parted)
