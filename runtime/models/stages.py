"""Cuts a model into the stages of a pipeline: runs of whole layers, one for each rank."""

from functools import cache, partial
from itertools import accumulate
from math import inf
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from stepfuse.runtime.models.fused import FusedNetwork
from stepfuse.runtime.models.layer_graph import LayerGraph
from stepfuse.runtime.models.lora import Lora, site_name
from stepfuse.runtime.models.seam import Layers, Network, NetworkInputs
from stepfuse.runtime.models.shares import ModelShare, leave_out, shrink_vocabulary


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


class Stage(ModelShare):
    """The model's own code still runs, and the other ranks' layers just pass the state through.

    So the probe at load takes a stage for a small model: its layers, between embedding and head.
    """

    def __init__(self, graph: LayerGraph, layers: range) -> None:
        self._graph, self._layers = graph, layers
        self._sites: set[str] = set()
        self._received: mx.array | None = None
        self._results: list[mx.array] | None = None
        """Set while it serves: the state after its last layer, once that has been built."""

    def cut(self, model: Any) -> None:
        if self._layers.start and not self._graph.needs_vocabulary:
            shrink_vocabulary(model, self._graph.vocabulary, keep_embeddings=False)
        for at, layer in enumerate(model.layers):
            if at not in self._layers:
                leave_out(layer, partial(self._pass_through, at))
        self._sites = {site_name(path) for path, _ in model.named_modules()}

    def of_adapter(self, adapter: Lora) -> Lora:
        sites = {name: own for name, own in adapter.sites.items() if name in self._sites}
        return adapter._replace(sites=sites)

    def serving(self, network: Network) -> Network:
        return _StageNetwork(self, network)

    def run(self, network: Network, inputs: NetworkInputs, layers: Layers) -> list[mx.array]:
        """Goes on from `inputs.hidden`. Only the last stage returns final states."""
        is_last = self._layers.stop == len(self._graph.outputs)
        if isinstance(network, FusedNetwork):
            return network(inputs._replace(chosen_layers=() if is_last else (-1,)), layers)[:1]
        self._received, self._results = inputs.hidden, (results := list[mx.array]())
        try:
            final = network(inputs, layers)
        finally:
            self._received = self._results = None
        return final if is_last else list(map(inputs.keep, results))

    def _pass_through(self, index: int, *positional: Any, **named: Any) -> Any:
        graph, given = self._graph, dict[Any, Any](enumerate(positional)) | named
        state, axis = given[graph.argument], graph.batch_axis
        if index == self._layers.start - 1 and self._received is not None:
            state = mx.moveaxis(self._received, 0, axis).reshape(state.shape)
        elif index == self._layers.stop and self._results is not None:
            self._results.append(mx.moveaxis(state.squeeze(axis + 1), axis, 0))
        for value in given.values():
            if type(value) is KVCache:  # in the probe, where a model may look into it
                value.update_and_fetch(*[mx.zeros((1, 1, state.shape[axis + 1], 1))] * 2)
        count = graph.outputs[index]
        return (state, *[None] * (count - 1)) if count else state


class _StageNetwork:
    def __init__(self, stage: Stage, network: Network) -> None:
        self._stage, self._network = stage, network

    def __call__(self, inputs: NetworkInputs, layers: Layers) -> list[mx.array]:
        return self._stage.run(self._network, inputs, layers)

    def head(self, hidden: mx.array) -> mx.array:
        return self._network.head(hidden)
