"""Finds a model's files, in a folder or on the hub, and reads what needs no MLX."""

import hashlib
import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from stepfuse.config.errors import ModelError, explain
from stepfuse.config.log import log

_FILES = ["*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]


class _Outline(msgspec.Struct):
    """What is read of a config.json before mlx-lm sees it."""

    model_type: str = ""
    text_config: dict[str, Any] | None = None
    vision_config: dict[str, Any] | None = None


Context = Literal["causal", "blocks", "whole"]
"""What a model's tokens see: those before, those up to their block's end, or the whole text."""


def locate(model_id: str, with_code: bool = False) -> Path:
    folder = Path(model_id).expanduser()
    if not folder.exists():
        if model_id.startswith(("/", ".", "~")) or model_id.count("/") > 1:
            raise ModelError(f"model folder {model_id} doesn't exist")
        folder = _download(model_id, with_code)
    if not (folder / "config.json").is_file():
        raise ModelError(f"{model_id} is not a model folder: it has no config.json")
    if not any(folder.glob("model*.safetensors")):
        raise ModelError(f"{model_id} has no model*.safetensors; convert it with mlx_lm.convert")
    try:
        msgspec.convert(read_json(folder / "config.json"), _Outline)
    except msgspec.ValidationError as error:
        raise ModelError(f"{folder / 'config.json'}: {': '.join(explain(error))}") from None
    return folder


def read_json(file: Path) -> dict[str, Any]:
    """A model's JSON file, or nothing if it is absent."""
    try:
        content = json.loads(file.read_bytes()) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise ModelError(f"can't read {file}: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{file} doesn't hold a JSON object")
    return content


def load_failure(what: str, error: Exception) -> ModelError:
    reason = " ".join(str(error).split())
    if "trust_remote_code" in reason:
        reason = "it has code of its own, which runs only with model.trust_remote_code"
    return ModelError(f"{what}: {reason[:300] or type(error).__name__}")


def _download(model_id: str, with_code: bool) -> Path:
    from huggingface_hub import snapshot_download

    files = [*_FILES, *["*.py"] * with_code]
    fetch = partial(snapshot_download, model_id, allow_patterns=files, ignore_patterns=["*/*"])
    with suppress(Exception):
        # A whole copy in the cache is used as it is, so a restart needs no network.
        folder = Path(fetch(local_files_only=True))
        shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
        needed = {"tokenizer_config.json", *(shards or ["model.safetensors"])}
        has_code = not with_code or any(folder.glob("*.py"))
        if has_code and all((folder / name).exists() for name in needed):
            return folder
    log.info("downloading", model=model_id)
    try:
        return Path(fetch())
    except Exception as error:  # the hub's client raises its HTTP library's errors as well
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise ModelError(
            f"{model_id} is not a folder, and the hub doesn't give it; check the name, and "
            f"HF_TOKEN if it is gated: {reason}"
        ) from None


def fingerprint(folder: Path, whole: bool) -> str:
    """A hash of a model's weights and shape. Unless `whole`, only of each tensor's first bytes."""
    digest = hashlib.sha256(json.dumps(read_json(folder / "config.json"), sort_keys=True).encode())
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            if whole:
                # The hub's cache names each large file by this same hash.
                name = path.resolve().name
                known = re.fullmatch("[0-9a-f]{64}", name)
                digest.update(
                    (name if known else hashlib.file_digest(file, "sha256").hexdigest()).encode()
                )
                continue
            size = int.from_bytes(file.read(8), "little")
            for name, tensor in sorted(json.loads(file.read(size)).items()):
                if name != "__metadata__":
                    start, end = tensor["data_offsets"]
                    file.seek(8 + size + start)
                    digest.update(name.encode() + file.read(min(end - start, 1024)))
    return digest.hexdigest()[:32]
