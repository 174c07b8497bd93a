"""Cuts a model into the stages of a pipeline: runs of whole layers, one for each rank."""

import io
import re
from functools import cache
from itertools import accumulate
from math import inf
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import _BaseCache, make_prompt_cache

from stepfuse.config.errors import ModelError
from stepfuse.runtime.models.fused import FusedNetwork
from stepfuse.runtime.models.lora import Lora, site_name
from stepfuse.runtime.models.seam import Layers, Network, NetworkInputs
from stepfuse.runtime.models.shares import Share, leave_out, shrink_vocabulary, vocabulary_layers
from stepfuse.runtime.models.stock import StockNetwork, intercept

_TOKENS = 3


class LayerGraph(NamedTuple):
    """What a model's layers take from each other."""

    borders: list[int]
    """A stage may begin with these layers, since only the hidden state passes from earlier ones."""
    outputs: list[int | None]
    """For each layer, the length of the tuple that it returns, if it does."""
    layer_bytes: list[int]
    other_bytes: int
    vocabulary: int
    needs_vocabulary: bool
    """Every stage needs the real embeddings and output head."""


def trace_layers(model: Any) -> LayerGraph:
    """Builds one forward, and reads its graph. Nothing is computed, and the model is used up."""
    layers, caches = list(model.layers), make_prompt_cache(model)
    tokens = mx.zeros((1, _TOKENS), mx.int32)
    splits, vocabulary = StockNetwork(model).splits, model(tokens, cache=caches).shape[-1]
    tables = vocabulary_layers(model, vocabulary).values()
    marks = {f"table_{at}": layer.weight for at, layer in enumerate(tables)}
    sources: list[set[str]] = []
    order, outputs, may_begin = [], [], []

    def record(index: int, stock: Any) -> Any:
        """Cuts the graph after each layer, by going on from a marked array of the same shape."""
        layer, *arguments = stock.args
        given = arguments[0] if arguments else None
        if not index and isinstance(given, mx.array):
            arguments[0] = mx.zeros_like(given)
        output = stock.func(layer, *arguments, **stock.keywords)
        states, *others = output if isinstance(output, tuple) else [output]
        if not (isinstance(given, mx.array) and given.shape[:2] == tokens.shape):
            raise ModelError("its layers don't take one hidden state for each token")
        order.append(index)
        outputs.append(1 + len(others) if isinstance(output, tuple) else None)
        sources.append(_reached(states, marks))
        has_cache = any(isinstance(x, _BaseCache) for x in (*arguments, *stock.keywords.values()))
        may_begin.append(has_cache and given is marks.get(f"layer_{index - 1}"))
        marks[f"layer_{index}"] = states = mx.zeros(states.shape, states.dtype)
        return (states, *others) if isinstance(output, tuple) else states

    for index, layer in enumerate(layers):
        intercept(layer, lambda stock, index=index: record(index, stock))  # type: ignore[misc]
    logits = model(tokens, cache=make_prompt_cache(model))
    if order != list(range(len(layers))):
        raise ModelError("it doesn't run each of its layers once, in their order")
    needs_vocabulary = not splits or any("table" in name for own in sources for name in own)
    sources.append(_reached(logits, marks))
    # The earliest layer whose output each one reads, and then that any from there on reads.
    reads = [min((int(n[6:]) for n in own if "layer" in n), default=inf) for own in sources]
    earliest = list(accumulate(reversed(reads), min))[::-1]
    borders = [at for at in range(1, len(layers)) if may_begin[at] and earliest[at] == at - 1]
    sizes = list(map(_bytes_of, layers))
    other = _bytes_of(model) - sum(sizes)
    return LayerGraph(borders, outputs, sizes, other, vocabulary, needs_vocabulary)


def _reached(output: mx.array, marks: dict[str, mx.array]) -> set[str]:
    """Returns the names of the marked arrays that `output` is computed from."""
    mx.export_to_dot(graph := io.StringIO(), output, **marks)
    return set(re.findall(r'"((?:table|layer)_\d+)" ->', graph.getvalue()))


def _bytes_of(module: Any) -> int:
    weights: Any = tree_flatten(module.parameters())
    return sum(weight.nbytes for _, weight in weights)


def share_out(graph: LayerGraph, memory: list[int], beside_first: int) -> list[range]:
    """Returns each rank's layers, so that the fullest rank uses the least share of its `memory`.

    The first rank also holds what is no layer, and `beside_first` bytes more.
    """
    before, count = [0, *accumulate(graph.layer_bytes)], len(graph.layer_bytes)

    @cache
    def best(rank: int, first: int) -> tuple[list[float], list[range]]:
        """For the layers from `first` on. Also gives the ranks' loads, the highest first."""
        other = graph.other_bytes * (not rank or graph.needs_vocabulary) + beside_first * (not rank)

        def load(end: int) -> float:
            return (before[end] - before[first] + other) / max(memory[rank], 1)

        if rank == len(memory) - 1:
            return [load(count)], [range(first, count)]
        options: list[tuple[list[float], list[range]]] = [([inf], [])]
        for end in (border for border in graph.borders if border > first):
            loads, stages = best(rank + 1, end)
            options.append(
                (sorted([load(end), *loads], reverse=True), [range(first, end), *stages])
            )
        return min(options, key=lambda option: option[0])

    return best(0, 0)[1]


class Stage(Share):
    """The probe at load takes a stage for a small model: its layers, between embedding and head."""

    def __init__(self, graph: LayerGraph, layers: range) -> None:
        self._graph, self._layers = graph, layers
        self._sites: set[str] = set()

    def cut(self, model: Any) -> None:
        graph = self._graph
        if self._layers.start and not graph.needs_vocabulary:
            shrink_vocabulary(model, graph.vocabulary, keep_embeddings=False)
        for at, layer in enumerate(model.layers):
            if at not in self._layers:
                leave_out(layer, graph.outputs[at])
        self._sites = {site_name(path) for path, _ in model.named_modules()}

    def of_adapter(self, adapter: Lora) -> Lora:
        sites = {name: own for name, own in adapter.sites.items() if name in self._sites}
        return adapter._replace(sites=sites)

    def serving(self, network: Network) -> Network:
        if self._layers.stop == len(self._graph.outputs):
            return network
        return _PassingOn(network, -1 if isinstance(network, FusedNetwork) else self._layers[-1])


class _PassingOn(NamedTuple):
    """Gives the states after the stage's last layer in place of final ones."""

    network: Network
    last_layer: int

    def __call__(self, inputs: NetworkInputs, layers: Layers) -> list[mx.array]:
        return self.network(inputs._replace(chosen_layers=(self.last_layer,)), layers)[:1]

    def head(self, hidden: mx.array) -> mx.array:
        return self.network.head(hidden)
