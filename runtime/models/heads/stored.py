"""A draft head as its files have it, checked against its target, with no weight read yet."""

from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import infer_quant_config

from stepfuse.config.errors import ModelError
from stepfuse.config.long_work import off_thread
from stepfuse.config.settings import DraftMethod
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.cache.spec import PooledSpec
from stepfuse.runtime.models import reading
from stepfuse.runtime.models.files import fingerprint, load_failure, read_json
from stepfuse.runtime.models.heads.assistant import AssistantModule
from stepfuse.runtime.models.heads.base import HeadModule, HeadNetwork, HeadSpec, Target
from stepfuse.runtime.models.heads.dflash import DFlashModule
from stepfuse.runtime.models.heads.eagle import EagleModule, eagle_tensors
from stepfuse.runtime.models.heads.methods import is_assistant, weight_files
from stepfuse.runtime.models.heads.mtp import MtpModule, mtp_tensors
from stepfuse.runtime.models.projections import Projector
from stepfuse.runtime.models.seam import LanguageModel
from stepfuse.runtime.models.stock import embedding_of
from stepfuse.runtime.models.stored import StoredModel, running_type


class StoredHead:
    def __init__(self, folder: Path, method: DraftMethod, target: StoredModel) -> None:
        """Raises a ModelError that says why it can't be used, and what would help."""
        if embedding_of(target.module) is None:
            raise ModelError(
                f"a {target.config['model_type']} model has no embed_tokens for a head to share: "
                "use a draft model"
            )
        self.folder, self.method, self.dtype = folder, method, target.dtype
        self._unread: list[mx.array] = []
        try:
            self.module, tensors = self._opened(Target(target.module, target.config["model_type"]))
            _fill(self.module, tensors)
        except ModelError:
            raise
        except KeyError as error:
            raise ModelError(f"{folder / 'config.json'} lacks {error}") from None
        except Exception as error:
            raise load_failure(f"can't load {folder}", error) from error
        self.spec: HeadSpec = self.module.spec

    def weights(self) -> dict[str, mx.array]:
        named: Any = tree_flatten(self.module.parameters())
        return dict(named)

    def type_for(self, path: str, weight: mx.array) -> mx.Dtype:
        return running_type(path, weight, self.dtype)

    def passing_bytes(self) -> int:
        return 0

    def attention(self, target: list[PooledSpec]) -> list[PooledSpec]:
        """Returns the layers of its own KV, given the target's."""
        return self.module.attention(target, self.dtype)

    def states_name(self) -> str:
        """Heads with equal names read the same hidden states. Stored prefixes carry it."""
        if not self.spec.layers:
            return "final"
        return off_thread(partial(fingerprint, self.folder, whole=False))

    def read(self) -> None:
        try:
            reading.read(self._unread, "loading the draft head")
        except RuntimeError as error:
            raise load_failure(f"can't read the weights in {self.folder}", error) from error

    def network(self, target: LanguageModel, backend: Backend) -> HeadNetwork:
        """This can be done once."""
        module: HeadModule = vars(self).pop("module")
        return module.network(target, Projector(self.dtype, backend))

    def _opened(self, target: Target) -> tuple[HeadModule, reading.Tensors]:
        config = read_json(self.folder / "config.json")
        if self.method == "mtp" and not is_assistant(config):
            return MtpModule(target), mtp_tensors(self.folder, target, self._load)
        tensors: reading.Tensors = {}
        for file in weight_files(self.folder):
            tensors |= self._load(file, None)
        if self.method == "eagle3":
            return EagleModule(config, tensors := eagle_tensors(tensors), target), tensors
        if self.method == "dflash":
            return DFlashModule(config, target), tensors
        if config.get("tie_word_embeddings", True):
            tensors.pop("lm_head.weight", None)
        return AssistantModule(config, target), tensors

    def _load(self, file: Path, names: list[str] | None) -> reading.Tensors:
        """Opens these tensors of a file, or all."""
        stored: Any = mx.load(str(file))
        chosen = {name: stored[name] for name in names or stored}
        self._unread += chosen.values()
        return chosen


def _fill(module: HeadModule, tensors: reading.Tensors) -> None:
    def form(path: str, layer: Any) -> Any:
        return f"{path}.scales" in tensors and infer_quant_config(path, layer, tensors)

    if any(name.endswith("weight_scale_inv") for name in tensors):
        raise ModelError("its weights are in FP8: use the head of the bfloat16 original")
    nn.quantize(module, class_predicate=form)
    wanted: Any = tree_flatten(module.parameters())
    remedy = "use the head that was trained for this model, as its makers store it"
    for name, weight in wanted:
        if name not in tensors:
            raise ModelError(f"it lacks the tensor {name}: {remedy}")
        if tensors[name].shape != weight.shape:
            shapes = f"{list(tensors[name].shape)}, where {list(weight.shape)} would fit"
            raise ModelError(f"its {name} is {shapes}: {remedy}")
    if unknown := sorted(tensors.keys() - dict(wanted).keys()):
        raise ModelError(f"it has the unknown tensor {unknown[0]}: {remedy}")
    module.load_weights(list(tensors.items()))
    module.eval()
