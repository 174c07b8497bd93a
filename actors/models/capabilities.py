"""What a loaded model and its composition can do."""

from typing import Any

import msgspec

from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.models.served import LoadedModel


def capabilities(model: LoadedModel, caches_prefixes: bool) -> dict[str, Any]:
    info, found = model.info, {}
    if model.processor:
        found = _of_generation(model.generation, caches_prefixes)
    found |= {"device": info.device, "dtype": info.dtype, "weight_bytes": info.weight_bytes}
    found |= {"graph_replay": not info.why_no_replay, "why_no_graph_replay": info.why_no_replay}
    if info.distributed:
        found["distributed"] = msgspec.to_builtins(info.distributed)
    if pooling := model.pooling:
        found.setdefault("max_context", pooling.max_tokens)
        found |= {"max_input_tokens": pooling.max_tokens, "pooling": list(pooling.spec.modes)}
    if pooling and pooling.spec.kind == "embedding":
        found |= {"dimensions": info.dimensions, "normalized": pooling.spec.normalises}
        found["prompts"] = pooling.spec.prompts
    return found


def _of_generation(model: ModelInfo, caching: bool) -> dict[str, Any]:
    composition = model.composition
    sees = not isinstance(model.image_processor, str)
    method = "autoregressive" if model.context == "causal" else "denoising"
    return {
        "method": method,
        "grouped_methods": [method, *["speculative"] * bool(composition.draft)],
        "checkpoints": True,
        "shared_checkpoints": True,
        "compiled_decode": composition.compiled_decode,
        "grammar_batch": True,
        "shared_grammar_jump": composition.grammar_jump,
        "shared_grammar_proposals": composition.grammar_proposals,
        "shared_fill": composition.fill,
        "shared_speculative_echo": composition.echo,
        "shared_speculative_adapters": bool(composition.draft),
        "speculative_logprobs": method == "autoregressive",
        "media_batch": sees,
        "media_prefix_cache": sees and caching,
        "packed": model.packed,
        "max_context": model.max_context,
        "kv_budget": model.kv_budget,
        "composition": msgspec.to_builtins(composition),
    }
