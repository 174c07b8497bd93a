"""Splits one of mlx-lm's own models into its trunk and its output head, without changing it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from stepfuse.runtime.models.seam import Handle, Layers, NetworkInputs, packing, stand_ins


class StockNetwork:
    """The trunk is the module that holds the layers, and the head is all that follows it.

    The head is run by calling the whole model while the trunk just returns the given states. For a
    model that can't be split so, the final hidden states are its logits.
    """

    def __init__(self, model: Any, held: list[bool] | None = None) -> None:
        """`held` is as in a `Survey`."""
        self._model, self._held = model, held
        self._stock_caches = self.new_caches()
        self._given: mx.array | None = None
        self._seen: dict[int | None, Any] = {}
        """The output of each watched layer by its index, and the trunk's under None."""
        self._watched: set[int] = set()
        holders = (
            m for m in model.modules() if any(_are_same(v, model.layers) for v in m.values())
        )
        self.splits = False
        if (trunk := next((m for m in holders if m is not model), None)) is not None:
            intercept(trunk, self._run_trunk)
            self.splits = self._can_split()

    def __call__(self, inputs: NetworkInputs, layers: Layers) -> list[mx.array]:
        run = partial(self.states, chosen=inputs.chosen_layers)
        if layers.own:
            return [inputs.keep(state) for state in layers.own(inputs.tokens, run)]
        tokens, embeddings = inputs.tokens[:, None], None
        if inputs.images:
            embeddings = self._embeddings(tokens, *inputs.images)
        caches = stand_ins(self._stock_caches, self._handles(layers))
        with packing(layers):
            return [
                inputs.keep(state.squeeze(1))
                for state in run(tokens, caches, embeddings=embeddings)
            ]

    def new_caches(self) -> list[Any]:
        return list(make_prompt_cache(self._model))

    def states(
        self,
        tokens: mx.array,
        caches: list[Any],
        chosen: tuple[int, ...],
        embeddings: mx.array | None = None,
    ) -> list[mx.array]:
        """As a call, but for `[rows, tokens]` and any kind of cache."""
        for index in set(chosen) - self._watched:
            intercept(self._model.layers[index], partial(self._run_layer, index))
            self._watched.add(index)
        given = {} if embeddings is None else {"input_embeddings": embeddings}
        logits = self._model(tokens, cache=caches, **given)
        seen, self._seen = self._seen, {}
        return [*(seen[index] for index in chosen), seen[None] if self.splits else logits]

    def head(self, hidden: mx.array) -> mx.array:
        return self._run_head(hidden) if self.splits else hidden

    def embed(self, tokens: mx.array) -> mx.array:
        embeddings: mx.array = embedding_of(self._model)(tokens)
        return embeddings

    def _handles(self, layers: Layers) -> Iterator[Handle]:
        """The model may ask a layer's cache for a mask, even if another rank runs that layer."""
        own, latent = iter(layers.attention), any(each.latent for each in layers.attention[:1])
        for is_held in self._held or repeat(True):
            yield next(own) if is_held else Handle(layers.positions, latent)

    def _embeddings(self, tokens: mx.array, where: mx.array, features: mx.array) -> mx.array:
        """For Gemma 4, which scales whatever it is given. An image's features aren't to be."""
        trunk = self._model.language_model.model
        embeddings: mx.array = trunk.embed_tokens(tokens)
        embeddings[where] = features / trunk.embed_scale
        return embeddings

    def _run_head(self, hidden: mx.array) -> mx.array:
        self._given = hidden[None]
        try:
            logits: mx.array = self._model(mx.zeros((1, len(hidden)), mx.int32))
        finally:
            self._given = None
        return logits.squeeze(0)

    def _can_split(self) -> bool:
        """Compares shapes alone, and computes nothing. The probe at load compares values."""
        logits = self._model(mx.zeros((1, 3), mx.int32), cache=self.new_caches())
        with suppress(Exception):
            return bool(self._run_head(self._seen.pop(None)[0]).shape == logits.shape[1:])
        return False

    def _run_trunk(self, stock: Callable[[], Any]) -> Any:
        if self._given is not None:
            return self._given
        self._seen[None] = hidden = stock()
        return hidden

    def _run_layer(self, index: int, stock: Callable[[], Any]) -> Any:
        output = stock()
        self._seen[index] = output[0] if isinstance(output, tuple) else output
        return output


def _are_same(member: Any, layers: list[Any]) -> bool:
    """A model that can be pipelined gives a copy of its list of layers."""
    return isinstance(member, list) and list(map(id, member)) == list(map(id, layers))


def text_model(model: Any) -> Any:
    return model.get("language_model", model)


def embedding_of(model: Any) -> Any:
    """Returns None for a model that keeps it under another name than the usual."""
    return text_model(model).get("model", {}).get("embed_tokens")


def intercept(module: Any, instead: Callable[[Callable[[], Any]], Any]) -> None:
    stock = type(module)

    def call(*args: Any, **kwargs: Any) -> Any:
        return instead(partial(stock.__call__, *args, **kwargs))

    module.__class__ = type(stock.__name__, (stock,), {"__call__": call})
