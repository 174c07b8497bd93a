"""What a loaded model and its composition can do."""

from typing import Any

import msgspec

from stepfuse.runtime.steps import Traits


def capabilities(traits: Traits) -> dict[str, Any]:
    composition = traits.composition
    return {
        "method": "autoregressive",
        "grouped_methods": ["autoregressive"],
        "checkpoints": False,
        "shared_checkpoints": False,
        "compiled_decode": composition.compiled_decode,
        "grammar_batch": True,
        "shared_grammar_jump": False,
        "shared_grammar_proposals": False,
        "shared_fill": False,
        "shared_speculative_echo": False,
        "shared_speculative_adapters": False,
        "speculative_logprobs": False,
        "media_batch": False,
        "media_prefix_cache": False,
        "device": traits.device,
        "dtype": traits.dtype,
        "max_context": traits.max_context,
        "kv_budget": traits.kv_budget,
        "composition": msgspec.to_builtins(composition),
    }
