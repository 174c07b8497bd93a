"""Reads a config.json as transformers does, where mlx-lm would read it otherwise."""

import dataclasses
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mlx_lm.utils import _get_classes
from transformers import CONFIG_MAPPING

from stepfuse.runtime.models.files import read_json

Config = dict[str, Any]

UNKNOWN_CONTEXT = 4096
MTP_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "deepseek_v3", "glm4_moe", "glm4_moe_lite")
"""The models whose own draft head is supported."""
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_context_length",
    "model_max_length",
    "context_length",
    "n_ctx",
)
# A tokenizer with no limit states a huge one.
_LONGEST_CONTEXT = 2**31


class ContextLength(NamedTuple):
    tokens: int
    source: str | None
    """Where it was found. None if nothing states it."""


def context_length(folder: Path, config: Config) -> ContextLength:
    """The most tokens that the model was made for."""
    text = config.get("text_config") or config
    stated = _stated(text) or _stated(config)
    rope = text.get("rope_parameters") or text.get("rope_scaling")
    if isinstance(rope, dict) and rope_type(rope) == "yarn":
        # To lengthen a context, Qwen's users add YaRN and leave the stated length alone.
        original = rope.get("original_max_position_embeddings") or (stated or ("", 0))[1]
        stretched = int(original * (rope.get("factor") or 1))
        if stated and stretched > stated[1]:
            return ContextLength(stretched, "the YaRN factor")
    if stated:
        return ContextLength(stated[1], f"{stated[0]} in config.json")
    # A nested config leaves out what equals the default of its class in transformers.
    library, defaults = "transformers", _transformers_defaults(config)
    if defaults is None:
        library, defaults = "mlx-lm", _arguments(config)
    if usual := _stated(defaults):
        return ContextLength(usual[1], f"the default of {library} for {config['model_type']}")
    tokenizer = read_json(folder / "tokenizer_config.json")
    if limit := _stated(tokenizer):
        return ContextLength(limit[1], f"{limit[0]} in tokenizer_config.json")
    return ContextLength(UNKNOWN_CONTEXT, None)


def corrections(config: Config, has_output_head: bool) -> Config:
    """The top-level entries to replace, so that mlx-lm builds the model that the config means.

    mlx-lm ignores a key that it doesn't know, and the model then runs with wrong numbers.
    """
    text, known = config.get("text_config") or config, _arguments(config)
    required = [key for key, default in known.items() if default is dataclasses.MISSING]
    meant = _renamed_keys(config, [key for key in required if key not in text])
    if "layer_types" not in known:
        meant |= _layer_period(text.get("layer_types"))
    if "rope_parameters" not in known:
        meant |= _older_rope_keys(text.get("rope_parameters"))
    if has_output_head and known.get("tie_word_embeddings") is True and text is config:
        meant["tie_word_embeddings"] = False  # or the head's weights would be dropped
    unstated = {key: value for key, value in meant.items() if text.get(key) is None}
    changes = {key: value for key, value in unstated.items() if known.get(key, value) != value}
    rope = changes.get("rope_scaling") or text.get("rope_scaling")
    if isinstance(rope, dict) and rope_type(rope) == "yarn" and (stated := _stated(text)):
        key = "original_max_position_embeddings"  # mlx-lm takes 4,096 if it is absent
        whole = {key: text.get(key) or stated[1]} | rope
        changes |= {"rope_scaling": whole} if whole != rope else {}
    return changes if text is config or not changes else {"text_config": text | changes}


def _renamed_keys(config: Config, missing: list[str]) -> Config:
    """transformers takes two names for some sizes, and may not write the one that mlx-lm needs."""
    text = config.get("text_config") or config
    kind = _transformers_class(config) if missing else None
    aliases = dict(kind.attribute_map) if kind else {}
    aliases |= {name: alias for alias, name in aliases.items()}
    return {key: text[aliases[key]] for key in missing if aliases.get(key) in text}


def _layer_period(layer_types: Any) -> Config:
    """transformers 5 lists the layers' types, where older configs say how often one is full."""
    if not isinstance(layer_types, list) or "full_attention" not in layer_types:
        return {}
    period = layer_types.index("full_attention") + 1
    regular = all(
        (kind == "full_attention") == (at % period == 0) for at, kind in enumerate(layer_types, 1)
    )
    keys = ("sliding_window_pattern", "full_attention_interval")
    return dict.fromkeys(keys, period) if regular and period > 1 else {}


def _older_rope_keys(rope: Any) -> Config:
    """transformers 5 writes `rope_parameters`, and most of mlx-lm reads only the keys before it."""
    if not isinstance(rope, dict):
        return {}
    local = rope.get("sliding_attention") or {}
    rope = rope.get("full_attention") or rope
    scaling = {k: v for k, v in rope.items() if k not in ("rope_theta", "partial_rotary_factor")}
    kind = rope_type(rope)
    keys = {
        "rope_theta": rope.get("rope_theta"),
        "rotary_emb_base": rope.get("rope_theta"),
        "rope_local_base_freq": local.get("rope_theta"),
        "partial_rotary_factor": rope.get("partial_rotary_factor"),
        "rotary_pct": rope.get("partial_rotary_factor"),
        "original_max_position_embeddings": rope.get("original_max_position_embeddings"),
    }
    return {key: value for key, value in keys.items() if value is not None} | {
        "rope_scaling": None if kind == "default" else scaling | {"type": kind, "rope_type": kind}
    }


def rope_type(rope: Config) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def _stated(config: Config) -> tuple[str, int] | None:
    for key in _CONTEXT_KEYS:
        if isinstance(value := config.get(key), int | float) and 1 < value < _LONGEST_CONTEXT:
            return key, int(value)
    return None


def _text_types(config: Config) -> list[str]:
    """The names that the text model may go by, the most exact first."""
    inner = (config.get("text_config") or {}).get("model_type")
    outer = config.get("model_type", "")
    return [name for name in (inner, f"{outer}_text", outer) if isinstance(name, str)]


def _transformers_class(config: Config) -> Any:
    return next((CONFIG_MAPPING[n] for n in _text_types(config) if n in CONFIG_MAPPING), None)


def _transformers_defaults(config: Config) -> Config | None:
    if kind := _transformers_class(config):
        with suppress(TypeError, ValueError):  # a few can't be built from their defaults
            return dict(kind().get_text_config().to_dict())
    return None


def _arguments(config: Config) -> Config:
    """The keys that mlx-lm reads for the text model, with their defaults."""
    for name in _text_types(config):
        with suppress(ValueError):  # it lacks the architecture
            model, arguments = _get_classes(config | {"model_type": name})
            # A model with a nested config has a second class of arguments for that.
            modules = [sys.modules[base.__module__] for base in model.__mro__]
            classes = [each for module in modules for each in vars(module).values()]
            return {
                field.name: field.default
                for each in (*classes, arguments)
                if isinstance(each, type) and dataclasses.is_dataclass(each)
                for field in dataclasses.fields(each)
            }
    return {}
