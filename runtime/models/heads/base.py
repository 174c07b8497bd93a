"""What all kinds of draft head have in common."""

from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn

from stepfuse.config.errors import ModelError
from stepfuse.runtime.backends.portable.linear import input_size
from stepfuse.runtime.cache.spec import AttentionSpec, PooledSpec
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.configs import Config, corrections
from stepfuse.runtime.models.fused_layers import LayerBuilder, head_count, head_size
from stepfuse.runtime.models.fused_stack import FusedStack
from stepfuse.runtime.models.projections import Projector
from stepfuse.runtime.models.seam import LanguageModel, Network
from stepfuse.runtime.models.stock import embedding_of, text_model

RULED_OUT = -1e4
"""The logit of a token that a head doesn't score. It is finite, since a mask may allow no other."""


class Target(NamedTuple):
    """The model that a head is to draft for, with no weight read yet. No head may keep it."""

    module: Any
    kind: str

    @property
    def text(self) -> Any:
        return text_model(self.module)

    @property
    def width(self) -> int:
        return input_size(embedding_of(self.module))

    @property
    def vocabulary(self) -> int:
        return len(embedding_of(self.module).weight)

    @property
    def embedding_scale(self) -> float:
        return float(getattr(self.text.model, "embed_scale", 1))

    def require(self, what: str, made_for: Any, has: Any) -> None:
        if made_for not in (None, has):
            raise ModelError(
                f"it was made for a model whose {what} is {made_for}, and this one's is {has}: "
                "use the head that was trained for this model"
            )

    def layers_at(self, indices: list[int]) -> tuple[int, ...]:
        count = len(self.module.layers)
        if outside := [at for at in indices if not 0 <= at < count]:
            raise ModelError(
                f"it reads the output of layer {outside[0]}, and this model's layers are 0 to "
                f"{count - 1}: use the head that was trained for this model"
            )
        return tuple(indices)


class Block(NamedTuple):
    """A head that drafts in one forward is given the newest token, and a mask for each draft."""

    size: int
    mask_token: int
    causal: bool
    """Otherwise the block's tokens all see each other."""
    causal_windows: bool
    """They don't in the layers that have a window."""


class HeadSpec(NamedTuple):
    width: int
    """Of the hidden state that is kept for each token."""
    layers: tuple[int, ...] = ()
    """The target's layers whose outputs that is made from."""
    block: Block | None = None
    shares_kv: bool = False
    """It reads the target's KV, and has none of its own."""


class HeadNetwork(Network, Protocol):
    """Unless it drafts blocks, it returns the hidden state for its next token before its final
    states."""

    stack: FusedStack | None
    """Its layers, if they are fused."""
    state_format: tuple[int, mx.Dtype]

    def record(self, outputs: list[mx.array]) -> mx.array:
        """Makes the hidden state that it reads, as a `Recorder` does."""


class HeadModule(nn.Module):  # type: ignore[misc]
    """A head's weights, in mlx-lm's modules."""

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__()
        object.__setattr__(self, "spec", spec)  # a module would take a tuple for parameters

    def attention(self, target: list[PooledSpec], dtype: mx.Dtype) -> list[PooledSpec]:
        """Returns the layers of its own KV, given the target's."""
        return [_attention_spec(layer.self_attn, layer.window, dtype) for layer in self.layers]

    def attended(self, target: list[PooledSpec], dtype: mx.Dtype) -> list[PooledSpec]:
        """Returns the layers of KV that its forward reads, which may be the target's."""
        return self.attention(target, dtype)

    def network(self, target: LanguageModel, projector: Projector) -> HeadNetwork:
        """Uses the module up."""
        raise NotImplementedError

    def builder(self, projector: Projector) -> LayerBuilder:
        return LayerBuilder(projector, LoraWeights.none(*projector), is_gemma=False)


def layer_windows(config: Config, count: int) -> list[int | None]:
    """`sliding_window` alone says nothing: many configs have it, and don't use it."""
    kinds = config.get("layer_types") or ["sliding_attention" * bool(config.get("use_swa"))] * count
    if "sliding_attention" not in kinds[:count]:
        return [None] * count
    window = config.get("sliding_window") or config["swa_window_size"]
    return [window if kind == "sliding_attention" else None for kind in kinds[:count]]


def _attention_spec(attention: Any, window: int | None, dtype: mx.Dtype) -> AttentionSpec:
    size = head_size(attention)
    kv_heads = len(attention.k_proj.weight) // size
    return AttentionSpec(head_count(attention), kv_heads, size, size, dtype, window)


def layer_arguments(family: Any, config: Config) -> Any:
    """Reads the sizes of a head's layers, as the arguments of one of mlx-lm's models."""
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise ModelError(f"its activation is {activation}, and only silu is supported")
    usual = {
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        "num_key_value_heads": config["num_attention_heads"],
        "max_position_embeddings": 2**17,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    config = usual | {key: value for key, value in config.items() if value is not None}
    config["model_type"] = family.__name__.rpartition(".")[2]
    return family.ModelArgs.from_dict(config | corrections(config, has_output_head=False))
