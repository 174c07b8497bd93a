"""Makes a model's RoPE scale as `model.rope_scaling`, or its config, asks."""

from typing import Any

import mlx.nn as nn
from mlx_lm.models.rope_utils import initialize_rope

from stepfuse.config.errors import ConfigError
from stepfuse.config.settings import RopeScaling
from stepfuse.runtime.models.configs import Config, rope_type

# What the table of a config says beside its scaling.
_KEPT = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
# These change more than a scale, so the model can't do without them.
_ESSENTIAL = ("longrope", "su", "proportional")


def overrides(config: Config, setting: RopeScaling | None) -> Config:
    """The top-level entries to replace, as if the user had edited config.json."""
    if setting is None:
        return {}
    text, scaling = config.get("text_config") or config, setting.as_config()

    def scaled(table: Any) -> Config:
        table = table if isinstance(table, dict) else {}
        if "full_attention" in table:  # layers with a window need no scaling
            return dict(table) | {"full_attention": scaled(table["full_attention"])}
        if rope_type(table) in _ESSENTIAL:
            problem = f"this model's RoPE is of the type {rope_type(table)}, which it would replace"
            raise ConfigError(f"model.rope_scaling can't be used: {problem}")
        return {key: table[key] for key in _KEPT if key in table} | scaling

    changes = {"rope_scaling": scaled(text.get("rope_scaling"))}
    if text.get("rope_parameters"):
        changes["rope_parameters"] = scaled(text["rope_parameters"])
    return changes if text is config else {"text_config": text | changes}


def enforce(model: Any, config: Config, setting: RopeScaling | None) -> bool:
    """Scales RoPE where mlx-lm's code ignores the scaling, as Qwen3-MoE's does.

    That is done for the setting and for a config's own YaRN. Returns whether anything changed.
    """
    scaling = (config.get("text_config") or config).get("rope_scaling")
    kind = rope_type(scaling) if isinstance(scaling, dict) else "default"
    if kind == "default" or not (setting or kind == "yarn"):
        return False
    places = [
        (owner, name, rope)
        for owner in model.modules()
        for name, rope in owner.items()
        if isinstance(rope, nn.Module) and ("rope" in name or "rotary" in name)
    ]
    ropes = [rope for _, _, rope in places]
    plain = [rope for rope in ropes if type(rope) is nn.RoPE and rope.scale == 1]
    if ropes and len(plain) == len(ropes) and len({rope.base for rope in ropes}) == 1:
        for owner, name, rope in places:
            owner[name] = initialize_rope(rope.dims, rope.base, rope.traditional, scaling)
        return True
    is_scaled = (
        kind in type(rope).__name__.lower()
        or (kind == "linear" and vars(rope).get("scale", 1) != 1)
        for rope in ropes
    )
    if setting and not any(is_scaled):
        problem = f"mlx-lm's {config['model_type']} model has no RoPE that {kind} can scale"
        raise ConfigError(f"model.rope_scaling can't be used: {problem}")
    return False
