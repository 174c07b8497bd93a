"""Says what to use in place of a model in a format that isn't served, such as GGUF."""

import re
from collections.abc import Collection
from pathlib import Path

# llama.cpp and Ollama name a quantisation as `owner/model:Q4_K_M`.
_GGUF_NAME = re.compile(r"(?i).*(\.gguf|-gguf:[^/]+|:(ud-)?(i?q\d\w*|b?f16))")


def names_gguf(model_id: str) -> bool:
    """Whether this is a GGUF file, or the way that other servers name one."""
    path = Path(model_id).expanduser()
    if path.is_file():
        try:
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
        except OSError:
            return path.suffix == ".gguf"
    return not path.exists() and bool(_GGUF_NAME.fullmatch(model_id))


def gguf_refusal(model_id: str, original: str | None = None) -> str:
    """`original` is the repository that it was made from, if that is known."""
    return (
        f"{model_id} is in GGUF, llama.cpp's format, and stepfuse reads safetensors. Use "
        f"{original or 'the repository that it was made from'}, or a quantised MLX copy: "
        "mlx-community on the hub has many, and `mlx_lm.convert --hf-path "
        f"{original or 'REPOSITORY'} -q` makes one"
    )


def refusal(model_id: str, names: Collection[str], original: str | None = None) -> str:
    """Why the files with these names aren't a model. They lack its config or its weights."""
    if any(name.lower().endswith(".gguf") for name in names):
        return gguf_refusal(model_id, original)
    if "adapter_config.json" in names:
        return (
            f"{model_id} is an adapter: name {original or 'its base model'} as the model, and "
            "the adapter's folder under [adapters]"
        )
    if "config.json" not in names:
        return f"{model_id} is not a model folder: it has no config.json"
    problem = f"{model_id} has no model*.safetensors"
    if any(name.startswith("pytorch_model") for name in names):
        return (
            f"{problem}, and PyTorch's pickled weights aren't read: load it with transformers, "
            "and write it again with save_pretrained. For a draft head, use "
            'safetensors.torch.save_file(torch.load("pytorch_model.bin"), "model.safetensors")'
        )
    return f"{problem}: use a copy in the layout of transformers or of mlx_lm.convert"
