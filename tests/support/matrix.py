"""Runs the cases of `pairs`, each beside its plain solo run."""

import asyncio
import json
import shutil
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial
from itertools import count, zip_longest
from operator import call, ne

import mlx.core as mx
import numpy as np
from msgspec.structs import replace

from stepfuse import Request
from stepfuse.actors.chat.messages import images_in
from support import staging
from support.activity import Activity
from support.engines import ON_CUDA, on_ranks, portable_attention
from support.families import tool
from support.heads import CASES, write_pair
from support.models import EOS, VOCABULARY, write_model
from support.pairs import DENOISERS, HEADS, RANKS, SETTINGS, features
from support.serving import assert_same, engine_of, opened
from support.sight import noise, write_qwen

# Heads read up to the third layer, and each tensor rank needs whole groups of quantised inputs.
_SIZES = {"num_hidden_layers": 3, "hidden_size": 128}
_KINDS = {
    "full attention": ("qwen3", _SIZES),
    "sliding window": ("gemma3", _SIZES),
    "experts": ("experts", _SIZES | {"moe_intermediate_size": 128}),
    "latent": ("latent", CASES["deepseek"].changes | _SIZES | {"moe_intermediate_size": 128}),
    "block diffusion": ("llada", {}),
    "masked": ("modernbert", {}),
    "second": ("llama", {}),
}
_SIGHTED = {"vision": "qwen3_vl", "recurrent": "qwen3_5"}
_SIGHTED_SIZES = {"vocab_size": VOCABULARY, "linear_value_head_dim": 32}
_MTP = {"recurrent": "qwen3.5", "latent": "deepseek"}
_HEADS = {"eagle3": "eagle3 with a window", "dflash": "dflash"}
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
    "adaptive": {"draft.adaptive": True},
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
    "fill rules": {"fill": [{"after": after, "text": " tide"} for after in ("a", "ef")]},
    "logprobs": {"logprobs": 2},
    "seed": {"temperature": 0.9, "top_p": 0.95},
    "penalties": {"repetition_penalty": 1.2, "frequency_penalty": 0.3},
    "n": {"n": 2},
    "adapter": {"adapter": "tuned"},
}
# With two tokens to choose from, any proposer is right about half of the time. They are e and f.
_COIN = {"logit_bias": dict.fromkeys((71, 72), 90)}
_ITEMS = {"type": "array", "items": {"enum": ["e", "ef", "fe"]}, "minItems": 4}
_RECORD = _SCHEMA | {"properties": {"ok": {"type": "boolean"}, "name": _ITEMS}}
LEFT_TO_CHANCE = {"prediction", "propose", "fill rules", "stop"}
"""Whether these act for a request depends on its reply."""
# A quantised value on a rounding border can fall either way, which moves logits by up to this.
_CODE_FLIP = 0.1


