"""Downloads a model's files from the Hugging Face hub, or finds them in its cache."""

import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from stepfuse.config.errors import ModelError
from stepfuse.config.log import log
from stepfuse.config.long_work import cancellation_check

_FILES = ["*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
_FILES += ["mtp*.safetensors"]
# A draft head has no tokenizer.
_HEAD = re.compile(rb'"draft_vocab_size"|"dflash_config"|_assistant"|_mtp"')
_CODE = ["*.py", "tokenizer*.jsonl"]
# sentence-transformers keeps each module in a numbered folder, such as 1_Pooling.
_MODULE_WEIGHTS = "[0-9]*/model.safetensors"
# Other subfolders hold other formats and training states. Only further chat templates are wanted.
_NESTED = [f"[!0-9]*/*{Path(each).suffix}" for each in _FILES + _CODE if each != "*.jinja"]


def download(
    model_id: str, with_code: bool, revision: str | None, with_weights: bool = True
) -> Path:
    """Returns the folder of one commit, which doesn't exist if no file of it is wanted."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    stop_if_cancelled = cancellation_check()

    class CancellableBar(tqdm):
        def update(self, n: float | None = 1) -> None:
            stop_if_cancelled()
            super().update(n)

    fetch = partial(
        snapshot_download,
        model_id,
        revision=revision,
        allow_patterns=[*_FILES, _MODULE_WEIGHTS, *_CODE * with_code] if with_weights else "*.json",
        ignore_patterns=_NESTED,
    )
    with suppress(Exception):
        # A whole copy in the cache is used as it is, so a restart needs no network.
        if _is_whole(folder := Path(fetch(local_files_only=True)), with_code):
            return folder
    log.info("downloading", model=model_id, revision=revision or "main")
    try:
        return Path(fetch(tqdm_class=CancellableBar))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well
        names = f"the name, model.revision ({revision})" if revision else "the name"
        raise ModelError(
            f"{model_id} is not a folder, and the hub doesn't give it; check {names}, and "
            f"HF_TOKEN if it is gated: {_reason(error)}"
        ) from None


def listing(model_id: str, revision: str | None) -> tuple[list[str], str | None]:
    """A repository's file names, and the model that its card says it was made from.

    They only improve an error's message, so there are none if the hub doesn't answer.
    """
    from huggingface_hub import HfApi

    try:
        info = HfApi().model_info(model_id, revision=revision, timeout=10)
    except Exception:
        return [], None
    bases = info.card_data.get("base_model") if info.card_data else None
    base = bases[0] if isinstance(bases, list) and len(bases) == 1 else bases
    return [file.rfilename for file in info.siblings or ()], base if isinstance(base, str) else None


def missing_shards(folder: Path) -> list[str]:
    """The files that the index of weights lists and the folder lacks.

    That alone is no fault: some converted models keep the index of their original.
    """
    try:
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        return sorted(
            name for name in {*index["weight_map"].values()} if not (folder / name).exists()
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []


def _reason(error: BaseException) -> str:
    """Why a download failed, without the class names and request ids of the hub's client."""
    if str(error).startswith("Got: ") and error.__cause__:
        error = error.__cause__
    if (response := getattr(error, "response", None)) is not None:
        status = f"it answered {response.status_code} {response.reason_phrase}".strip()
        said = getattr(error, "server_message", None)
        return f"{status} ({said.splitlines()[0]})" if said else status
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def _is_whole(folder: Path, with_code: bool) -> bool:
    weights = "model.safetensors", "model.safetensors.index.json"
    return (
        (config := folder / "config.json").exists()
        and ((folder / "tokenizer_config.json").exists() or bool(_HEAD.search(config.read_bytes())))
        and any((folder / name).exists() for name in weights)
        and not missing_shards(folder)
        and (not (folder / "modules.json").exists() or _has_modules(folder))
        and (not with_code or any(folder.glob("*.py")))
    )


def _has_modules(folder: Path) -> bool:
    modules = json.loads((folder / "modules.json").read_bytes())
    needs = {"Pooling": "config.json", "LogitScore": "config.json"}
    needs |= dict.fromkeys(("Dense", "LayerNorm"), "model.safetensors")
    files = ((each["path"], needs.get(each["type"].rpartition(".")[2])) for each in modules)
    return all((folder / path / name).exists() for path, name in files if name)
