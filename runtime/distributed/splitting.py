"""Decides each rank's share of a model before any weight is read, or says what would work."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.runtime.cache.spec import AttentionSpec, PooledSpec, RecurrentSpec
from stepfuse.runtime.distributed.ring import Ring
from stepfuse.runtime.models.layer_graph import trace_layers
from stepfuse.runtime.models.loading import surveyed
from stepfuse.runtime.models.quantizing import GROUP
from stepfuse.runtime.models.shards import Shard, can_shard
from stepfuse.runtime.models.shares import ModelShare
from stepfuse.runtime.models.stages import Stage, share_out
from stepfuse.runtime.models.stored import StoredModel
from stepfuse.runtime.models.survey import Survey

_MOST_SUGGESTED = 8
Open = Callable[..., StoredModel]
"""Opens the model anew, with any `share`."""


class Split(NamedTuple):
    share: ModelShare
    """This rank's."""
    survey: Survey
    """Of all layers. A layer that is cut into shards has its shard's sizes."""
    layers: list[int]
    """How many each rank runs."""


def into_stages(whole: StoredModel, ring: Ring, memory: list[int], beside_first: int) -> Split:
    """Uses `whole` up. The last two are as for `share_out`."""
    survey, problem = _survey(whole), f'distributed.mode can\'t be "pipeline" for {_name(whole)}'
    try:
        graph = trace_layers(whole.module)
    except ModelError as error:
        raise ConfigError(f"{problem}: {error}{_or_tensor(whole)}") from None
    if (most := len(graph.borders) + 1) < ring.size:
        remedy = f"use at most {most} ranks" if most > 1 else "serve it from one process"
        raise ConfigError(
            f"{problem} on {ring.size} ranks: its layers can make no more stages than {most}; "
            f"{remedy}{_or_tensor(whole)}"
        )
    stages = share_out(graph, memory, beside_first)
    return Split(Stage(graph, stages[ring.rank]), survey, list(map(len, stages)))


def into_shards(whole: StoredModel, ring: Ring, open_model: Open, quantises: bool) -> Split:
    """Uses `whole` up."""
    before, model = _survey(whole).layers, whole.module
    problem = f'distributed.mode can\'t be "tensor" for {_name(whole)}'
    if not can_shard(model):
        raise ConfigError(f'{problem}: mlx-lm has no way to shard it; use the mode "pipeline"')
    vocabulary = model(mx.zeros((1, 1), mx.int32), cache=make_prompt_cache(model)).shape[-1]
    share = Shard(ring.group.sums, ring.summed, vocabulary, GROUP if quantises else None)

    def refusal(reason: object, most: int) -> ConfigError:
        even = [str(count) for count in range(2, most + 1) if _can_split(before, count)]
        remedy = f"{' or '.join(even)} ranks, or " if even else ""
        return ConfigError(
            f'{problem} on {ring.size} ranks: {reason}; use {remedy}the mode "pipeline"'
        )

    if not _can_split(before, ring.size):
        raise refusal(_heads_text(before), _MOST_SUGGESTED)
    try:
        after = surveyed(open_model(share=share))
    except ModelError as error:
        raise refusal(error.__cause__ or error, ring.size - 1) from None
    if not all(map(partial(_is_shard, ring.size), before, after.layers)):
        raise refusal("mlx-lm doesn't split its heads evenly", ring.size - 1)
    return Split(share, after, [len(model.layers)] * ring.size)


def _survey(whole: StoredModel) -> Survey:
    try:
        return surveyed(whole)
    except ModelError as error:
        raise ConfigError(
            f"[distributed] can't be used for {_name(whole)}, which keeps its own caches since "
            f"{error}: serve it from one process"
        ) from None


def _name(model: StoredModel) -> str:
    return f"this {model.config['model_type']} model"


def _or_tensor(model: StoredModel) -> str:
    return ', or use the mode "tensor"' * can_shard(model.module)


def _heads(spec: PooledSpec) -> list[int]:
    if isinstance(spec, AttentionSpec):
        return [spec.heads, spec.kv_heads]
    return [spec.heads, spec.key_heads] if isinstance(spec, RecurrentSpec) else []


def _can_split(layers: list[PooledSpec], ranks: int) -> bool:
    """Several ranks may each keep the same KV head."""

    def fits(spec: PooledSpec) -> bool:
        shares_kv = isinstance(spec, AttentionSpec) and not ranks % spec.kv_heads
        return not any(count % ranks for count in _heads(spec)[: 1 if shares_kv else 2])

    return all(map(fits, layers))


def _heads_text(layers: list[PooledSpec]) -> str:
    kinds = ("{} heads and {} KV heads".format(*own) for own in map(_heads, layers) if own)
    return f"layers with {', or '.join(dict.fromkeys(kinds))} can't be split evenly"


def _is_shard(ranks: int, whole: PooledSpec, own: PooledSpec) -> bool:
    if not isinstance(whole, AttentionSpec):
        return True
    kv_heads = max(whole.kv_heads // ranks, 1)
    return own == whole._replace(heads=whole.heads // ranks, kv_heads=kv_heads)
