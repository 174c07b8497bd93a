"""The multi-token prediction heads that Qwen3.5, Qwen3-Next, DeepSeek and GLM are trained with.

A head is one more layer of the model's own kind. It takes a token's embedding and the model's
final, normed state for the token before, and shares the model's embedding and output head.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from stepfuse.config.errors import ModelError
from stepfuse.runtime.cache.spec import AttentionSpec, PooledSpec
from stepfuse.runtime.models.configs import MTP_FAMILIES
from stepfuse.runtime.models.fused import has_plain_projections
from stepfuse.runtime.models.fused_stack import FusedStack
from stepfuse.runtime.models.heads.base import HeadModule, HeadNetwork, HeadSpec, Target
from stepfuse.runtime.models.heads.methods import outline, weight_files
from stepfuse.runtime.models.hub import missing_shards
from stepfuse.runtime.models.loading import ready_stock
from stepfuse.runtime.models.projections import Projector
from stepfuse.runtime.models.reading import Tensors
from stepfuse.runtime.models.redirects import redirect
from stepfuse.runtime.models.seam import LanguageModel, Layers, NetworkInputs, packing

_QWEN = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
# DeepSeek's and GLM's names, in their makers' layout and in mlx-vlm's, and Qwen's for the same.
_RENAMED = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
    "shared_head_norm": "norm",
    "mtp_block": "layers.0",
}
_UNUSED = re.compile(r"embed_tokens|lm_head|shared_head\.head|rotary_emb|^layers\.[1-9]")
_EXPERT = re.compile(r"(.*)\.experts\.0\.(\w+\.(?:weight|scales|biases))")
# The mean of the embedding's norm is negative as Qwen stores it, and well above this with the 1.
_LEAST_NORM = 0.1


class MtpModule(HeadModule):
    def __init__(self, target: Target) -> None:
        if target.kind not in MTP_FAMILIES:
            raise ModelError(
                f"MTP heads are supported for {', '.join(MTP_FAMILIES)}, and this is a "
                f"{target.kind} model: name another drafter as composition.draft.model"
            )
        super().__init__(HeadSpec(target.width))
        args, width, self.is_qwen = target.text.args, target.width, target.kind in _QWEN
        like = next(each for each in reversed(target.module.layers) if "self_attn" in each)
        index = args.full_attention_interval - 1 if self.is_qwen else args.num_hidden_layers
        self.args, self.layers = args, [type(like)(args, index)]
        self.layers[0].self_attn.rope = like.self_attn.rope  # with any model.rope_scaling
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            nn.RMSNorm(width, args.rms_norm_eps) for _ in range(3)
        )

    def attention(self, target: list[PooledSpec], dtype: mx.Dtype) -> list[PooledSpec]:
        return [[spec for spec in target if isinstance(spec, AttentionSpec)][-1]]

    def network(self, target: LanguageModel, projector: Projector) -> HeadNetwork:
        return MtpNetwork(self, target, projector)


class MtpNetwork:
    def __init__(self, module: MtpModule, target: LanguageModel, projector: Projector) -> None:
        builder, self.state_format = module.builder(projector), (module.spec.width, projector.dtype)
        self._target, self._backend, self._eps = target, projector.backend, module.args.rms_norm_eps
        self._fc = projector.joined([module.pop("fc")])
        names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden")
        self._norms = [builder.norm(module.pop(name)) for name in names]
        self.stack: FusedStack | None = None
        if module.is_qwen and has_plain_projections(module):
            self.stack = FusedStack(module, module.args, builder)
        else:
            redirect(module)
            ready_stock(module, projector)
            self._stock = module

    def __call__(self, inputs: NetworkInputs, layers: Layers) -> list[mx.array]:
        assert inputs.hidden is not None
        pairs = zip((self._target.embed(inputs.tokens), inputs.hidden), self._norms, strict=True)
        h = self._fc(self._backend.joined([self._backend.norm(*pair, self._eps) for pair in pairs]))
        if self.stack:
            return self.stack(h, self.stack.normed(h), inputs, layers)
        with packing(layers):
            h = self._stock.layers[0](h[:, None], None, layers.attention[0])
        return [] if inputs.fills else [inputs.keep(self._stock.norm(h).squeeze(1))]

    def head(self, hidden: mx.array) -> mx.array:
        return self._target.head(hidden)

    def record(self, outputs: list[mx.array]) -> mx.array:
        return outputs[-1]


def mtp_tensors(
    folder: Path, target: Target, load: Callable[[Path, list[str]], Tensors]
) -> Tensors:
    """Finds a head among a folder's tensors, and gives them the names and forms of `MtpModule`."""
    files = {file: outline(file) for file in weight_files(folder)}
    if (prefix := _prefix([name for names, _ in files.values() for name in names])) is None:
        if missing := missing_shards(folder):
            raise ModelError(
                f"{folder} has no MTP head, and lacks {missing[-1]}, which its index lists: "
                "download it again, or name the original checkpoint as composition.draft.model"
            )
        raise ModelError(
            f"{folder} has no MTP head. Conversions such as mlx_lm.convert's drop it: name the "
            "original checkpoint, or a folder with the head alone, as composition.draft.model"
        )
    found: Tensors = {}
    formats = set()
    for file, (names, written_by) in files.items():
        wanted = {name: _own_name(name[len(prefix) :]) for name in names if name.startswith(prefix)}
        wanted = {name: own for name, own in wanted.items() if not _UNUSED.search(own)}
        stored = load(file, list(wanted)) if wanted else {}
        found |= {own: stored[name] for name, own in wanted.items()}
        if wanted:
            formats.add(written_by if "mtp." in prefix else "mlx")
    if target.kind in _QWEN:
        return _with_stacked_experts(_with_whole_norms(found, formats))
    sanitised = target.module.sanitize({f"model.{name}": each for name, each in found.items()})
    return {name.removeprefix("model."): each for name, each in sanitised.items()}


