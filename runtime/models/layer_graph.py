"""Finds where a model can be cut between layers, from the graph of a forward that is never run."""

import io
import re
from functools import partial
from itertools import accumulate
from math import inf
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import _BaseCache, make_prompt_cache

from stepfuse.config.errors import ModelError
from stepfuse.runtime.models.shares import vocabulary_layers
from stepfuse.runtime.models.stock import StockNetwork, intercept

_BATCH = (1, 3)


class LayerGraph(NamedTuple):
    borders: list[int]
    """A stage may begin with these layers, since only the hidden state passes from earlier ones."""
    argument: int | str
    """The place or the name of the argument by which a layer takes that state."""
    batch_axis: int
    """Of that state. The tokens' axis is the next."""
    outputs: list[int | None]
    """For each layer, the length of the tuple that it returns, if it does. The state is first."""
    layer_bytes: list[int]
    other_bytes: int
    vocabulary: int
    needs_vocabulary: bool
    """Later stages need the real embeddings or the output head too."""


class _Call(NamedTuple):
    layer: int
    argument: int | str | None
    """The one that was the output of the layer before."""
    has_cache: bool
    outputs: int | None
    sources: set[str]
    """The marked arrays that its output is computed from."""


def trace_layers(model: Any) -> LayerGraph:
    """Uses the model up. Raises a ModelError that says why, if its layers aren't a chain."""
    layers, network = list(model.layers), StockNetwork(model)
    tokens = mx.zeros(_BATCH, mx.int32)
    vocabulary = model(tokens, cache=make_prompt_cache(model)).shape[-1]
    tables = enumerate(vocabulary_layers(model, vocabulary).values())
    # `input_N` stands for what layer N takes from the one before. The graph is cut there.
    marks = {"input_0": mx.zeros(())} | {f"table_{at}": layer.weight for at, layer in tables}
    calls: list[_Call] = []

    def record(index: int, stock: Any) -> Any:
        layer, *positional = stock.args
        given: dict[Any, Any] = dict(enumerate(positional)) | stock.keywords
        carried = marks.get(f"input_{index}", marks)
        argument = next((key for key, value in given.items() if value is carried), None)
        named = stock.keywords
        if not index:
            positional, named = tree_map(partial(_made_from, carried), (positional, named))
        output = stock.func(layer, *positional, **named)
        state, *others = output if isinstance(output, tuple) else [output]
        has_cache = any(isinstance(value, _BaseCache) for value in given.values())
        count = len(output) if isinstance(output, tuple) else None
        calls.append(_Call(index, argument, has_cache, count, _sources(state, marks)))
        marks[f"input_{index + 1}"] = state = mx.zeros(state.shape, state.dtype)
        return (state, *others) if count else state

    for index, layer in enumerate(layers):
        intercept(layer, partial(record, index))
    (final,) = network.states(tokens, network.new_caches(), ())
    if [call.layer for call in calls] != list(range(len(layers))):
        raise ModelError("it doesn't run each of its layers once, in their order")
    arguments, shape = {call.argument for call in calls[1:]} or {0}, marks["input_1"].shape
    axis = next((at for at in range(len(shape)) if shape[at : at + 2] == _BATCH), None)
    if (argument := arguments.pop()) is None or arguments or axis is None:
        raise ModelError("its layers don't hand one hidden state for each token to the next")
    sources = [*(call.sources for call in calls), _sources(final, marks)]
    reads = [min((int(n[6:]) for n in own if "input" in n), default=inf) for own in sources]
    earliest = list(accumulate(reversed(reads), min))[::-1]  # of that layer and all later ones
    sizes = list(map(_bytes_of, layers))
    return LayerGraph(
        borders=[at for at in range(1, len(layers)) if calls[at].has_cache and earliest[at] >= at],
        argument=argument,
        batch_axis=axis,
        outputs=[call.outputs for call in calls],
        layer_bytes=sizes,
        other_bytes=_bytes_of(model) - sum(sizes),
        vocabulary=vocabulary,
        needs_vocabulary=any("table" in name for own in sources for name in own),
    )


def _made_from(mark: mx.array, value: Any) -> Any:
    is_state = isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)
    return mx.full(value.shape, mark, value.dtype) if is_state else value


def _sources(output: mx.array, marks: dict[str, mx.array]) -> set[str]:
    mx.export_to_dot(graph := io.StringIO(), output, **marks)
    return set(re.findall(r'"((?:table|input)_\d+)" ->', graph.getvalue()))


def _bytes_of(module: Any) -> int:
    weights: Any = tree_flatten(module.parameters())
    return sum(weight.nbytes for _, weight in weights)
