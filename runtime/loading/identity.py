"""Names a model by all that shapes its answers or its KV. Stored files carry these names."""

import hashlib
import json
from functools import partial
from pathlib import Path

import mlx.core as mx

from stepfuse.config.long_work import off_thread
from stepfuse.config.presets import Quantisation
from stepfuse.config.settings import RopeScaling
from stepfuse.runtime.cache.spec import AttentionSpec, PooledSpec
from stepfuse.runtime.loading.placement import window_slack
from stepfuse.runtime.models.files import fingerprint
from stepfuse.runtime.models.loading import Model


def changes(bits: int | None, rounds: bool) -> list[str]:
    """What sets the answers apart from those of the weights as they are stored."""
    return [f"quantize {bits}"] * bool(bits) + ["activations int8"] * rounds


def answers_key(folder: Path, scaling: RopeScaling | None, changes: list[str]) -> str:
    """A checkpoint is resumed only by a model that gives the same answers."""
    weights = off_thread(partial(fingerprint, folder, whole=False))
    if not (others := [*([scaling.as_config()] if scaling else ()), *changes]):
        return weights
    return hashlib.sha256(json.dumps([weights, *others]).encode()).hexdigest()[:32]


def _codec_name(layer: PooledSpec) -> str:
    return layer.codec.name if isinstance(layer, AttentionSpec) else type(layer).__name__


def scheme_name(scheme: Quantisation, layers: list[PooledSpec]) -> str:
    digest = hashlib.sha256(str(list(map(_codec_name, layers))).encode()).hexdigest()
    return f"{scheme.name} {digest[:12]}" if scheme.override == "config" else scheme.name


def disk_key(
    model: Model, layers: list[PooledSpec], scheme: Quantisation, changes: list[str]
) -> str:
    """Stored prefixes are found by it, so it may change only when their KV would."""
    shapes = [(each.dtype.size, each.dtype == mx.float16, _codec_name(each)) for each in layers]
    weights = off_thread(partial(fingerprint, model.folder, whole=True))
    recipe = [weights, scheme.name, shapes, window_slack(model)]
    recipe += [model.corrections] if model.corrections else []
    recipe += changes
    return hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:32]
