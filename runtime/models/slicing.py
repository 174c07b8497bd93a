"""Cuts a vision encoder's forward into slices of work, so that other rows can run between them.

MLX is lazy: calling the encoder only builds a graph, and evaluating an array inside the graph
computes it just that far. So the model's own code runs unchanged, while the outputs of its large
operations are noted in order.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

# A slice has about this many multiplications, and attention scores a head, for each of its patches.
_WORK_A_PATCH, _SCORES_A_PATCH = 2**21, 2**10
_ONE_BUILD_AT_A_TIME = threading.Lock()

Slices = deque[list[mx.array]]
"""Evaluating each list in turn, and letting go of it, computes the graph."""


class Slicer:
    def __init__(self, model: nn.Module, patches: int) -> None:
        """Changes the model's layers, so that none takes over `patches` at once."""
        self._patches = patches
        self._slices: Slices = deque()
        self._work = 0
        self._builder: threading.Thread | None = None
        files = {sys.modules[type(layer).__module__] for layer in model.modules()}
        self._attentions = [
            (mx.fast, "scaled_dot_product_attention"),
            # This one is compiled, and what it does inside can't be noted.
            *((file, "ensure_fused_sdpa") for file in files if hasattr(file, "ensure_fused_sdpa")),
        ]
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear | nn.QuantizedLinear) or name.endswith(".mlp"):
                layer.__class__ = self._sliced(type(layer))

    def build(self, forward: Callable[[], mx.array]) -> Slices:
        """The last slice is the forward's result alone."""
        with _ONE_BUILD_AT_A_TIME:  # attention is no layer, so it is replaced for the time being
            self._slices, self._work, self._builder = deque([[]]), 0, threading.current_thread()
            stock = {place: getattr(*place) for place in self._attentions}
            for place, function in stock.items():
                setattr(*place, partial(self._attention, function))
            try:
                result = forward()
                self._slices.append([result])
                return self._slices
            finally:
                self._slices, self._builder = deque(), None
                for place, function in stock.items():
                    setattr(*place, function)

    def _sliced(self, stock: Any) -> type:
        """Returns a subclass of a layer that treats each patch alone."""

        def call(layer: Any, x: mx.array) -> mx.array:
            rows = x.reshape(-1, x.shape[-1])
            parts = []
            for at in range(0, len(rows), self._patches):
                parts.append(out := stock.__call__(layer, rows[at : at + self._patches]))
                self._note(out, out.size * x.shape[-1])
            return mx.concatenate(parts).reshape(*x.shape[:-1], -1)

        return type(stock.__name__, (stock,), {"__call__": call})

    def _attention(self, stock: Callable[..., mx.array], *given: Any, **options: Any) -> mx.array:
        if threading.current_thread() is not self._builder or options.get("mask") is not None:
            return stock(*given, **options)
        (queries, keys, *others), parts = given, []
        step = max(self._patches * _SCORES_A_PATCH // keys.shape[2], 1)
        builder, self._builder = self._builder, None  # one may call the other
        for at in range(0, queries.shape[2], step):
            parts.append(out := stock(queries[:, :, at : at + step], keys, *others, **options))
            self._note(out, 2 * out.size * keys.shape[2])
        self._builder = builder
        return mx.concatenate(parts, axis=2)

    def _note(self, array: mx.array, work: int) -> None:
        if self._work >= self._patches * _WORK_A_PATCH:
            self._slices.append([])
            self._work = 0
        self._slices[-1].append(array)
        self._work += work
