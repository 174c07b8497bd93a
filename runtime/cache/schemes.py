"""Picks each layer's codec from the settings, and says what doesn't fit."""

import json
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from stepfuse.config.errors import ConfigError, explain
from stepfuse.config.loading import read_text
from stepfuse.config.presets import Quantisation
from stepfuse.runtime.cache.codecs import PLAIN, Affine, Codec, Turbo
from stepfuse.runtime.cache.spec import AttentionSpec


class _Entry(Struct):
    layer_idx: Annotated[int, Meta(ge=0)]
    bits: Literal[2, 3, 4, 5, 6, 8]
    group_size: Literal[32, 64, 128] = 64


def with_codecs(
    layers: dict[int, AttentionSpec], count: int, scheme: Quantisation, folder: Path
) -> list[AttentionSpec]:
    """`layers` are those with attention, by their index among the model's `count`."""
    name = "composition.kv.turbo_quant" if scheme.turbo_quant else "composition.kv.override"
    codecs, found = _codecs(count, scheme, folder), []
    for at, layer in layers.items():
        codec = codecs[at]
        if layer.latent:  # its values are part of its keys
            codec = Codec(codec.keys, codec.keys, codec.tiled)
        found.append(layer._replace(codec=codec))
        for dim, side in ((layer.key_dim, codec.keys), (layer.value_dim, codec.values)):
            problem = f"{name} doesn't fit layer {at}: its head size, {dim}, is not"
            if isinstance(side, Affine | Turbo) and dim % side.group:
                raise ConfigError(f"{problem} a multiple of {side.group}")
            if isinstance(side, Turbo) and dim & (dim - 1):
                raise ConfigError(f"{problem} a power of two")
    return found


def _codecs(count: int, scheme: Quantisation, folder: Path) -> list[Codec]:
    def affine(bits: int, group: int) -> Codec:
        return Codec(Affine(bits, group), Affine(bits, group), scheme.fused_sdpa)

    if scheme.turbo_quant:
        key_bits, value_bits = map(int, scheme.turbo_quant[1::2])
        return [Codec(Affine(key_bits, 32), Turbo(value_bits), scheme.fused_sdpa)] * count
    if scheme.override != "config":
        return [PLAIN if scheme.override == "off" else affine(scheme.override, 64)] * count
    file, codecs = folder / "kv_config.json", [PLAIN] * count
    try:
        entries = msgspec.convert(json.loads(read_text(file)), list[_Entry])
    except msgspec.ValidationError as error:
        raise ConfigError(f"{file}{': '.join(explain(error))}") from None
    except ValueError as error:
        raise ConfigError(
            f'composition.kv.override = "config" needs {file.name}: {error}'
        ) from None
    for entry in entries:
        if entry.layer_idx >= count or codecs[entry.layer_idx] != PLAIN:
            problem = (
                f"is past the model's {count} layers"
                if entry.layer_idx >= count
                else "is there twice"
            )
            raise ConfigError(f"{file}: layer_idx {entry.layer_idx} {problem}")
        codecs[entry.layer_idx] = affine(entry.bits, entry.group_size)
    return codecs
