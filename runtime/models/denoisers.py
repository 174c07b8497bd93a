"""The architectures that fill masked positions, which mlx-lm doesn't have."""

from typing import Any

import mlx.core as mx
from mlx_lm.models import bailing_moe

from stepfuse.config.errors import ModelError
from stepfuse.runtime.models import modernbert
from stepfuse.runtime.models.files import Context

CONTEXTS: dict[str, Context] = {"llada2_moe": "blocks", "modernbert": "whole"}

_LLADA_DEFAULTS = {
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "rope_theta": 600000.0,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "first_k_dense_replace": 1,
    "num_shared_experts": 1,
    "score_function": "sigmoid",
    "norm_topk_prob": True,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "moe_router_enable_expert_bias": True,
}
LLADA_MASK_TOKEN = 156895
# mlx-vlm's conversions have this before each name.
_PREFIX = "language_model."


def denoiser_classes(config: dict[str, Any]) -> tuple[type, type]:
    """For mlx-lm's loader, which goes on to read `config`."""
    if config["model_type"] == "modernbert":
        return modernbert.Model, modernbert.Arguments
    config.update(_LLADA_DEFAULTS | config)
    if quantised := config.get("quantization"):
        config["quantization"] = {name.removeprefix(_PREFIX): v for name, v in quantised.items()}
    if config.get("use_sliding_window"):
        raise ModelError("a llada2_moe model with use_sliding_window is not supported")
    return _Llada, bailing_moe.ModelArgs


class _Llada(bailing_moe.Model):  # type: ignore[misc]
    """Ling's decoder. Only what each token attends to differs, and the backend decides that."""

    def sanitize(self, weights: dict[str, mx.array]) -> Any:
        weights = {name.removeprefix(_PREFIX): weight for name, weight in weights.items()}
        for name in [name for name in weights if name.endswith("expert_bias")]:
            # The router rules a group out by scoring it 0, so no other score may be negative.
            bias = weights[name].astype(mx.float32)
            weights[name] = bias - bias.min()
        return super().sanitize(weights)
