"""Loads a model with mlx-lm, and turns it into a network that takes packed tokens."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.utils import load_model

from stepfuse.config.errors import ModelError
from stepfuse.runtime.cpu.linear import pack_layers
from stepfuse.runtime.models import seam
from stepfuse.runtime.models.fused import FusedNetwork, can_fuse

PROBE_TOKENS = (11, 23, 5, 42, 17, 8)


class Model:
    """A model's shape and its stock logits for `PROBE_TOKENS`. Its weights are not loaded yet."""

    def __init__(self, folder: Path, dtype: str) -> None:
        try:
            self._model, config = load_model(folder, lazy=True)
        except Exception as error:
            reason = " ".join(str(error).split())[:300] or type(error).__name__
            raise ModelError(f"mlx-lm can't load {folder}: {reason}") from error
        self.kind: str = config["model_type"]
        self.dtype = self._compute_type(dtype)
        text = config.get("text_config") or config
        names = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
        self.context: int = next((text[name] for name in names if text.get(name)), 4096)

        # The cast is undone before anything is evaluated, so that a packer meets the stored
        # weights, and a wider copy of the whole model never exists.
        stored = self._model.parameters()
        self._cast()
        try:
            self.survey = seam.survey(self._model)
        except ModelError as error:
            raise ModelError(f"{self.kind} models can't be served: {error}") from error
        self.probe_logits: mx.array = self._model(mx.array([PROBE_TOKENS]))[0].astype(mx.float32)
        self._model.update(stored)
        mx.eval(self.probe_logits)

    def network(self, cuda_kernels: bool) -> seam.Network:
        """Load the weights. This can be done once."""
        model = self._model
        try:
            if can_fuse(model):
                return FusedNetwork(model, self.dtype, cuda_kernels)
            unused = {id(layer) for layer in pack_layers(model, self.dtype)}
            self._cast()
            for module in model.modules():
                skipped = ("weight", "scales", "biases") if id(module) in unused else ()
                mx.eval(
                    [v for k, v in module.items() if isinstance(v, mx.array) and k not in skipped]
                )
            return seam.StockNetwork(model)
        finally:
            del self._model

    def _compute_type(self, chosen: str) -> mx.Dtype:
        if chosen != "auto":
            named: mx.Dtype = getattr(mx, chosen)
            return named
        if mx.default_device() == mx.cpu:
            return mx.float32
        weights: Any = tree_flatten(self._model.parameters())
        half = any(weight.dtype == mx.float16 for _, weight in weights)
        return mx.float16 if half else mx.bfloat16

    def _cast(self) -> None:
        allowed = getattr(self._model, "cast_predicate", lambda _: True)

        def cast(path: str, weight: mx.array) -> mx.array:
            floating = mx.issubdtype(weight.dtype, mx.floating)
            return weight.astype(self.dtype) if floating and allowed(path) else weight

        self._model.update(tree_map_with_path(cast, self._model.parameters()))
