"""Loads a model with mlx-lm, and turns it into a network that takes packed tokens."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from stepfuse.config.errors import ModelError
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.models import seam
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.denoisers import CONTEXTS, denoiser_classes
from stepfuse.runtime.models.files import load_failure, read_json
from stepfuse.runtime.models.fused import FusedNetwork, can_fuse
from stepfuse.runtime.models.projections import Projector
from stepfuse.runtime.models.stock import StockNetwork
from stepfuse.runtime.models.vision import TEXT_MODELS, rope_axes, text_classes

PROBE_TOKENS = (11, 23, 5, 42, 17, 8)


class Model:
    """A model's shape and its stock logits for `PROBE_TOKENS`. Its weights are not loaded yet."""

    def __init__(self, folder: Path, dtype: str, backend: Backend, trusted: bool = False) -> None:
        try:
            kind = read_json(folder / "config.json").get("model_type", "")
            classes = denoiser_classes if kind in CONTEXTS else kind in TEXT_MODELS and text_classes
            options: Any = {"get_model_classes": classes} if classes else {}
            self._model, config = load_model(
                folder, lazy=True, trust_remote_code=trusted, **options
            )
        except Exception as error:
            raise load_failure(f"mlx-lm can't load {folder}", error) from error
        self.folder, self.config = folder, config
        self.kind: str = config["model_type"]
        self.sees = CONTEXTS.get(self.kind, "causal")
        self.dtype = self._compute_type(dtype, backend)
        text = config.get("text_config") or config
        names = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
        self.context: int = next((text[name] for name in names if text.get(name)), 4096)

        # The cast is undone before anything is evaluated, so that a packer meets the stored
        # weights, and a wider copy of the whole model never exists.
        stored = self._model.parameters()
        self._cast()
        self.survey: seam.Survey | None = None
        self.obstacle = ""
        """Why it can't be packed, if there is no survey."""
        try:
            self.survey = seam.survey(self._model)
        except ModelError as error:
            self.obstacle = str(error)
        try:
            logits = self._model(mx.array([PROBE_TOKENS]), cache=make_prompt_cache(self._model))
            self.probe_logits: mx.array = logits[0].astype(mx.float32)
            self._model.update(stored)
            mx.eval(self.probe_logits)
        except Exception as error:
            raise ModelError(f"mlx-lm can't run this {self.kind} model here: {error}") from error
        self.vocabulary = self.probe_logits.shape[1]

    def network(self, backend: Backend) -> tuple[seam.Network, LoraWeights]:
        """Loads the weights for packed tokens. This or `stock` can be done once."""
        if not can_fuse(self._model):
            return self.stock(backend)
        model, projector = vars(self).pop("_model"), Projector(self.dtype, backend)
        loras = LoraWeights(model, projector)
        return FusedNetwork(model, projector, loras, rope_axes(self.config)), loras

    def stock(self, backend: Backend) -> tuple[StockNetwork, LoraWeights]:
        """Loads the weights into mlx-lm's own model."""
        unused = {id(layer) for layer in backend.speed_up(self._model, self.dtype)}
        self._cast()
        model = vars(self).pop("_model")
        for module in model.modules():
            skipped = ("weight", "scales", "biases") if id(module) in unused else ()
            mx.eval([v for k, v in module.items() if isinstance(v, mx.array) and k not in skipped])
        loras = LoraWeights(model, Projector(self.dtype, backend))
        loras.wrap(model)
        return StockNetwork(model), loras

    def _compute_type(self, chosen: str, backend: Backend) -> mx.Dtype:
        if chosen != "auto":
            named: mx.Dtype = getattr(mx, chosen)
            return named
        weights: Any = tree_flatten(self._model.parameters())
        return backend.default_dtype(any(weight.dtype == mx.float16 for _, weight in weights))

    def _cast(self) -> None:
        allowed = getattr(self._model, "cast_predicate", lambda _: True)

        def cast(path: str, weight: mx.array) -> mx.array:
            floating = mx.issubdtype(weight.dtype, mx.floating)
            return weight.astype(self.dtype) if floating and allowed(path) else weight

        self._model.update(tree_map_with_path(cast, self._model.parameters()))
