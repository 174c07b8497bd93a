"""Resolves a composition: each value is the caller's, else the preset's, else the default."""

import re
from typing import Any, Literal

import msgspec
from msgspec import Struct

from stepfuse.config.errors import ConfigError
from stepfuse.config.settings import (
    CompositionSettings,
    DenoisingSettings,
    DraftMethod,
    KVSettings,
    Override,
    Settings,
)

DeviceKind = Literal["cpu", "cuda", "metal"]


class Paging(Struct, frozen=True, kw_only=True):
    block_size: int = 256
    direct: bool = False


class Drafting(Struct, frozen=True, kw_only=True):
    method: DraftMethod = "auto"
    model: str = ""
    """Without one, the checkpoint's own MTP head drafts."""
    num_draft_tokens: int = 3
    adaptive: bool = False


class Quantisation(Struct, frozen=True, kw_only=True):
    override: Override = "off"
    turbo_quant: str | None = None
    quantized_kv_start: int = 0
    fused_sdpa: bool = False

    @property
    def name(self) -> str:
        codec = self.turbo_quant or str(self.override)
        return f"{codec} from {self.quantized_kv_start}" if self.quantized_kv_start else codec


class Composition(Struct, frozen=True, kw_only=True):
    preset: str = "none"
    max_rows: int = 8
    mixed_prefill: bool = False
    mixed_token_budget: int = 256
    prefill_tail_split: bool = True
    vector_greedy_sampling: bool = True
    compiled_decode: bool = True
    grammar_jump: bool = False
    grammar_proposals: bool = False
    fill: bool = False
    echo: bool = False
    draft: Drafting | None = None
    greedy_draft: bool = False
    kv: Quantisation = Quantisation()
    paged_kv: Paging | None = None


# Its rows hold no KV, so only a forward's tokens need a low limit.
_ENCODER_ROWS = 512
_PORTABLE = {
    "max_rows": 32,
    "mixed_prefill": True,
    "prefill_tail_split": False,
    "grammar_jump": True,
    "grammar_proposals": True,
    "echo": True,
}
# What was measured to be faster on that device: see docs/performance.md.
_AUTO: dict[DeviceKind, dict[str, Any]] = {
    "cpu": _PORTABLE | {"paged_kv": {"block_size": 32}},
    "cuda": {
        "max_rows": 256,
        "mixed_prefill": True,
        "mixed_token_budget": 2048,
        "prefill_tail_split": False,
        "grammar_jump": True,
        "echo": True,
        "paged_kv": {"block_size": 64, "direct": True},
    },
    "metal": _PORTABLE,  # unmeasured there, so it is a CPU's without the kernels
}


def resolve(
    chosen: CompositionSettings, device: DeviceKind, direct_obstacle: str | None = None
) -> Composition:
    """`direct_obstacle` is the model's reason, if it has one, to go without our kernels."""
    if device == "metal":
        direct_obstacle = "it needs an NVIDIA GPU or a CPU, and the device is metal"
    elif device == "cuda" and chosen.kv and chosen.kv.turbo_quant:
        direct_obstacle = "on a GPU it can't read composition.kv.turbo_quant"
    values = dict(_AUTO[device]) if chosen.preset == "auto" else {}
    if direct_obstacle:
        values.pop("paged_kv", None)
    for key, value in _set_values(chosen).items():
        if key in ("paged_kv", "draft"):
            table = _set_values(value) if isinstance(value, Struct) else {}
            value = None if value is False else values.get(key, {}) | table
        values[key] = _quantisation(value) if key == "kv" else value
    if device == "cpu" and values.get("paged_kv") is not None:
        values["paged_kv"] = {"direct": not direct_obstacle} | values["paged_kv"]
    composition = msgspec.convert(values, Composition)
    paging = composition.paged_kv
    if paging and paging.direct and direct_obstacle:
        raise ConfigError(f"composition.paged_kv.direct can't be true: {direct_obstacle}")
    if paging and paging.direct and device == "cuda" and paging.block_size % 16:
        raise ConfigError(
            "composition.paged_kv.block_size must be a multiple of 16 with direct on a GPU"
        )
    if (draft := composition.draft) and not draft.model and draft.method not in ("auto", "mtp"):
        raise ConfigError(
            "composition.draft.model is not set: name a model on the hub, or a folder"
        )
    if composition.greedy_draft and not composition.draft:
        raise ConfigError("composition.greedy_draft needs composition.draft.model")
    return composition


