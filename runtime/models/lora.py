"""Reads LoRA adapters in mlx-lm's and PEFT's formats, as plain arrays. No MLX here."""

import hashlib
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.runtime.models.files import read_json

_FILES = {"adapters.safetensors": False, "adapter_model.safetensors": True}
_TENSOR = re.compile(r"(.+)\.lora_(?:([ab])|([AB])(?:\.\w+)?\.weight)")
_WRAPPERS = {"base_model", "model", "language_model", "text_model"}
# PEFT's options that change what the tensors mean.
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "lora_bias")
_TYPES = {"F32": "<f4", "F16": "<f2", "F64": "<f8", "BF16": "<u2"}


class Lora(NamedTuple):
    hash: str
    """Of its content, whatever the format."""
    sites: dict[str, tuple[np.ndarray, np.ndarray]]
    """For each layer that it changes, `[rank, in]` and, with the scale in it, `[out, rank]`."""


def site_name(module: str) -> str:
    """The same for a layer whichever library or wrapper named it."""
    return ".".join(part for part in module.split(".") if part not in _WRAPPERS)


def read_lora(name: str, folder: Path, shapes: dict[str, tuple[int, int]]) -> Lora:
    """`shapes` has the inputs and outputs of each layer that the model lets an adapter change."""
    with _faults_of(name):
        sites = _sites(folder, shapes)
    digest = hashlib.sha256()
    for site, (down, up) in sorted(sites.items()):
        digest.update(site.encode() + down.tobytes() + up.tobytes())
    return Lora(digest.hexdigest()[:32], sites)


def check_lora(name: str, folder: Path) -> None:
    """Refuses a folder that holds no LoRA adapter for any model. It reads no tensor."""
    with _faults_of(name), safetensors.safe_open(_files(folder)[0], "numpy"):
        pass


@contextmanager
def _faults_of(name: str) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        ValueError,
        TypeError,
        re.error,
        ModelError,
        safetensors.SafetensorError,
    ) as error:
        raise ConfigError(f"adapters.{name}: {error}") from None


def _files(folder: Path) -> tuple[Path, dict[str, Any]]:
    """The file of tensors, and the adapter's config."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    if not (file := next((folder / name for name in _FILES if (folder / name).is_file()), None)):
        if pickled := next(
            (p for p in folder.glob("adapter*") if p.suffix in (".bin", ".pt", ".npz")), None
        ):
            raise ValueError(f"{pickled} may be pickled, and isn't read; save it as safetensors")
        raise ValueError(f"{folder} has no {' or '.join(_FILES)}")
    if not (config := read_json(folder / "adapter_config.json")):
        raise ValueError(f"{folder} has no adapter_config.json, which holds the scale")
    _refuse_variants(config)
    return file, config


def _sites(
    folder: Path, shapes: dict[str, tuple[int, int]]
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    file, config = _files(folder)
    halves: dict[str, dict[str, np.ndarray]] = {}
    for key, tensor in sorted(safetensors.deserialize(file.read_bytes()), key=lambda pair: pair[0]):
        found = _TENSOR.fullmatch(key)
        if not found or site_name(found[1]) not in shapes:
            raise ValueError(f"the tensor {key} is not LoRA for a linear layer inside this model")
        values = _values(key, tensor)
        halves.setdefault(found[1], {})[(found[2] or found[3]).lower()] = (
            values.T if found[2] else values
        )
    if not halves:
        raise ValueError(f"{file} has no tensors")
    sites = {}
    for module, own in halves.items():
        if len(own) != 2:
            raise ValueError(f"{module} has only one of its two LoRA tensors")
        down, up, (inputs, outputs) = own["a"], own["b"], shapes[site_name(module)]
        if (down.shape, up.shape) != ((len(down), inputs), (outputs, len(down))) or not len(down):
            raise ValueError(
                f"{module} is {down.shape[-1]} to {len(up)} wide at rank {len(down)}, and the "
                f"model's is {inputs} to {outputs}: it was made for another base model"
            )
        scale = _peft_scale(config, module, len(down)) if _FILES[file.name] else _mlx_scale(config)
        sites[site_name(module)] = (
            np.ascontiguousarray(down),
            np.ascontiguousarray(up * np.float32(scale)),
        )
    return sites


def _refuse_variants(config: dict[str, Any]) -> None:
    kind = str(config.get("peft_type") or config.get("fine_tune_type") or "lora")
    if kind.lower() != "lora":
        raise ValueError(f"{'DoRA' if kind == 'dora' else kind} is not supported, only LoRA")
    for option in _VARIANTS:
        if config.get(option):
            raise ValueError(f"{option}{' (DoRA)' * (option == 'use_dora')} is not supported")
    if (
        str(start := config.get("init_lora_weights"))
        .lower()
        .startswith(("pissa", "olora", "corda"))
    ):
        raise ValueError(
            f"init_lora_weights {start} changes the base model; convert it to plain LoRA"
        )


def _values(key: str, tensor: dict[str, Any]) -> np.ndarray:
    if tensor["dtype"] not in _TYPES or len(tensor["shape"]) != 2:
        raise ValueError(f"the tensor {key} is not a matrix of floating-point numbers")
    values: np.ndarray = np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]]).reshape(
        tensor["shape"]
    )
    if tensor["dtype"] == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if not np.isfinite(values).all():
        raise ValueError(f"the tensor {key} has values that aren't finite")
    return values.astype(np.float32)


def _mlx_scale(config: dict[str, Any]) -> float:
    parameters = config.get("lora_parameters")
    if not isinstance(parameters, dict) or "scale" not in parameters:
        raise ValueError("adapter_config.json has no lora_parameters.scale")
    return float(parameters["scale"])


def _peft_scale(config: dict[str, Any], module: str, rank: int) -> float:
    """The rank is the tensors' own, which is what `r` and `rank_pattern` describe."""
    name, patterns = (
        module.removeprefix("base_model.model."),
        dict(config.get("alpha_pattern") or {}),
    )
    matching = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name))
    if (alpha := next(matching, config.get("lora_alpha"))) is None:
        raise ValueError("adapter_config.json has no lora_alpha")
    return float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)
