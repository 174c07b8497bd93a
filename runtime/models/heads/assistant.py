"""Gemma 4's assistant, a draft head with no KV of its own.

It takes a token's embedding and the model's final state for the token before. Its layers attend
over the KV of the model's last layer with a window, or of its last one without.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from stepfuse.config.errors import ModelError
from stepfuse.runtime.cache.spec import PooledSpec
from stepfuse.runtime.models.configs import Config
from stepfuse.runtime.models.fused_stack import FusedStack
from stepfuse.runtime.models.heads.base import RULED_OUT, HeadModule, HeadNetwork, HeadSpec, Target
from stepfuse.runtime.models.loading import ready_stock
from stepfuse.runtime.models.projections import Projector
from stepfuse.runtime.models.redirects import redirect
from stepfuse.runtime.models.seam import (
    AttentionLayer,
    LanguageModel,
    Layers,
    NetworkInputs,
    packing,
)


class AssistantModule(HeadModule):
    def __init__(self, config: Config, target: Target) -> None:
        if not isinstance(target.text, gemma4_text.Model):
            raise ModelError(
                f"it is Gemma 4's assistant, and this is a {target.kind} model: use the head that "
                "was trained for this model"
            )
        text, width = config["text_config"], target.width
        unshared = {"num_kv_shared_layers": text["num_hidden_layers"]}
        args = gemma4_text.ModelArgs.from_dict(_older_keys(text) | unshared)
        args.hidden_size_per_layer_input = 0
        target.require("hidden size", config.get("backbone_hidden_size"), width)
        target.require("vocabulary size", args.vocab_size, target.vocabulary)
        super().__init__(HeadSpec(width, shares_kv=True))
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding(args.vocab_size, args.hidden_size)
        self.model.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.model.layers = [
            gemma4_text.DecoderLayer(args, at) for at in range(len(args.layer_types))
        ]
        self.pre_projection = nn.Linear(2 * width, args.hidden_size, bias=False)
        self.post_projection = nn.Linear(args.hidden_size, width, bias=False)
        if not config.get("tie_word_embeddings", True):
            self.lm_head = nn.Linear(args.hidden_size, args.vocab_size, bias=False)
        if config.get("use_ordered_embeddings"):
            self.masked_embedding = _Clusters(config, args)
        sources = [each.self_attn for each in target.module.layers if each.self_attn.has_kv]
        for own in (layer.self_attn for layer in self.model.layers):
            alike = [at for at, each in enumerate(sources) if each.is_sliding == own.is_sliding]
            target.require("number of kinds of layer", 2, 1 + bool(alike))
            source = sources[alike[-1]]
            target.require("head size", own.head_dim, source.head_dim)
            target.require("number of KV heads", own.n_kv_heads, source.n_kv_heads)
            own.source, own.source_heads = alike[-1], source.n_heads

    def attention(self, target: list[PooledSpec], dtype: mx.Dtype) -> list[PooledSpec]:
        return []

    def attended(self, target: list[PooledSpec], dtype: mx.Dtype) -> list[PooledSpec]:
        sources = {layer.self_attn.source for layer in self.model.layers}
        return [target[at] for at in sorted(sources)]

    def network(self, target: LanguageModel, projector: Projector) -> HeadNetwork:
        return AssistantNetwork(self, target, projector)


class _Clusters(nn.Module):  # type: ignore[misc]
    """Scores only the tokens of the likeliest few clusters."""

    def __init__(self, config: Config, args: Any) -> None:
        super().__init__()
        self.centroids = nn.Linear(args.hidden_size, config.get("num_centroids", 2048), bias=False)
        self.token_ordering = mx.zeros(args.vocab_size, mx.int64)
        self.count = config.get("centroid_intermediate_top_k", 32)

    def __call__(self, hidden: mx.array, output_head: Any) -> mx.array:
        scores = self.centroids(hidden)
        best = mx.argpartition(-scores, self.count - 1, axis=1)[:, : self.count]
        ids = self.token_ordering.reshape(scores.shape[1], -1)[best].flatten(1).astype(mx.int32)
        if isinstance(output_head, nn.Embedding | nn.QuantizedEmbedding):
            own = (output_head(ids.flatten()).reshape(*ids.shape, -1) @ hidden[:, :, None])[..., 0]
        else:
            own = mx.take_along_axis(output_head(hidden), ids, axis=1)
        logits = mx.full((len(hidden), len(self.token_ordering)), RULED_OUT, hidden.dtype)
        return mx.put_along_axis(logits, ids, own, axis=1)


class _SharedKV:
    """Stands in for the keys and values of one of the model's layers."""

    def __init__(self, layer: AttentionLayer, own: Any) -> None:
        self._layer, self._kv_heads = layer, own.n_kv_heads
        self._group = own.source_heads // own.n_kv_heads

    def attend(self, queries: mx.array, scale: float, mask: Any, sinks: Any) -> mx.array:
        """That layer's attention takes a fixed number of query heads, and the head has its own."""
        q = queries.reshape(len(queries), self._kv_heads, -1, queries.shape[-1])
        padded = mx.pad(q, [(0, 0), (0, 0), (0, -q.shape[2] % self._group), (0, 0)])
        layer, outs = self._layer, []
        for part in mx.split(padded, padded.shape[2] // self._group, axis=2):
            outs.append(layer.attention(layer.index, part.flatten(1, 2), None, scale))
        out = mx.concatenate([each.reshape(part.shape) for each in outs], axis=2)
        return out[:, :, : q.shape[2]].reshape(queries.shape)


class AssistantNetwork:
    stack: FusedStack | None = None

    def __init__(
        self, module: AssistantModule, target: LanguageModel, projector: Projector
    ) -> None:
        self.state_format = module.spec.width, projector.dtype
        self._module, self._target = module, target
        redirect(module)
        ready_stock(module, projector)

    def __call__(self, inputs: NetworkInputs, layers: Layers) -> list[mx.array]:
        """Each token lies at the last position of its row's KV, and turns as the one after."""
        assert inputs.hidden is not None
        module, (width, dtype) = self._module, self.state_format
        embedded = (self._target.embed(inputs.tokens) * width**0.5).astype(dtype)
        h = module.pre_projection(mx.concatenate([embedded, inputs.hidden], axis=1))[:, None]
        with packing(layers):
            for layer in module.model.layers:
                kv = _SharedKV(layers.attention[layer.self_attn.source], layer.self_attn)
                h = layer(h, shared_kv=(kv, kv), offset=layers.positions + 1)[0]
        final = module.model.norm(h).squeeze(1)
        return [inputs.keep(module.post_projection(final)), inputs.keep(final)]

    def head(self, hidden: mx.array) -> mx.array:
        module = self._module
        output_head = module.get("lm_head", module.model.embed_tokens)
        if "masked_embedding" in module:
            clustered: mx.array = module.masked_embedding(hidden, output_head)
            return clustered
        logits: mx.array = getattr(output_head, "as_linear", output_head)(hidden)
        return logits

    def record(self, outputs: list[mx.array]) -> mx.array:
        return outputs[-1]


def _older_keys(text: Config) -> Config:
    """Newer transformers lists what differs in each layer, where mlx-lm reads global_ keys."""
    own: Config = next(iter((text.get("per_layer_config") or {}).values()), {})
    keys = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    return {older: own[key] for key, older in keys.items() if key in own} | text
