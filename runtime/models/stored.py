"""A model as its files have it: mlx-lm's modules, with no weight read yet."""

import re
from contextlib import nullcontext
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.utils import load_config, load_model

from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.config.log import log
from stepfuse.config.settings import ModelSettings, RopeScaling
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.models import bert, modernbert, quantizing, reading, rope_scaling
from stepfuse.runtime.models.configs import MTP_FAMILIES, corrections
from stepfuse.runtime.models.denoisers import CONTEXTS, denoiser_classes
from stepfuse.runtime.models.files import load_failure
from stepfuse.runtime.models.hub import missing_shards
from stepfuse.runtime.models.pooler import HEAD_TENSOR
from stepfuse.runtime.models.pooling_spec import PoolingSpec
from stepfuse.runtime.models.shares import ModelShare
from stepfuse.runtime.models.vision import TEXT_MODELS, text_classes

# Rounding these changes which experts are chosen, or compounds over a recurrence. MLX's products
# take nvfp4's global scale only in float32. Not every model's `cast_predicate` names them.
_FLOAT32_TENSORS = {
    "A_log",
    "dt_bias",
    "e_score_correction_bias",
    "expert_bias",
    "global_scale",
    "router_bias",
}


class StoredModel:
    """Its sizes and types can be asked for at no cost."""

    def __init__(
        self,
        folder: Path,
        dtype: str,
        backend: Backend,
        trusted: bool = False,
        scaling: RopeScaling | None = None,
        bits: int | None = None,
        pooling: PoolingSpec | None = None,
        share: ModelShare | None = None,
    ) -> None:
        """With `bits`, its plain layers are quantised as they are read. With a `share`, only that
        part of it ever is."""
        self.folder, self.backend, self.share = folder, backend, share or ModelShare()
        self._is_cut, self._largest_whole = share is not None, 0
        self._unread: reading.Tensors = {}
        names, is_encoder = _tensor_names(folder), bool(pooling and pooling.is_encoder)
        has_head = "lm_head.weight" in names
        # A decoder that was saved without its language head has no "model." before its names.
        prefix = "model." if pooling and "embed_tokens.weight" in names else ""
        self.generates = not (is_encoder or prefix or (pooling and "score.weight" in names))
        try:
            config = load_config(folder)
            kind = config.get("model_type", "")
            self.sees = CONTEXTS.get(kind, "causal")
            classes = denoiser_classes if kind in CONTEXTS else kind in TEXT_MODELS and text_classes
            classes = _encoder_classes if is_encoder else classes
            options: Any = {"get_model_classes": classes} if classes else {}
            is_stock = not classes and "model_file" not in config
            self.corrections = rope_scaling.overrides(config, scaling)
            """What mlx-lm was told beyond config.json."""
            if is_stock:
                self.corrections |= corrections(config | self.corrections, has_head)
            given = dict if self.generates or is_encoder else partial(_trunk_alone, prefix)
            if given is not dict:
                self.corrections["tie_word_embeddings"] = True
            own = partial(_without_mtp, config)
            watching = reading.watching_files(
                lambda opened: self._unread.update(own(opened)), lambda opened: given(own(opened))
            )
            # A share is cut out as it is read, and a GPU's work must not wait for the disk.
            with watching, mx.stream(mx.cpu) if share else nullcontext():
                self.module, self.config = load_model(
                    folder,
                    lazy=True,
                    model_config=self.corrections,
                    trust_remote_code=trusted,
                    **options,
                )
            if rope_scaling.enforce(self.module, self.config, scaling):
                self.corrections |= {"rope_scaling_enforced": True}
            if share:
                self._cut(share)
            self._pending = quantizing.quantize(self.module, self.config, bits) if bits else []
        except ConfigError:
            raise
        except Exception as error:
            if (missing := missing_shards(folder)) and "Missing" in str(error):
                problem = f"{folder} lacks {missing[0]}, which its index lists: download it again"
                raise ModelError(problem) from error
            raise load_failure(f"mlx-lm can't load {folder}", error) from error
        self.dtype: mx.Dtype = (
            self._usual_type(is_encoder) if dtype == "auto" else getattr(mx, dtype)
        )
        heads = ((HEAD_TENSOR.fullmatch(name), tensor) for name, tensor in self._unread.items())
        self.head_tensors = {found[1]: tensor for found, tensor in heads if found and pooling}
        # A model that wraps a text model may not pass that one's predicate on.
        predicates = (getattr(each, "cast_predicate", None) for each in self.module.modules())
        self._cast_predicates = list(filter(None, predicates))

    def weights(self) -> dict[str, mx.array]:
        named: Any = tree_flatten(self.module.parameters())
        return dict(named)

    def type_for(self, path: str, weight: mx.array) -> mx.Dtype:
        """The type that a weight is to have when the model runs."""
        may_cast = all(allows(path) for allows in self._cast_predicates)
        return running_type(path, weight, self.dtype) if may_cast else weight.dtype

    def encoder_bytes(self) -> int:
        """What a vision encoder would add, with each tensor in the wider of its two types."""
        own = (w for name, w in self._unread.items() if reading.ENCODER_TENSOR.search(name))
        return sum(
            max(w.nbytes, w.size * self.dtype.size * mx.issubdtype(w.dtype, mx.floating))
            for w in own
        )

    def passing_bytes(self) -> int:
        """The largest weight that exists in full while it is cut or quantised."""
        return max([self._largest_whole, *(each.source.nbytes for each in self._pending)])

    def read(self) -> None:
        """Brings the text model's tensors into memory, and computes only what is quantised."""
        used = {id(weight) for weight in self.weights().values()}
        tensors = [
            tensor
            for name, tensor in self._unread.items()
            if id(tensor) in used or not (self._pending or reading.ENCODER_TENSOR.search(name))
        ]
        self._unread.clear()
        if self._is_cut:
            quantised = {id(result) for each in self._pending for result in each.results}
            tensors = [each for each in self.weights().values() if id(each) not in quantised]
        try:
            reading.read(tensors, "loading weights")
            if self._pending:
                quantizing.compute(self._pending)
        except RuntimeError as error:
            raise load_failure(f"can't read the weights in {self.folder}", error) from error

    def _cut(self, share: ModelShare) -> None:
        whole = self.weights()
        with mx.stream(mx.cpu):
            share.cut(self.module)
        cut = (
            whole[path] for path, own in self.weights().items() if own is not whole.get(path, own)
        )
        self._largest_whole = max((each.nbytes for each in cut), default=0)

    def _usual_type(self, is_encoder: bool) -> mx.Dtype:
        """An encoder stays in float32 if it is stored so: it is small, and its vectors are kept."""
        types = [weight.dtype for weight in self.weights().values()]
        if is_encoder and mx.float16 not in types and mx.bfloat16 not in types:
            return mx.float32
        return self.backend.default_dtype(mx.float16 in types)


