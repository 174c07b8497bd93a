"""Quantises a model's weights as it loads, with the results of `mlx_lm.convert -q`."""

from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_map_with_path
from mlx_lm import utils

from stepfuse.config.errors import ConfigError
from stepfuse.config.progress import stage

GROUP = 64
_TYPES = ("float16", "bfloat16", "float32")


class Pending(NamedTuple):
    """One layer's weight, and what it is to become. Neither has been computed."""

    source: mx.array
    results: list[mx.array]


def quantize(model: Any, config: dict[str, Any], bits: int) -> list[Pending]:
    """Gives the model quantised layers, and computes nothing."""
    problem = f"model.quantize can't be {bits}"
    if (stored := (config.get("quantization") or {}).get("bits", bits)) != bits:
        raise ConfigError(f"{problem}: this checkpoint already has weights of {stored} bits")
    _cast_as_configured(model, config)
    plain = {
        path: module.weight
        for path, module in model.named_modules()
        if hasattr(module, "to_quantized")
    }
    with mock.patch.object(utils, "print", create=True):  # it would write to standard output
        utils.quantize_model(model, config, GROUP, bits)
    layers = {path: module for path, module in model.named_modules() if "scales" in module}
    if not layers:
        raise ConfigError(f"{problem}: no layer's input is a multiple of {GROUP} wide")
    return [
        Pending(plain[path], list(layers[path].parameters().values()))
        for path in plain
        if path in layers
    ]


def compute(pending: list[Pending]) -> None:
    """Empties the list as it goes, so that only one layer's weight exists in full at a time."""
    with stage("quantising weights", sum(each.source.nbytes for each in pending)) as advance:
        while pending:
            source, results = pending.pop()
            mx.eval(source)  # alone, so that a GPU's work doesn't wait for the disk
            mx.eval(results)
            mx.synchronize()  # or a GPU still holds this source when the next is read
            advance(source.nbytes)


def _cast_as_configured(model: Any, config: dict[str, Any]) -> None:
    name = config.get("torch_dtype") or (config.get("text_config") or {}).get("dtype")
    if name not in _TYPES:
        return
    dtype, allows = getattr(mx, str(name)), getattr(model, "cast_predicate", lambda _: True)

    def cast(path: str, weight: mx.array) -> mx.array:
        differs = weight.dtype != dtype and mx.issubdtype(weight.dtype, mx.floating)
        return weight.astype(dtype) if differs and allows(path) else weight

    model.update(tree_map_with_path(cast, model.parameters()))