class Matrix:
    def __init__(self, scratch):
        self._scratch, self._numbers, self._second = scratch, count(), None

    def model(self, name):
        folder = self._scratch / name
        if not folder.exists():
            folder.mkdir()
            if name in _SIGHTED:
                write_qwen(folder, _SIGHTED[name], **_SIGHTED_SIZES)
            else:
                kind, changes = _KINDS[name]
                write_model(folder, kind, **changes)
            layers = [{"layer_idx": 1, "bits": 8, "group_size": 32}]
            (folder / "kv_config.json").write_text(json.dumps(layers))
        return folder

    def drafter(self, model, name):
        """Returns the settings that name it."""
        folder = self._scratch / f"{name} for {model}"
        if name == "draft model":
            if not folder.exists():
                _blur(shutil.copytree(self.model(model), folder) / "model.safetensors")
            return {"draft.model": folder}
        if name == "mtp" and model not in _MTP:
            return {"draft.method": "mtp"}
        if not folder.exists():
            folder.mkdir()
            write_pair(folder, _HEADS.get(name) or _MTP[model], model=self.model(model))
        own = {"draft.model": folder / ("model" if name == "mtp" else "head")}
        return own | {"draft.method": name, "draft.num_draft_tokens": 3}

    def settings(self, model, on):
        composition = {name: name in on for name in _SWITCHES}
        composition["kv.fused_sdpa"] = "fused_sdpa" in on
        for name in on:
            is_drafter = name in ("draft model", *HEADS)
            composition |= self.drafter(model, name) if is_drafter else _SETTINGS.get(name, {})
        settings = {"composition": composition}
        if "quantize" in on and not ON_CUDA:  # MLX takes minutes to build its products there
            settings["model.quantize"] = 4
        if model in DENOISERS:
            settings["denoising"] = _DENOISING
        elif ON_CUDA and "paged_kv" in on and "turbo_quant" not in on:
            composition["paged_kv.direct"] = True
        if on >= {"paged_kv", "portable attention"}:
            composition["paged_kv.direct"] = False
        if "prefix_cache_dir" in on:
            settings["memory.prefix_cache_dir"] = self._scratch / f"kv {next(self._numbers)}"
        if "second model" in on:
            second = {"id": self.model("second"), "dtype": "float32", "preload": True}
            settings["models.second"] = second
        for mode in on.intersection(RANKS):
            settings |= on_ranks(mode)
        return settings

    def request(self, on, number, more=""):
        text = f"Ticket {number % 2}: the boats wait, the boats wait for the morning tide.{more}"
        image = {"type": "image", "image": noise(number % 3, 56, 84)}
        content = [image, {"type": "text", "text": text}] if "image" in on else text
        fields = {"max_tokens": 16, "temperature": 0, "seed": number}
        for name in on:
            fields |= _FIELDS.get(name, {})
        if "tools" in on:
            choice = "auto" if "grammar" in on else "required"
            fields |= {"tools": [tool("go", far={"type": "boolean"})], "tool_choice": choice}
            fields["max_tokens"] = 48
        messages = [{"role": "system", "content": "The river runs down to the harbour."}]
        return Request(messages=[*messages, {"role": "user", "content": content}], **fields)

    def requests(self, cases):
        """Yields each case's request with its features. Three more give the settings and the
        proposers something to do, whatever the cases' own replies are. The last runs alone."""
        owns = list(map(features, cases))
        for number, on in enumerate(owns):
            yield self.request(on, number), on
        chancy, first = set().union(*owns) & LEFT_TO_CHANCE, len(cases)
        repeating = replace(self.request({"logprobs"}, first), logit_bias={71: 100})
        yield replace(repeating, max_tokens=32), set()
        chancy |= {"seed", "fill rules"} if cases[0]["fill"] else {"seed"}
        sampled = self.request(chancy, first + 1)
        yield replace(sampled, max_tokens=32, temperature=4.0, **_COIN), chancy
        # Its prompt takes several chunks. With a window, it is long enough for that to wrap around.
        length = 330 if cases[0]["model"] == "sliding window" else 50
        long = self.request({"seed"}, first + 2, "x" * length)
        yield replace(long, max_tokens=24, grammar=_RECORD), set()
        yield replace(repeating, max_tokens=2), set()

    def solo(self, case):
        """One row at a time, with only what may change the output."""
        kept = {case["kv"], "quantized_kv_start", "fill", "quantize"}
        kept |= {"grammar_jump"} if case["model"] in DENOISERS else set()
        # Tensor ranks add up in another order, and int8 activations magnify that.
        kept |= {"tensor"} if case["path"] == "quantize" else set()
        settings = self.settings(case["model"], features(case) & kept)
        plain = {"composition.max_rows": 1, "memory.prefix_cache": False}
        return opened(self.model(case["model"]), settings | plain)

    async def expected(self, runtime, request, on):
        """Returns the request, with guesses that are good but not always right, and its result."""
        want = await runtime.generate(request)
        if "stop" in on:
            request = replace(request, stop=_late_piece(want.text) or "§")
            if request.seed % 2 and not request.logit_bias:
                middle = want.tokens[len(want.tokens) // 2 :][:1]
                request = replace(request, stop_token_ids=middle, min_tokens=4)
            want = await runtime.generate(request)
        if "prediction" in on:
            request = replace(request, prediction=f"{want.text[:12]} or {want.text[14:]}")
        if "propose" in on:
            request = replace(request, propose=_oracle(want))
        return request, want

    async def second(self):
        """A request for the second model, and its result when that is served alone."""
        if not self._second:
            request = Request(prompt=list(range(3, 40)), max_tokens=40, ignore_eos=True, seed=99)
            async with opened(self.model("second")) as runtime:
                self._second = replace(request, model="second"), await runtime.generate(request)
        return self._second

    async def together(self, cases, expected, in_turn):
        """Returns the results, and what acted."""
        case, activity, requests = cases[0], Activity(), [request for request, _ in expected]
        on = features({name: case[name] for name in SETTINGS})
        second = await self.second() if "second model" in on else None
        async with AsyncExitStack() as stack:
            stack.enter_context(portable_attention("portable attention" in on))
            stack.enter_context(staging.without_warming_up())
            with activity.loading():
                opening = opened(self.model(case["model"]), self.settings(case["model"], on))
                runtime = await stack.enter_async_context(opening)
            await self.mount(runtime, requests)
            staging.steady(engine_of(runtime))
            stack.enter_context(activity.serving(runtime, case))
            if "prefix_cache_dir" in on:
                await staging.move_prompts_to_disk(runtime, requests[:-2])
            if "preemption" in on:
                longest = max(want.usage.prompt_tokens for _, want in expected)
                staging.squeeze(engine_of(runtime), longest)
            runs = [
                partial(_resumed, runtime) if own and own["resume"] else runtime.generate
                for own, _ in zip_longest(cases, requests[:-1])
            ]
            if in_turn:
                results = [await run(each) for run, each in zip(runs, requests, strict=False)]
            else:
                staging.start_together(runtime, [*requests[:-1], *(second or ())[:1]])
                # Nobody reads it until the others have ended, so its row stays beside theirs.
                beside = second and await stack.enter_async_context(runtime.stream(second[0]))
                results = await asyncio.gather(*map(call, runs, requests))
                if beside:
                    assert_same(await beside.result(), second[1])
            results.append(await runtime.generate(requests[-1]))
        for request, result in zip(requests, results, strict=True):
            activity.note_reply(request, result)
        return results, activity

    async def expectations(self, cases):
        """Returns all the requests of a run, and their solo results."""
        planned = list(self.requests(cases))
        async with self.solo(cases[0]) as solo:
            await self.mount(solo, [request for request, _ in planned])
            return [await self.expected(solo, *each) for each in planned]

    async def check(self, cases, expected=None, in_turn=False):
        """Raises unless each request gives its solo run's result. Returns what acted."""
        case, expected = cases[0], expected or await self.expectations(cases)
        results, activity = await self.together(cases, expected, in_turn)
        for got, (request, want) in zip(results, expected, strict=True):
            if not (case["kv"] and await self.parted_on_a_tie(case, request, got, want)):
                assert_same(got, want, _CODE_FLIP if case["kv"] else 1e-3)
        return activity

    async def parted_on_a_tie(self, case, request, got, want):
        """Whether each choice that differs does so first at a token which the solo run also takes
        once it is nudged that way."""
        parted = [at for at, own in enumerate(got.choices) if own.tokens != want.choices[at].tokens]
        for at in parted:
            ours, theirs = ((*each.choices[at].tokens, EOS) for each in (got, want))
            first = next(i for i, pair in enumerate(zip(ours, theirs, strict=False)) if ne(*pair))
            bias = Counter(request.logit_bias)
            bias[ours[first]] = min(bias[ours[first]] + _CODE_FLIP, 100)
            async with self.solo(case) as solo:
                await self.mount(solo, [request])
                nudged = await solo.generate(replace(request, logit_bias=dict(bias)))
            if (*nudged.choices[at].tokens, EOS)[: first + 1] != ours[: first + 1]:
                return False
        return bool(parted)

    async def mount(self, runtime, requests):
        if not any(request.adapter for request in requests):
            return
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


def _blur(file):
    """Makes a fair drafter of a model."""
    tensors, metadata = mx.load(str(file), return_metadata=True)
    random = np.random.default_rng(0)
    blurred = {
        name: each + 0.1 * each.std() * mx.array(random.standard_normal(each.shape, np.float32))
        for name, each in sorted(tensors.items())
    }
    mx.eval(blurred)
    mx.save_safetensors(str(file), blurred, metadata)


def _late_piece(text):
    """The shortest text that first comes two thirds of the way through."""
    at = len(text) * 2 // 3
    pieces = (text[max(at - size, 0) : at + 2] for size in range(at + 1))
    return next(piece for piece in pieces if text.index(piece) + len(piece) > at or not piece)


def _oracle(want):
    def propose(tokens, most):
        at = len(tokens) - want.usage.prompt_tokens
        right = list(want.tokens[at : at + min(most, 3)])
        return [[], right, [*right[:1], 7, 8]][at % 3][:most]

    return propose


async def _resumed(runtime, request):
    async with runtime.stream_together([request], one_token_deltas=True) as events:
        for _ in range(5):
            await anext(events, None)
        checkpoint = json.dumps(events.checkpoint())
    images = [image for _, image in images_in(request.messages)]
    async with runtime.resume(checkpoint, images) as events:
        return await events.result()
