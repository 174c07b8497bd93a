"""DFlash heads, which draft a whole block in one forward.

Every layer makes the KV of a past token straight from a mix of the model's layers. The block is
the newest token and some masks, and each mask gives the token in its own place.
"""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3

from stepfuse.config.errors import ModelError
from stepfuse.runtime.models.configs import Config
from stepfuse.runtime.models.fused_stack import FusedStack, scaled
from stepfuse.runtime.models.heads.base import (
    Block,
    HeadModule,
    HeadNetwork,
    HeadSpec,
    Target,
    layer_arguments,
    layer_windows,
)
from stepfuse.runtime.models.projections import Projector
from stepfuse.runtime.models.seam import LanguageModel, Layers, NetworkInputs

_CAUSAL = ("causal", "causal_head", "dflash_query_causal", "is_causal")
"""Without any of these keys, only those that `layer_types` gives a window are causal."""


class DFlashModule(HeadModule):
    def __init__(self, config: Config, target: Target) -> None:
        args, config = layer_arguments(qwen3, config), config | config["dflash_config"]
        width, count = args.hidden_size, args.num_hidden_layers
        target.require("hidden size", width, target.width)
        target.require("vocabulary size", args.vocab_size, target.vocabulary)
        depth = len(target.module.layers)
        target.require("number of layers", config.get("num_target_layers"), depth)
        layers = target.layers_at(config.get("target_layer_ids") or _usual_layers(depth, count))
        if not 0 <= config["mask_token_id"] < target.vocabulary:
            raise ModelError("its mask_token_id is outside the vocabulary")
        size = int(config.get("block_size", 16))
        causal = next((config[key] for key in _CAUSAL if config.get(key) is not None), None)
        has_kinds = bool(config.get("layer_types") or causal)
        block = Block(
            size, config["mask_token_id"], bool(causal), causal is not False and has_kinds
        )
        super().__init__(HeadSpec(width, layers, block))
        self.args, self.scale = (
            args,
            float(config.get("input_embedding_scale", target.embedding_scale)),
        )
        self.layers = [qwen3.TransformerBlock(args) for _ in range(count)]
        for layer, window in zip(self.layers, layer_windows(config, count), strict=True):
            layer.window = window
            for each in layer.self_attn.values() if config.get("attention_bias") else ():
                if isinstance(each, nn.Linear):
                    each.bias = mx.zeros(len(each.weight))
        self.fc = nn.Linear(len(layers) * width, width, bias=False)
        self.hidden_norm, self.norm = (nn.RMSNorm(width, args.rms_norm_eps) for _ in range(2))

    def network(self, target: LanguageModel, projector: Projector) -> HeadNetwork:
        return DFlashNetwork(self, target, projector)


class DFlashNetwork:
    def __init__(self, module: DFlashModule, target: LanguageModel, projector: Projector) -> None:
        builder, self.state_format = module.builder(projector), (module.spec.width, projector.dtype)
        self._target, self._backend, self._eps = target, projector.backend, module.args.rms_norm_eps
        self._fc, self._scale = projector.joined([module.pop("fc")]), module.scale
        self._hidden_norm = builder.norm(module.hidden_norm)
        self.stack: FusedStack | None = FusedStack(module, module.args, builder)

    def __call__(self, inputs: NetworkInputs, layers: Layers) -> list[mx.array]:
        assert self.stack
        if inputs.hidden is not None:
            self.stack.store(inputs.hidden, inputs, layers)
            return []
        h = scaled(self._target.embed(inputs.tokens), self._scale)
        return self.stack(h, self.stack.normed(h), inputs, layers)

    def head(self, hidden: mx.array) -> mx.array:
        return self._target.head(hidden)

    def record(self, outputs: list[mx.array]) -> mx.array:
        mixed = self._fc(self._backend.joined(outputs[:-1]))
        return self._backend.norm(mixed, self._hidden_norm, self._eps)


def _usual_layers(depth: int, count: int) -> list[int]:
    """One for each of the head's layers, spread evenly from the second to the third last."""
    if count == 1:
        return [depth // 2]
    return [round(1 + at * (depth - 4) / (count - 1)) for at in range(count)]
