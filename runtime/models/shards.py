"""Cuts every layer of a model into shards: each rank gets some of its heads and of its MLP.

A model's own `shard` says where to cut. Its layers stay plain ones here, so that the device's
products, the fused decoder and adapters all take them as they would any other.
"""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest import mock
from weakref import proxy

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.nn.layers.distributed import shard_inplace
from mlx.utils import tree_flatten, tree_map_with_path

from stepfuse.config.errors import ModelError
from stepfuse.runtime.backends.portable.layers import RankSum
from stepfuse.runtime.backends.portable.linear import Projection, input_size
from stepfuse.runtime.models.adapters import adaptable, adaptable_shapes
from stepfuse.runtime.models.fused import can_fuse
from stepfuse.runtime.models.lora import Lora, site_name
from stepfuse.runtime.models.shares import ModelShare, inside_layers, shrink_vocabulary
from stepfuse.runtime.models.stock import text_model

_BY_OUTPUTS, _BY_INPUTS = "all-to-sharded", "sharded-to-all"


class _Kept(NamedTuple):
    """Which of a linear layer's inputs and outputs a rank has."""

    inputs: np.ndarray | slice = slice(None)
    outputs: np.ndarray | slice = slice(None)


def can_shard(model: Any) -> bool:
    return bool(_own_shard(model)) or can_fuse(model)


def _own_shard(model: Any) -> Any:
    return getattr(model, "shard", None) or getattr(text_model(model), "shard", None)


class Shard(ModelShare):
    """Rank 0 alone samples, so it has the whole output head, and the others have none."""

    def __init__(
        self, group: Any, summed: Projection, vocabulary: int, quantised_group: int | None
    ) -> None:
        """With `quantised_group`, plain layers are going to be quantised in groups of that size."""
        self._group, self._vocabulary, self._quantised_group = group, vocabulary, quantised_group
        self.summed: RankSum = RankSum(summed, is_first=not group.rank())
        self._kept: dict[str, _Kept] = {}

    def cut(self, model: Any) -> None:
        whole, shapes = dict(tree_flatten(model.parameters())), adaptable_shapes(model)
        inner = inside_layers(model)
        cuts: dict[int, tuple[str, Any]] = {}
        to_sum: list[Any] = []

        def in_place(module: Any, sharding: Any, *, segments: Any = 1, group: Any = None) -> None:
            if id(module) in inner:
                self._check_groups(module, sharding)
                shard_inplace(module, sharding, segments=segments, group=self._group)
                cuts[id(module)] = sharding, segments

        def linear(module: Any, sharding: str, **options: Any) -> Any:
            in_place(module, sharding, **options)
            if sharding == _BY_INPUTS and id(module) in inner:
                to_sum.append(module)
                if "bias" in module and self._group.rank():  # the sum must have it once
                    module.bias = mx.zeros(module.bias.shape, module.bias.dtype)
            return module

        for module in model.modules():
            _repeat_kv_heads(module, self._group.size())
        if shard := _own_shard(model):
            with _replacing(shard_linear=linear, shard_inplace=in_place):
                shard(self._group)
        else:
            for layer in model.layers:
                _shard_decoder_layer(layer, self._group.size(), linear, to_sum)
        for module in model.modules():
            if id(module) not in inner and getattr(module, "sharding_group", None):
                module.sharding_group = None  # it would gather the ranks' logits
        self._sum_outputs(model, to_sum)
        for path, layer in adaptable(model):
            if id(layer) in cuts:
                self._kept[site_name(path)] = self._kept_of(
                    layer, shapes[site_name(path)], *cuts[id(layer)]
                )
        # A slice would keep the whole tensor alive.
        own = tree_map_with_path(
            lambda path, w: w if w is whole.get(path) else mx.contiguous(w), model.parameters()
        )
        model.update(own)
        if self._group.rank():
            shrink_vocabulary(model, self._vocabulary, keep_embeddings=True)

    def of_adapter(self, adapter: Lora) -> Lora:
        sites = {}
        for name, (down, up) in adapter.sites.items():
            kept = self._kept.get(name, _Kept())
            sites[name] = down[:, kept.inputs], up[kept.outputs]
        return adapter._replace(sites=sites)

    def _check_groups(self, module: Any, sharding: Any) -> None:
        if sharding != _BY_INPUTS or "weight" not in module:
            return
        size, width = getattr(module, "group_size", self._quantised_group), input_size(module)
        if size and not width % size and width % (size * self._group.size()):
            raise ModelError(f"a layer's {width} inputs are quantised in groups of {size}")

    def _sum_outputs(self, model: Any, modules: list[Any]) -> None:
        """A model's code reads these as attributes, and then gets the sum. Ours reads them as
        items, and gets the plain module."""
        wanted = set(map(id, modules))
        for parent in model.modules():
            for name, module in parent.items():
                if id(module) in wanted:
                    vars(parent)[name] = partial(
                        _call_and_sum, proxy(parent), name, self.summed.over_ranks
                    )

    def _kept_of(self, layer: Any, whole: tuple[int, int], sharding: str, segments: Any) -> _Kept:
        """Cuts a row of indices as the layer was cut."""
        ranks, by_inputs = self._group.size(), sharding == _BY_INPUTS
        count, own = (whole[0], input_size(layer)) if by_inputs else (whole[1], len(layer.weight))
        if own * ranks > count:  # there are fewer KV heads than ranks, so some ranks have the same
            first = self._group.rank() * count // (own * ranks) * own
            return _Kept(outputs=slice(first, first + own))
        indices = nn.Module()
        indices.weight = mx.arange(count)[None] if by_inputs else mx.arange(count)[:, None]
        shard_inplace(indices, sharding, segments=segments, group=self._group)
        kept = np.array(indices.weight).ravel()
        return _Kept(inputs=kept) if by_inputs else _Kept(outputs=kept)


