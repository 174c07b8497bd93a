"""Reads a model's weights, and turns it into a network that takes packed tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map, tree_map_with_path
from mlx_lm.models.cache import make_prompt_cache

from stepfuse.config.errors import ModelError
from stepfuse.config.presets import Quantisation
from stepfuse.config.progress import stage
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.cache.spec import PooledSpec
from stepfuse.runtime.models import seam
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.fused import FusedNetwork, can_fuse
from stepfuse.runtime.models.projections import Projector
from stepfuse.runtime.models.stock import StockNetwork
from stepfuse.runtime.models.stored import StoredModel, running_type
from stepfuse.runtime.models.survey import Survey, survey
from stepfuse.runtime.models.vision import rope_axes

PROBE_TOKENS = (11, 23, 5, 42, 17, 8)
_PREPARING = "preparing weights"

TypeFor = Callable[[str, mx.array], mx.Dtype]


def distance(logits: mx.array, want: mx.array) -> float:
    """How far logits are from those wanted, as a share of them."""
    logits, want = (mx.where(mx.isinf(want), 0, each) for each in (logits, want))  # ruled out
    return float(mx.linalg.norm(logits - want) / mx.linalg.norm(want))


class Model:
    """A model with its weights as they are stored, and its stock logits for `PROBE_TOKENS`."""

    def __init__(self, source: StoredModel) -> None:
        """Uses `source` up."""
        source.read()
        self.share = source.share
        self._model, self._type_for = vars(source).pop("module"), source.type_for
        self.folder, self.config, self.dtype = source.folder, source.config, source.dtype
        self.corrections, self.generates = source.corrections, source.generates
        self.head_tensors = source.head_tensors
        backend = source.backend
        self.kind: str = self.config["model_type"]
        self.sees = source.sees

        # The cast is undone before anything is evaluated, so that a packer meets the stored
        # weights, and a wider copy of the whole model never exists.
        stored = self._model.parameters()
        self._cast()
        self.survey: Survey | None = None
        self.obstacle = ""
        """Why it can't be packed, if it can't."""
        try:
            self.survey = survey(self._model)
        except ModelError as error:
            self.obstacle = str(error)
        self._model.update(stored)
        self.probe_logits: mx.array
        self.rounding = 0.0
        """How far the logits move if some weights change in their last bit. 0 for float32."""
        with self.share.side_by_side():
            self._take_logits(stored, backend)
        self.vocabulary = self.probe_logits.shape[1]

    def layers(self, scheme: Quantisation | None = None) -> list[PooledSpec]:
        """With a `scheme`, they have their codecs. A model with no survey has none."""
        if not self.survey:
            return []
        return self.survey.coded(scheme, self.folder) if scheme else self.survey.layers

    def network(self, backend: Backend) -> tuple[seam.LanguageModel, LoraWeights]:
        """Readies the weights for packed tokens. This or `stock` can be done once."""
        if not can_fuse(self._model):
            return self.stock(backend)
        model, projector = vars(self).pop("_model"), Projector(self.dtype, backend)
        loras = LoraWeights(model, projector)
        with stage(_PREPARING, len(model.layers)) as advance:
            axes = rope_axes(self.config)
            return FusedNetwork(model, projector, loras, axes, advance, self.share.summed), loras

    def stock(self, backend: Backend) -> tuple[StockNetwork, LoraWeights]:
        """Readies the weights in mlx-lm's own model."""
        model = vars(self).pop("_model")
        ready_stock(model, Projector(self.dtype, backend), self._type_for)
        loras = LoraWeights(model, Projector(self.dtype, backend))
        loras.wrap(model)
        return StockNetwork(model, self.survey and self.survey.held), loras

    def _take_logits(self, stored: Any, backend: Backend) -> None:
        try:
            with backend.probing(self._model, self.dtype):
                self._cast()
                self.probe_logits = self._probe(stored)
            if self.dtype != mx.float32:
                self._cast()
                self._model.update(tree_map(self._nudged, self._model.parameters()))
                self.rounding = distance(self._probe(stored), self.probe_logits)
        except Exception as error:
            raise ModelError(f"mlx-lm can't run this {self.kind} model here: {error}") from error

    def _probe(self, stored: Any) -> mx.array:
        """Returns the logits for the weights as they are now, and puts the `stored` ones back."""
        logits = self._model(mx.array([PROBE_TOKENS]), cache=make_prompt_cache(self._model))
        wide: mx.array = logits[0].astype(mx.float32)
        self._model.update(stored)
        mx.eval(wide)
        return wide

    def _nudged(self, weight: mx.array) -> mx.array:
        """Moves a norm's or a bias's elements up and down in turn."""
        if weight.ndim != 1 or weight.dtype != self.dtype:
            return weight
        step = mx.finfo(self.dtype).eps * (-1.0) ** np.arange(len(weight))
        return weight * mx.array(1 + step).astype(self.dtype)

    def _cast(self) -> None:
        _cast(self._model, self._type_for)


def surveyed(source: StoredModel) -> Survey:
    """Reads no weight. `source` is then good only for questions about its shape."""
    _cast(source.module, source.type_for)
    return survey(source.module)


def ready_stock(model: Any, projector: Projector, type_for: TypeFor | None = None) -> None:
    """Gives mlx-lm's modules the device's products, and computes the weights that they need."""
    with stage(_PREPARING, len(model.modules())) as advance:
        projector.replace_experts(model)
        unused = {id(layer) for layer in projector.backend.speed_up(model, projector.dtype)}
        _cast(model, type_for or partial(running_type, dtype=projector.dtype))
        for module in model.modules():
            skipped = ("weight", "scales", "biases") if id(module) in unused else ()
            mx.eval([v for k, v in module.items() if isinstance(v, mx.array) and k not in skipped])
            advance(1)


def _cast(model: Any, type_for: TypeFor) -> None:
    def cast(path: str, weight: mx.array) -> mx.array:
        return weight.astype(type_for(path, weight))

    model.update(tree_map_with_path(cast, model.parameters()))