def _prefix(names: list[str]) -> str | None:
    """What the names of the head's tensors begin with. Of several heads, the first is used."""
    ends = ("pre_fc_norm_hidden.weight", "hnorm.weight")
    found = [name.removesuffix(end) for name in names for end in ends if name.endswith(end)]
    return min(found, key=lambda prefix: (len(prefix), prefix), default=None)


def _own_name(name: str) -> str:
    for stored, own in _RENAMED.items():
        if name.startswith(f"{stored}."):
            return own + name.removeprefix(stored)
    is_in_layer = name.startswith(("self_attn.", "mlp.", "input_layernorm.", "post_attention_"))
    return "layers.0." * is_in_layer + name


def _with_whole_norms(tensors: Tensors, formats: set[str]) -> Tensors:
    """Qwen stores each norm's weight less 1, and a conversion may or may not have added that.

    `formats` are what the files' metadata say. Only where that is neither do the values decide.
    """
    telling = tensors.get("pre_fc_norm_embedding.weight", mx.ones(1))
    looks_whole = bool(telling.astype(mx.float32).mean() > _LEAST_NORM)
    if "mlx" in formats and not looks_whole:
        raise ModelError(
            "its file was converted for MLX, but pre_fc_norm_embedding still lacks the 1 that Qwen "
            "leaves out of its norms: name the original checkpoint as composition.draft.model"
        )
    if looks_whole and "pt" not in formats:
        return tensors
    norms = {name: each.astype(mx.float32) + 1 for name, each in tensors.items() if "norm" in name}
    return tensors | norms


def _with_stacked_experts(tensors: Tensors) -> Tensors:
    """Qwen3-Next stores each expert apart, and Qwen3.5 all in one with the gate above the rest."""
    stacked: dict[str, Any] = {}
    for name in list(tensors):
        if first := _EXPERT.fullmatch(name):
            path, part = first.groups()
            experts: list[mx.array] = []
            while (own := f"{path}.experts.{len(experts)}.{part}") in tensors:
                experts.append(tensors.pop(own))
            stacked[f"{path}.switch_mlp.{part}"] = mx.stack(experts)
        elif name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
            path, _, part = name.rpartition(".experts.")
            parts = part.removesuffix("_proj").split("_")
            for own, weight in zip(parts, mx.split(tensors.pop(name), len(parts), 1), strict=True):
                stacked[f"{path}.switch_mlp.{own}_proj.weight"] = weight
    return tensors | stacked