def with_drafter(
    chosen: CompositionSettings, resolved: Composition, method: DraftMethod, block: int | None
) -> Composition:
    """The composition once the drafter's files are known. It may draft `block` tokens at once."""
    table = chosen.draft_table
    if block and (table.num_draft_tokens or 0) > block:
        raise ConfigError(
            f"composition.draft.num_draft_tokens can't be over {block}, this head's limit"
        )
    usual = {"adaptive": chosen.preset == "auto" and method != "model"}
    values = usual | ({"num_draft_tokens": block} if block else {}) | _set_values(table)
    draft = msgspec.convert(values | {"method": method}, Drafting)
    return msgspec.structs.replace(resolved, draft=draft)


def check(chosen: CompositionSettings) -> None:
    """Refuses what no device could honour. A CPU is the one that refuses least."""
    resolve(msgspec.structs.replace(chosen, preset="none"), "cpu")


def unpacked(chosen: CompositionSettings, resolved: Composition, why: str) -> Composition:
    """The composition for a model that keeps its own caches. What needs ours is refused."""
    asked = {
        "composition.paged_kv": chosen.paged_kv,
        "composition.compiled_decode": chosen.compiled_decode,
        "composition.kv": resolved.kv != Quantisation(),
    }
    _refuse(asked, why)
    return msgspec.structs.replace(resolved, paged_kv=None, compiled_decode=False)


def denoising(
    settings: Settings, device: DeviceKind, keeps_kv: bool, direct_obstacle: str | None = None
) -> Composition:
    """The composition for a model that denoises. What has no meaning there is refused."""
    chosen = settings.composition
    if device == "cuda":
        direct_obstacle = "its kernel is causal, and this model denoises blocks"
    resolved = resolve(chosen, device, direct_obstacle)
    idle = ("draft", "echo", "grammar_proposals", "compiled_decode", "prefill_tail_split")
    asked = {f"composition.{name}": getattr(chosen, name) for name in idle}
    asked["composition.kv.quantized_kv_start"] = resolved.kv.quantized_kv_start
    _refuse(asked, "this model denoises blocks, and has no step for one next token")
    if not keeps_kv:
        asked = {
            "composition.kv": resolved.kv != Quantisation(),
            "memory.prefix_cache_dir": settings.memory.prefix_cache_dir is not None,
        }
        _refuse(asked, "this model sees its whole text, and keeps no KV between steps")
    # Jumps change what a denoiser writes, so a GPU's preset keeps to the released answers.
    jumps = resolved.grammar_jump if device == "cpu" else bool(chosen.grammar_jump)
    return msgspec.structs.replace(resolved, grammar_jump=jumps, **dict.fromkeys(idle[1:], False))


def encoding(settings: Settings) -> Composition:
    """The composition for a text encoder. What has no meaning there is refused."""
    chosen, why = (
        settings.composition,
        "this model is an encoder, and reads each text in one forward",
    )
    asked = {f"composition.{name}": value for name, value in _set_values(chosen).items()}
    del asked["composition.preset"]
    rows = asked.pop("composition.max_rows", _ENCODER_ROWS)
    usual = DenoisingSettings()
    for name, value in _set_values(settings.denoising).items():
        asked[f"denoising.{name}"] = value != getattr(usual, name)
    _refuse(asked | {"model.rope_scaling": settings.model.rope_scaling}, why)
    plain = dict.fromkeys(
        ("prefill_tail_split", "compiled_decode", "vector_greedy_sampling"), False
    )
    values = {"preset": chosen.preset, "max_rows": rows, "mixed_prefill": True} | plain
    return msgspec.convert(values, Composition)


def _refuse(asked: dict[str, Any], why: str) -> None:
    for name, value in asked.items():
        if value:
            raise ConfigError(f"{name} can't be used: {why}")


def _quantisation(chosen: KVSettings) -> Quantisation:
    values = {"fused_sdpa": chosen.override == "config"} | _set_values(chosen)
    scheme = msgspec.convert(values, Quantisation)
    if scheme.turbo_quant is not None and not re.fullmatch("k[2458]v[23458]", scheme.turbo_quant):
        raise ConfigError(
            f"composition.kv.turbo_quant can't be {scheme.turbo_quant!r}; it is written as k8v3, "
            "with 2, 4, 5 or 8 key bits and 2, 3, 4, 5 or 8 value bits"
        )
    if scheme.turbo_quant and scheme.override != "off":
        raise ConfigError(
            "composition.kv.turbo_quant can't be combined with composition.kv.override"
        )
    for name in ("quantized_kv_start", "fused_sdpa"):
        if getattr(scheme, name) and scheme.override == "off" and not scheme.turbo_quant:
            raise ConfigError(f"composition.kv.{name} needs composition.kv.override or turbo_quant")
    return scheme


def _set_values(table: Struct) -> dict[str, Any]:
    return {key: value for key, value in msgspec.structs.asdict(table).items() if value is not None}
