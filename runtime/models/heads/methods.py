"""Tells draft models and the kinds of draft head apart by their files. No MLX here."""

import re
from pathlib import Path
from typing import Any

import safetensors

from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.config.settings import DraftMethod
from stepfuse.runtime.models.files import load_failure, read_json

NAMES = {
    "model": "a language model",
    "mtp": "an MTP head",
    "eagle3": "an EAGLE-3 head",
    "dflash": "a DFlash head",
}
_OTHER_HEAD = re.compile(r"(?i)eagle|dflash|dspark|medusa|speculator")


def method_for(folder: Path, asked: DraftMethod) -> DraftMethod:
    """Returns how a folder is to draft. A whole checkpoint may lend its MTP head."""
    found = _method_of(folder)
    if asked in ("auto", found) or (asked, found) == ("mtp", "model"):
        return found if asked == "auto" else asked
    raise ConfigError(
        f'composition.draft.method is "{asked}", and {folder} holds {NAMES[found]}: '
        f'set it to "{found}" or "auto"'
    )


def refuse_head_as_model(folder: Path, name: str) -> None:
    if not any(folder.glob("*token*")) and (method := _method_of(folder)) != "model":
        raise ModelError(
            f"{name} holds {NAMES[method]}: name the model that it was trained for as the model, "
            "and this as composition.draft.model"
        )


def is_assistant(config: dict[str, Any]) -> bool:
    return bool(re.fullmatch(r"gemma4\w*_assistant", str(config.get("model_type"))))


def declares_mtp(config: dict[str, Any]) -> bool:
    text = config.get("text_config") or config
    counts = text.get("mtp_num_hidden_layers"), text.get("num_nextn_predict_layers")
    return any(counts) or str(config.get("model_type")).startswith(("qwen3_5", "qwen3_next"))


def weight_files(folder: Path) -> list[Path]:
    """Some conversions put the MTP head in a file of its own."""
    return sorted([*folder.glob("model*.safetensors"), *folder.glob("mtp*.safetensors")])


def outline(file: Path) -> tuple[list[str], str]:
    """Returns the names of a file's tensors, and the format that it states: "pt", "mlx" or none."""
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            return stored.keys(), (stored.metadata() or {}).get("format", "")
    except (OSError, safetensors.SafetensorError) as error:
        raise load_failure(f"{file} is damaged or incomplete; fetch it again", error) from None


def _method_of(folder: Path) -> DraftMethod:
    config = read_json(folder / "config.json")
    names = [name for file in weight_files(folder) for name in outline(file)[0]]
    kind, classes = config.get("speculators_model_type"), str(config.get("architectures"))
    has_eagle_layer = any(
        re.match(r"(model\.)?(midlayer|layers\.0)\.hidden_norm", n) for n in names
    )
    if kind == "eagle3" or (not kind and (has_eagle_layer or "Eagle3" in classes)):
        return "eagle3"
    if not kind and "dflash_config" in config and not re.search("DFlash2|DSpark", classes):
        return "dflash"
    is_split = str(config.get("model_type")).endswith("_mtp") or "NextN" in classes
    is_older_eagle = "fc.weight" in names and not is_split
    if kind or is_older_eagle or _OTHER_HEAD.search(classes):
        raise ModelError(
            f"{folder} holds a head of an unknown kind or layout ({kind or classes}): use an MTP "
            "head, an EAGLE-3 head, or a DFlash head that has dflash_config in its config.json"
        )
    is_alone = bool(names) and all("mtp." in name for name in names)
    return "mtp" if is_assistant(config) or is_split or is_alone else "model"
