"""Finds from a model's files whether it embeds or reranks, and how. No MLX here.

The files are read as sentence-transformers reads them.
"""

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from stepfuse.config.errors import ModelError, explain
from stepfuse.config.log import log
from stepfuse.runtime.models.files import read_json

T = TypeVar("T")
Kind = Literal["generation", "embedding", "rerank"]
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert", "modernbert")
# In the order that their vectors are joined.
_MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_STAGES = ("Dense", "LayerNorm", "Normalize")


class _Module(Struct):
    path: str
    type: str


class _Pooling(Struct):
    pooling_mode: Mode | list[Mode] = []
    include_prompt: bool = True


class _Transformer(Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False


class _Overall(Struct):
    model_type: str = ""
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class _Labels(Struct):
    id2label: dict[str, Any] | None = None
    num_labels: int = 2


class Answers(Struct):
    """The score is the logit of the first token, less that of the second."""

    true_token_id: int
    false_token_id: int | None = None


class PoolingSpec(Struct, frozen=True, kw_only=True):
    kind: Literal["embedding", "rerank"]
    is_encoder: bool
    modes: tuple[Mode, ...]
    head: Literal["classifier"] | Answers | None = None
    """What turns the pooled state into a score, from the model's own weights."""
    stages: tuple[tuple[str, Path], ...] = ()
    """The modules that follow, each by its class and its folder."""
    activation: str = "Identity"
    """Of a score, by its class in torch."""
    include_prompt: bool = True
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    max_tokens: int | None = None
    lower_case: bool = False

    @property
    def normalises(self) -> bool:
        return bool(self.stages) and self.stages[-1][0] == "Normalize"


def pooling_spec(folder: Path, model_id: str) -> PoolingSpec | None:
    """Returns None for a model that only generates."""
    config = read_json(folder / "config.json")
    modules = {
        at: (module.type.rpartition(".")[2], folder / module.path)
        for at, module in enumerate(_read(folder / "modules.json", list[_Module], []))
    }
    folders, overall = dict(modules.values()), _overall(folder)
    is_encoder, architecture = config.get("model_type") in ENCODERS, _architecture(config)
    found: dict[str, Any] = {"kind": "rerank", "modes": ("lasttoken",)}
    if "Pooling" in folders:
        found = _pooling(folders["Pooling"] / "config.json", is_encoder)
        found["kind"] = "rerank" if overall.model_type == "CrossEncoder" else "embedding"
    elif "LogitScore" in folders:
        found["head"] = _read(folders["LogitScore"] / "config.json", Answers, {})
    elif architecture.endswith("ForSequenceClassification"):
        found["head"] = _classifier(_read(folder / "config.json", _Labels, {}))
        found |= {"modes": (config.get("classifier_pooling", "cls"),)} if is_encoder else {}
    elif config.get("model_type") == "qwen3" and "rerank" in Path(model_id).name.lower():
        found["head"] = _yes_and_no(folder)  # nothing else marks Qwen3-Reranker's first release
    elif is_encoder and (config["model_type"] != "modernbert" or architecture == "ModernBertModel"):
        found = {"kind": "embedding", "modes": ("mean",)}
    else:
        return None
    for name, _ in modules.values():
        if name not in ("Transformer", "Pooling", "LogitScore", *_STAGES):
            raise ModelError(f"{folder / 'modules.json'}: the module {name} is not supported")
    if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
        raise ModelError(
            f"a {config.get('model_type')} model that attends both ways can't be served"
        )
    own = _read(folder / "sentence_bert_config.json", _Transformer, {})
    prompts = {"query": "", "document": ""} | {k: v or "" for k, v in overall.prompts.items()}
    return PoolingSpec(
        **found,
        is_encoder=is_encoder,
        stages=tuple(module for module in modules.values() if module[0] in _STAGES),
        activation=_activation(config, overall) if found["kind"] == "rerank" else "Identity",
        prompts=prompts,
        default_prompt=prompts.get(overall.default_prompt_name or "", ""),
        max_tokens=own.max_seq_length,
        lower_case=own.do_lower_case,
    )


def _read(file: Path, kind: type[T], absent: Any) -> T:
    try:
        return msgspec.convert(read_json(file, type(absent)) or absent, kind)
    except msgspec.ValidationError as error:
        raise ModelError(f"{file}: {': '.join(explain(error))}") from None


def _overall(folder: Path) -> _Overall:
    return _read(folder / "config_sentence_transformers.json", _Overall, {})


def _architecture(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _pooling(file: Path, is_encoder: bool) -> dict[str, Any]:
    if not file.exists():  # mlx_lm.convert copies no folders
        if is_encoder:
            raise ModelError(f"{file} is missing: copy that folder from the original model")
        log.warning(f"{file} is missing, so a text's vector is that of its last token")
        return {"modes": ("lasttoken",)}
    stated, flags = _read(file, _Pooling, {}), read_json(file)
    modes = [stated.pooling_mode] if isinstance(stated.pooling_mode, str) else stated.pooling_mode
    modes = modes or [mode for flag, mode in _MODE_FLAGS.items() if flags.get(flag)]
    return {"modes": tuple(modes) or ("mean",), "include_prompt": stated.include_prompt}


def _classifier(stated: _Labels) -> str:
    if (labels := len(stated.id2label or ()) or stated.num_labels) != 1:
        raise ModelError(f"this model sorts texts into {labels} classes; a reranker has one score")
    return "classifier"


def _yes_and_no(folder: Path) -> Answers:
    vocabulary = read_json(folder / "tokenizer.json").get("model", {}).get("vocab", {})
    if not {"yes", "no"} <= {*vocabulary}:
        raise ModelError(f"{folder / 'tokenizer.json'} lacks a reranker's tokens, yes and no")
    return Answers(vocabulary["yes"], vocabulary["no"])


def _activation(config: dict[str, Any], overall: _Overall) -> str:
    stated = (
        overall.activation_fn
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return str(stated or "Sigmoid").rpartition(".")[2]