def open_target(
    folder: Path, chosen: ModelSettings, backend: Backend, **options: Any
) -> StoredModel:
    """Opens the model that the settings describe. `options` are more of a `StoredModel`'s."""
    trusted, scaling = chosen.trust_remote_code, chosen.rope_scaling
    return StoredModel(folder, chosen.dtype, backend, trusted, scaling, chosen.quantize, **options)


def running_type(path: str, weight: mx.array, dtype: mx.Dtype) -> mx.Dtype:
    """The type that a weight is to have in a network that computes in `dtype`."""
    stays_wide = weight.dtype == mx.float32 and path.rpartition(".")[2] in _FLOAT32_TENSORS
    return weight.dtype if stays_wide or not mx.issubdtype(weight.dtype, mx.floating) else dtype


def rounds_activations(chosen: ModelSettings, source: StoredModel, backend: Backend) -> bool:
    obstacle = backend.int8_obstacle(source.module, source.dtype)
    if chosen.activations == "int8" and obstacle:
        raise ConfigError(f'model.activations can\'t be "int8": {obstacle}')
    if not (obstacle or chosen.activations or chosen.quantize):
        log.info(
            'this quantised model runs faster on a CPU with model.activations = "int8", '
            "which changes its output a little"
        )
    return not obstacle and (chosen.activations or (chosen.quantize and "int8")) == "int8"


def _encoder_classes(config: dict[str, Any]) -> tuple[type, type]:
    if config["model_type"] == "modernbert":
        return modernbert.Trunk, modernbert.Arguments
    return bert.Model, bert.Arguments


def _trunk_alone(prefix: str, tensors: reading.Tensors) -> reading.Tensors:
    heads = ("score.", "lm_head.")
    return {prefix + name: each for name, each in tensors.items() if not name.startswith(heads)}


def _without_mtp(config: dict[str, Any], tensors: reading.Tensors) -> reading.Tensors:
    """Leaves out a checkpoint's draft head. mlx-lm does that only for some sizes and layouts."""
    if config.get("model_type") not in MTP_FAMILIES:
        return tensors

    def is_in_head(name: str) -> bool:
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return "mtp." in name or bool(
            layer and int(layer[1]) >= config.get("num_hidden_layers", inf)
        )

    return {name: each for name, each in tensors.items() if not is_in_head(name)}


def _tensor_names(folder: Path) -> set[str]:
    names: set[str] = set()
    for file in sorted(folder.glob("model*.safetensors")):
        try:
            names.update(map(str, mx.load(str(file))))
        except (RuntimeError, ValueError) as error:
            raise load_failure(f"{file} is damaged or incomplete; fetch it again", error) from None
    return names
