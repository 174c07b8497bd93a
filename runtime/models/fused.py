"""The most used decoders in as few operations as it takes. It is optional, and probed."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchGLU

from stepfuse.config.progress import Advance
from stepfuse.runtime.backends.portable.layers import RankSum
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.fused_layers import LayerBuilder
from stepfuse.runtime.models.fused_stack import FusedStack, scaled
from stepfuse.runtime.models.projections import Projector, has_plain_experts
from stepfuse.runtime.models.seam import Layers, NetworkInputs
from stepfuse.runtime.models.stock import text_model

_FAMILIES = {"llama", "smollm3", "granite", "granitemoe", "gpt_oss", "gemma3_text"}
_FAMILIES |= {"qwen2", "qwen3", "qwen3_moe", "qwen3_5"}
_LINEAR = {
    nn.Linear: {"weight", "bias"},
    nn.QuantizedLinear: {"weight", "bias", "scales", "biases"},
}


def can_fuse(model: Any) -> bool:
    text = text_model(model)
    if _family(text) not in _FAMILIES or getattr(text.args, "rope_traditional", False):
        return False
    return has_plain_projections(text)


def has_plain_projections(text: Any) -> bool:
    switches = {name: each for name, each in text.named_modules() if isinstance(each, SwitchGLU)}
    projections = (
        module
        for name, module in text.named_modules()
        if "_proj" in (parts := name.rpartition("."))[2] and parts[0] not in switches
    )
    plain = all(set(module) <= _LINEAR.get(type(module), set()) for module in projections)
    return plain and all(map(has_plain_experts, switches.values()))


def _family(model: Any) -> str:
    return type(model).__module__.removeprefix("mlx_lm.models.")


class FusedNetwork:
    """Takes the model apart."""

    def __init__(
        self,
        model: Any,
        projector: Projector,
        loras: LoraWeights,
        axes: list[int] | None,
        advance: Advance,
        summed: RankSum | None = None,
    ) -> None:
        """`axes` and `advance` are as for a `FusedStack`."""
        model, (dtype, backend) = text_model(model), projector
        trunk, args = model.model, model.args
        builder = LayerBuilder(projector, loras, _family(model) == "gemma3_text", summed)
        self.stack = FusedStack(trunk, args, builder, axes, advance)
        self.state_format: tuple[int, mx.Dtype] = args.hidden_size, dtype
        self._embedding_scale = getattr(args, "embedding_multiplier", 1)
        self._logits_divisor = getattr(args, "logits_scaling", 1)
        if builder.is_gemma:  # rounded as it was in training
            self._embedding_scale = mx.array(args.hidden_size**0.5, mx.bfloat16).item()
        self._head = projector.joined([model.get("lm_head", trunk.embed_tokens)])
        tied = None if "lm_head" in model else self._head
        self._embedding = backend.embedding(trunk.embed_tokens, dtype, tied)

    def __call__(self, inputs: NetworkInputs, layers: Layers) -> list[mx.array]:
        h, extras = inputs.hidden, []
        if h is None:
            h = scaled(self.embed(inputs.tokens), self._embedding_scale)
        if inputs.images:
            where, features = inputs.images
            h[where] = features[:, 0]
            extras = [(where, features[:, at]) for at in range(1, features.shape[1])]
        return self.stack(h, self.stack.normed(h), inputs, layers, extras)

    def embed(self, tokens: mx.array) -> mx.array:
        return self._embedding(tokens)

    def head(self, hidden: mx.array) -> mx.array:
        logits = self._head(hidden)
        return logits if self._logits_divisor == 1 else logits / self._logits_divisor
