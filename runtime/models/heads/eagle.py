"""EAGLE-3 heads, in the layout of their authors and in that of the speculators library.

A head takes a token's embedding, and a mix of three of the model's layers for the token before.
It scores a smaller vocabulary with an output head of its own.
"""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import llama, qwen3

from stepfuse.config.errors import ModelError
from stepfuse.runtime.models.configs import Config
from stepfuse.runtime.models.fused_stack import FusedStack
from stepfuse.runtime.models.heads.base import (
    RULED_OUT,
    HeadModule,
    HeadNetwork,
    HeadSpec,
    Target,
    layer_arguments,
    layer_windows,
)
from stepfuse.runtime.models.projections import Projector
from stepfuse.runtime.models.reading import Tensors
from stepfuse.runtime.models.seam import LanguageModel, Layers, NetworkInputs

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_MOST_PADDING = 1024
"""A head's vocabulary may be this much larger than its model's."""


def eagle_tensors(stored: Tensors) -> Tensors:
    unused = ("t2d", "verifier_", "rotary_emb.")
    named = {name.removeprefix("model."): each for name, each in stored.items()}
    return {
        name.replace("midlayer.", "layers.0."): each
        for name, each in named.items()
        if not any(part in name for part in unused)
    }


class EagleModule(HeadModule):
    def __init__(self, config: Config, tensors: Tensors, target: Target) -> None:
        family = qwen3 if "layers.0.self_attn.q_norm.weight" in tensors else llama
        layers, config = _layers(config, target), config | (config.get("eagle_config") or {})
        sizes = config.get("transformer_layer_config") or config
        args = layer_arguments(family, sizes)
        width, eps = args.hidden_size, args.rms_norm_eps
        target.require("hidden size", config.get("target_hidden_size") or width, target.width)
        if not ("d2t" in tensors and 0 <= args.vocab_size - target.vocabulary < _MOST_PADDING):
            target.require("vocabulary size", args.vocab_size, target.vocabulary)
        super().__init__(HeadSpec(width, layers))
        self.args, self.vocabulary = args, target.vocabulary
        self.norms_output = bool(config.get("norm_output") or config.get("return_hidden_post_norm"))
        self.norms_residual = bool(config.get("norm_before_residual"))
        # Some configs state the model's number of layers.
        count = max(sum(name.endswith("self_attn.o_proj.weight") for name in tensors), 1)
        self.layers = [family.TransformerBlock(args) for _ in range(count)]
        for layer, window in zip(self.layers, layer_windows(sizes, count), strict=True):
            layer.window = window
        first = self.layers[0]
        for name in ("q_proj", "k_proj", "v_proj"):
            narrow = first.self_attn[name]
            first.self_attn[name] = nn.Linear(2 * width, len(narrow.weight), "bias" in narrow)
        first.hidden_norm, self.norm = nn.RMSNorm(width, eps), nn.RMSNorm(width, eps)
        self.fc = nn.Linear(len(layers) * target.width, width, bias="fc.bias" in tensors)
        if config.get("norm_before_fc"):
            self.input_norm = nn.RMSNorm(len(layers) * target.width, eps)
        else:
            tensors.pop("input_norm.weight", None)
        if config.get("fc_norm"):
            self.fc_norm = [nn.RMSNorm(target.width, eps) for _ in layers]
        if "embed_tokens.weight" in tensors or width != target.width:
            self.embed_tokens = nn.Embedding(args.vocab_size, width)
        scored = config.get("draft_vocab_size") or args.vocab_size
        if "lm_head.weight" in tensors or (scored, width) != (args.vocab_size, target.width):
            self.lm_head = nn.Linear(width, scored, bias=False)
        if "d2t" in tensors or scored != args.vocab_size:
            self.d2t = mx.zeros(scored, mx.int64)

    def network(self, target: LanguageModel, projector: Projector) -> HeadNetwork:
        return EagleNetwork(self, target, projector)


class EagleNetwork:
    def __init__(self, module: EagleModule, target: LanguageModel, projector: Projector) -> None:
        builder, (dtype, self._backend) = module.builder(projector), projector
        self.state_format, self._eps = (module.spec.width, dtype), module.args.rms_norm_eps
        self._norms_residual, self._norms_output = module.norms_residual, module.norms_output
        self._hidden_norm = builder.norm(module.layers[0].hidden_norm)
        self._layer_norms = [builder.norm(each) for each in module.get("fc_norm", ())]
        self._input_norm = builder.norm(module.input_norm) if "input_norm" in module else None
        self._fc = projector.joined([module.pop("fc")])
        self._head = projector.joined([module.pop("lm_head")]) if "lm_head" in module else None
        self._target = target
        self._embed = None
        if "embed_tokens" in module:
            self._embed = self._backend.embedding(module.embed_tokens, dtype, None)
        self._columns = _columns(module.d2t, module.vocabulary) if "d2t" in module else None
        self.stack: FusedStack | None = FusedStack(module, module.args, builder)

    def __call__(self, inputs: NetworkInputs, layers: Layers) -> list[mx.array]:
        assert self.stack
        assert inputs.hidden is not None
        embedded = self.stack.normed((self._embed or self._target.embed)(inputs.tokens))
        normed = self._backend.norm(inputs.hidden, self._hidden_norm, self._eps)
        residual = normed if self._norms_residual else inputs.hidden
        inputs = inputs._replace(chosen_layers=() if self._norms_output else (-1,))
        return self.stack(residual, self._backend.joined([embedded, normed]), inputs, layers)

    def head(self, hidden: mx.array) -> mx.array:
        logits = (self._head or self._target.head)(hidden)
        if self._columns is None:
            return logits
        # The row's noise goes by the target's ids.
        return self._backend.take_columns(logits, self._columns, RULED_OUT)

    def record(self, outputs: list[mx.array]) -> mx.array:
        norm, parts = self._backend.norm, outputs[:-1]
        if self._layer_norms:
            parts = [norm(*pair, self._eps) for pair in zip(parts, self._layer_norms, strict=True)]
        joined = self._backend.joined(parts)
        if self._input_norm is not None:
            joined = norm(joined, self._input_norm, self._eps)
        return self._fc(joined)


def _layers(config: Config, target: Target) -> tuple[int, ...]:
    """The ids name the layers whose inputs it reads. In `eagle_config`, those that begin with 1
    name outputs instead. Both ways are published."""
    nested, count = config.get("eagle_config") or {}, len(target.module.layers)
    if nested.get("use_aux_hidden_state") is False:
        raise ModelError("its use_aux_hidden_state is false, and only true is supported")
    ids = config.get(_LAYER_IDS) or nested.get(_LAYER_IDS) or (2, count // 2, count - 3)
    are_outputs = not config.get(_LAYER_IDS) and ids[0] <= 1
    return target.layers_at([at - (not are_outputs) for at in ids])


def _columns(d2t: mx.array, vocabulary: int) -> mx.array:
    """Returns for each of the target's ids the head's, or one past those if it has none."""
    ids = np.arange(len(d2t)) + np.array(d2t)
    if not 0 <= ids.min() <= ids.max() < vocabulary:
        raise ModelError(f"its d2t names a token outside the vocabulary of {vocabulary}")
    columns = np.full(vocabulary, len(ids), np.int32)
    columns[ids] = np.arange(len(ids))
    mx.eval(on_device := mx.array(columns) * 1)  # MLX leaves what the host wrote in main memory
    return on_device
