"""Resolves a composition: each value is the caller's, else the preset's, else the default."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from stepfuse.config.errors import ConfigError
from stepfuse.config.settings import CompositionSettings

DeviceKind = Literal["cpu", "cuda", "metal"]


class Paging(Struct, frozen=True, kw_only=True):
    block_size: int = 256
    direct: bool = False


class Composition(Struct, frozen=True, kw_only=True):
    preset: str = "none"
    max_rows: int = 8
    mixed_prefill: bool = False
    mixed_token_budget: int = 256
    prefill_tail_split: bool = True
    vector_greedy_sampling: bool = True
    compiled_decode: bool = True
    paged_kv: Paging | None = None


# Only what was measured to be faster on that device: see docs/performance.md.
_AUTO: dict[DeviceKind, dict[str, Any]] = {
    "cpu": {"max_rows": 32, "mixed_prefill": True, "prefill_tail_split": False},
    "cuda": {
        "max_rows": 64,
        "mixed_prefill": True,
        "mixed_token_budget": 2048,
        "prefill_tail_split": False,
        "paged_kv": {"block_size": 64, "direct": True},
    },
    "metal": {},
}


def resolve(
    chosen: CompositionSettings, device: DeviceKind, direct_obstacle: str | None = None
) -> Composition:
    """`direct_obstacle` is the model's reason, if it has one, to go without the CUDA kernel."""
    if device != "cuda":
        direct_obstacle = f"it needs an NVIDIA GPU and MLX's CUDA build, and the device is {device}"
    values = dict(_AUTO[device]) if chosen.preset == "auto" else {}
    if direct_obstacle:
        values.pop("paged_kv", None)
    for key, value in _set_values(chosen).items():
        if key == "paged_kv":
            table = _set_values(value) if isinstance(value, Struct) else {}
            value = None if value is False else values.get(key, {}) | table
        values[key] = value
    composition = msgspec.convert(values, Composition)
    if composition.paged_kv and composition.paged_kv.direct and direct_obstacle:
        raise ConfigError(f"composition.paged_kv.direct can't be true: {direct_obstacle}")
    if (
        composition.paged_kv
        and composition.paged_kv.direct
        and composition.paged_kv.block_size % 16
    ):
        raise ConfigError("composition.paged_kv.block_size must be a multiple of 16 with direct")
    return composition


def _set_values(table: Struct) -> dict[str, Any]:
    return {key: value for key, value in msgspec.structs.asdict(table).items() if value is not None}
