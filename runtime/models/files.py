"""Finds a model's files, in a folder or on the hub, and reads what needs no MLX."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, Literal, overload

import msgspec

from stepfuse.config.errors import ConfigError, ModelError, explain
from stepfuse.runtime.models import formats, hub


class _Outline(msgspec.Struct):
    """What is read of a config.json before mlx-lm sees it."""

    model_type: str = ""
    text_config: dict[str, Any] | None = None
    vision_config: dict[str, Any] | None = None


Context = Literal["causal", "blocks", "whole"]
"""What a model's tokens see: those before, those up to their block's end, or the whole text."""


def locate(model_id: str, with_code: bool = False, revision: str | None = None) -> Path:
    """The folder that a model's weights, tokenizer and image processor are all read from."""
    if formats.names_gguf(model_id):
        raise ModelError(formats.gguf_refusal(model_id))
    folder = Path(model_id).expanduser()
    if on_hub := not folder.exists():
        if model_id.startswith(("/", ".", "~")) or model_id.count("/") > 1:
            raise ModelError(f"model folder {model_id} doesn't exist")
        folder = hub.download(model_id, with_code, revision)
    elif not folder.is_dir():
        raise ModelError(f"{model_id} is a file: name the folder that has the model's config.json")
    elif revision is not None:
        raise ConfigError(
            f"model.revision is for a model on the hub, and {model_id} is a folder; unset it"
        )
    if not ((folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))):
        names, original = hub.listing(model_id, revision) if on_hub else ([], None)
        names += [path.name for path in folder.glob("*") if path.is_file()]
        raise ModelError(formats.refusal(model_id, names, original))
    try:
        msgspec.convert(read_json(folder / "config.json"), _Outline)
    except msgspec.ValidationError as error:
        raise ModelError(f"{folder / 'config.json'}: {': '.join(explain(error))}") from None
    return folder


def locate_configs(model_id: str, revision: str | None) -> Path:
    """As `locate`, but a model on the hub need not have its weights yet."""
    if Path(model_id).expanduser().exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model_id):
        return locate(model_id, revision=revision)
    return hub.download(model_id, False, revision, with_weights=False)


@overload
def read_json(file: Path) -> dict[str, Any]: ...
@overload
def read_json(file: Path, kind: type) -> Any: ...
def read_json(file: Path, kind: type = dict) -> Any:
    """A model's JSON file, or nothing if it is absent. `kind` is `dict` or `list`."""
    try:
        content = json.loads(file.read_bytes()) if file.exists() else kind()
    except (OSError, ValueError) as error:
        raise ModelError(f"can't read {file}: {error}") from None
    if not isinstance(content, kind):
        raise ModelError(f"{file} doesn't hold a JSON {'object' if kind is dict else 'array'}")
    return content


def load_failure(what: str, error: Exception) -> ModelError:
    reason = " ".join(str(error).split())
    if re.match(r"cu\w+\(.*\) failed", reason):  # a CUDA call, so no file is to blame
        what = "the GPU failed during the load"
    if "trust_remote_code" in reason:
        reason = "it has code of its own, which runs only with model.trust_remote_code"
    return ModelError(f"{what}: {reason[:300] or type(error).__name__}")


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
