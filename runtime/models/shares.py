"""The part of a model that one process holds. `Share` itself is all of it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from stepfuse.runtime.backends.portable.linear import Projection, input_size
from stepfuse.runtime.models.lora import Lora
from stepfuse.runtime.models.seam import Network

# Enough for the tokens of the probe at load.
_STAND_IN_VOCABULARY = 64
_received: ContextVar[mx.array | None] = ContextVar("received", default=None)


class Share:
    summed: Projection | None = None
    """Adds up all ranks' results, if each has only some of every layer."""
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


def vocabulary_layers(model: Any, vocabulary: int) -> dict[str, Any]:
    """Returns a model's token embeddings and its output head, by their paths."""
    kinds = (nn.Embedding, nn.QuantizedEmbedding, nn.Linear, nn.QuantizedLinear)
    inner = {id(module) for layer in model.layers for module in layer.modules()}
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


def leave_out(layer: Any, outputs: int | None) -> None:
    """Makes a layer pass its input on, or what `receiving` was given. It returns a tuple of
    `outputs`, if that is set.

    Its members can still be read as attributes, but they are no longer the model's parameters.
    """

    def call(_: Any, x: mx.array, *_arguments: Any, **_options: Any) -> Any:
        if (received := _received.get()) is not None:
            x = received.reshape(x.shape)
        return x if outputs is None else (x, *[None] * (outputs - 1))

    vars(layer).update(layer)
    layer.clear()
    stock = type(layer)
    layer.__class__ = type(stock.__name__, (stock,), {"__call__": call, "is_left_out": True})


def is_held(layer: Any) -> bool:
    return not hasattr(type(layer), "is_left_out")


@contextmanager
def receiving(states: mx.array | None) -> Iterator[None]:
    """Meanwhile, the layers that were left out give these states."""
    token = _received.set(states)
    try:
        yield
    finally:
        _received.reset(token)
