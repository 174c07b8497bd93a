"""Turns a text's hidden states into one vector or one score, in float32."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from stepfuse.config.errors import ModelError
from stepfuse.runtime.backends.attention import spread
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.models.files import load_failure, read_json
from stepfuse.runtime.models.pooling_spec import Answers, Mode, PoolingSpec
from stepfuse.runtime.models.projections import Projector
from stepfuse.runtime.models.reading import Tensors

Stage = Callable[[mx.array], mx.array]

HEAD_TENSOR = re.compile(r"(?:bert\.)?((?:pooler|classifier|head|score)\..*)")
"""Matches the name of a tensor that only a classifier reads."""

# By the names of torch's classes, in lower case.
_ACTIVATIONS: dict[str, Stage] = {
    "identity": lambda x: x,
    "tanh": mx.tanh,
    "sigmoid": mx.sigmoid,
    "gelu": nn.gelu,
    "relu": nn.relu,
    "silu": nn.silu,
}


class PooledPart(NamedTuple):
    """Consecutive tokens of a text, whose states are in one forward."""

    state: int
    """The index of the first one's state."""
    position: int
    size: int
    start: int
    length: int
    """The text's tokens from `start` up to this are pooled."""
    earlier: mx.array | None
    """What `reduce` gave for the part before."""


class Pooler:
    def __init__(
        self,
        spec: PoolingSpec,
        config: dict[str, Any],
        tensors: Tensors,
        backend: Backend,
        logits: Stage | None = None,
    ) -> None:
        """`tensors` are a classifier's, and `logits` is a language model's output head."""
        self._modes, self._hidden = spec.modes, config.get("hidden_size")
        self._stages: list[Stage] = []
        try:
            if isinstance(spec.head, Answers) and logits:
                self._stages.append(partial(_log_odds, logits, spec.head))
            elif spec.head:
                self._stages += _classifier(config, _Weights(tensors, config, backend))
            self._stages += (_module(*stage, backend) for stage in spec.stages)
            self._stages.append(_activation(spec.activation))
        except KeyError as error:
            raise ModelError(f"the model's files lack {error}, which its head needs") from None

    def reduce(self, states: mx.array, parts: list[PooledPart]) -> mx.array:
        """Returns `[parts, modes, hidden]`. A text's tokens are added in their order."""
        if self._hidden not in (None, states.shape[1]):
            raise ModelError("the model doesn't show its hidden states")
        state, position, size, start, length = np.array([part[:5] for part in parts]).T
        owners, within = spread(size)
        places = position[owners] + within, start[owners], length[owners]
        reduced = []
        for at, mode in enumerate(self._modes):
            weights = _weights(mode, *places)
            used = np.flatnonzero(weights)
            own = states[mx.array((state[owners] + within)[used])].astype(mx.float32)
            total = mx.full((len(parts), own.shape[1]), -np.inf if mode == "max" else 0.0)
            for index, part in enumerate(parts):
                if part.earlier is not None:
                    total[index] = part.earlier[at]
            if used.size:
                rows, factors = total.at[mx.array(owners[used])], mx.array(weights[used, None])
                total = rows.maximum(own) if mode == "max" else rows.add(own * factors)
            reduced.append(total)
        return mx.stack(reduced, axis=1)

    def finish(self, reduced: mx.array) -> mx.array:
        """Takes what `reduce` gave for texts' last parts."""
        x = reduced.flatten(1)
        for stage in self._stages:
            x = stage(x)
        return x


def _weights(mode: Mode, at: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
    if mode in ("cls", "lasttoken"):
        weights = at == (start if mode == "cls" else length - 1)
    elif mode == "weightedmean":
        weights = (at + 1) / ((length - start) * (length + start + 1) / 2)
    else:
        weights = (length - start) ** (-1.0 if mode == "mean" else -0.5)
    return np.asarray(weights, np.float32)


class _Weights(NamedTuple):
    tensors: Tensors
    config: dict[str, Any]
    backend: Backend

    def get(self, name: str) -> mx.array | None:
        return self.wide(self.tensors[name]) if name in self.tensors else None

    @staticmethod
    def wide(tensor: mx.array) -> mx.array:
        mx.eval(tensor := tensor.astype(mx.float32))
        return tensor

    def linear(self, name: str) -> Stage:
        weight, bias = self.tensors[f"{name}.weight"], self.get(f"{name}.bias")
        if (scales := self.get(f"{name}.scales")) is not None:
            form = {key: self.config["quantization"][key] for key in ("group_size", "bits")}
            weight = mx.dequantize(weight, scales, self.get(f"{name}.biases"), **form)
        weight = self.wide(weight)
        # On a CPU, each of these adds a row's terms in one order whatever the batch.
        if len(weight) == 1:
            return lambda x: (x * weight).sum(1, keepdims=True) + (0 if bias is None else bias)
        layer = nn.Module()
        layer.weight = weight
        if bias is not None:
            layer.bias = bias
        return Projector(mx.float32, self.backend).joined([layer])

    def norm(self, name: str, eps: float) -> Stage:
        weight, bias = self.wide(self.tensors[f"{name}.weight"]), self.get(f"{name}.bias")
        return lambda x: mx.fast.layer_norm(x, weight, bias, eps)


def _classifier(config: dict[str, Any], weights: _Weights) -> list[Stage]:
    if "score.weight" in weights.tensors:
        return [weights.linear("score")]
    if config["model_type"] == "modernbert":
        activation = _activation(config.get("classifier_activation", "gelu"))
        norm = weights.norm("head.norm", config.get("norm_eps", 1e-5))
        return [weights.linear("head.dense"), activation, norm, weights.linear("classifier")]
    if config["model_type"] == "bert":
        return [weights.linear("pooler.dense"), mx.tanh, weights.linear("classifier")]
    return [weights.linear("classifier.dense"), mx.tanh, weights.linear("classifier.out_proj")]


def _module(name: str, folder: Path, backend: Backend) -> Stage:
    """One of sentence-transformers' modules."""
    if name == "Normalize":
        return lambda x: x / mx.maximum(mx.linalg.norm(x, axis=1, keepdims=True), 1e-12)
    try:
        tensors: Any = mx.load(str(file := folder / "model.safetensors"))
    except (RuntimeError, ValueError) as error:
        raise load_failure(f"can't read {file}", error) from None
    weights, config = _Weights(tensors, {}, backend), read_json(folder / "config.json")
    if name == "LayerNorm":
        return weights.norm("norm", 1e-5)
    if config.get("use_residual"):
        raise ModelError(f"{folder}: a Dense module with use_residual is not supported")
    linear, activation = weights.linear("linear"), config.get("activation_function", "Tanh")
    activate = _activation(activation.rpartition(".")[2])
    return lambda x: activate(linear(x))


def _activation(name: str) -> Stage:
    if name.lower() not in _ACTIVATIONS:
        raise ModelError(f"the activation {name} is not supported")
    return _ACTIVATIONS[name.lower()]


def _log_odds(head: Stage, answers: Answers, hidden: mx.array) -> mx.array:
    logits = head(hidden)
    score = logits[:, answers.true_token_id, None].astype(mx.float32)
    if answers.false_token_id is None:
        return score
    return score - logits[:, answers.false_token_id, None]