def _repeat_kv_heads(module: Any, ranks: int) -> None:
    """If an attention layer has fewer KV heads than there are ranks, several ranks get each."""
    name = "n_kv_heads" if hasattr(module, "n_kv_heads") else "num_key_value_heads"
    heads = getattr(module, name, ranks)
    if heads >= ranks or ranks % heads or not {"k_proj", "v_proj"} <= module.keys():
        return

    def repeated(weight: mx.array) -> mx.array:
        by_head = weight.reshape(heads, -1, *weight.shape[1:])
        return mx.repeat(by_head, ranks // heads, axis=0).flatten(0, 1)

    module.k_proj.apply(repeated)
    module.v_proj.apply(repeated)
    setattr(module, name, ranks)


def _call_and_sum(parent: Any, name: str, summed: Any, *arguments: Any) -> Any:
    """It looks the module up each time, since quantising replaces it."""
    return summed(parent[name](*arguments))


def _replacing(**functions: Any) -> ExitStack:
    """One model's `shard` may call another's, so this covers all of mlx-lm's that are imported."""
    stack = ExitStack()
    for path, module in list(sys.modules.items()):
        for name in functions.keys() & vars(module) if path.startswith("mlx_lm.models.") else ():
            stack.enter_context(mock.patch.object(module, name, functions[name]))
    return stack


def _shard_decoder_layer(layer: Any, ranks: int, linear: Any, to_sum: list[Any]) -> None:
    """For the families of the fused decoder that have no `shard` in mlx-lm."""
    attention = layer.self_attn
    feed = layer.mlp if "mlp" in layer else layer.block_sparse_moe.switch_mlp
    for each in (
        attention.q_proj,
        attention.k_proj,
        attention.v_proj,
        feed.gate_proj,
        feed.up_proj,
    ):
        linear(each, _BY_OUTPUTS)
    for each in (attention.o_proj, feed.down_proj):
        linear(each, _BY_INPUTS)
    attention.n_heads //= ranks
    attention.n_kv_heads //= ranks
    if "mlp" not in layer:  # experts run as one product, so the sum must be outside them
        to_sum[-1] = feed
