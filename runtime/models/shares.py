"""The part of a model that one process holds. `ModelShare` itself is all of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from stepfuse.runtime.backends.portable.layers import RankSum
from stepfuse.runtime.backends.portable.linear import input_size
from stepfuse.runtime.models.lora import Lora
from stepfuse.runtime.models.seam import Network

# Enough for the tokens of the probe at load.
_STAND_IN_VOCABULARY = 64


class ModelShare:
    summed: RankSum | None = None
    side_by_side: Callable[[], AbstractContextManager[object]] = nullcontext
    """For work that all ranks must do at the same time."""

    def cut(self, model: Any) -> None:
        """Leaves only this share in a model whose weights haven't been read."""

    def of_adapter(self, adapter: Lora) -> Lora:
        """Takes an adapter for the whole model."""
        return adapter

    def serving(self, network: Network) -> Network:
        """Takes the network that the probe has passed, and returns the one that serves."""
        return network


def inside_layers(model: Any) -> set[int]:
    """Returns the `id` of each module that is part of one of the model's layers."""
    return {id(module) for layer in model.layers for module in layer.modules()}


def vocabulary_layers(model: Any, vocabulary: int) -> dict[str, Any]:
    """Returns a model's token embeddings and its output head, by their paths."""
    kinds = (nn.Embedding, nn.QuantizedEmbedding, nn.Linear, nn.QuantizedLinear)
    inner = inside_layers(model)
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, kinds)
        and id(module) not in inner
        and len(module.weight) == vocabulary
    }


def shrink_vocabulary(model: Any, vocabulary: int, keep_embeddings: bool) -> None:
    """Gives a model a small random output head, which only the probe at load then uses."""
    for path, layer in vocabulary_layers(model, vocabulary).items():
        is_embedding, width = hasattr(layer, "as_linear"), input_size(layer)
        if is_embedding and keep_embeddings:
            continue
        small = nn.Embedding(1, 1) if is_embedding else nn.Linear(1, 1, bias=False)
        weight = mx.random.normal((_STAND_IN_VOCABULARY, width), key=mx.random.key(0))
        small.weight = (weight / width**0.5).astype(mx.bfloat16)
        model.update_modules(tree_unflatten([(path, small)]))


def leave_out(layer: Any, instead: Callable[..., Any]) -> None:
    """Has a layer call this with its arguments. Its members can still be read as attributes, but
    they are no longer the model's parameters."""
    vars(layer).update(layer)
    layer.clear()
    stock, members = type(layer), {"__call__": staticmethod(instead), "is_left_out": True}
    layer.__class__ = type(stock.__name__, (stock,), members)


def is_held(layer: Any) -> bool:
    return not hasattr(type(layer), "is_left_out")
