"""Writes a model with a real shape and seeded random weights, for timing where weights can't go.

python -m stepfuse.api.bench.random_model FOLDER TOKENIZER_FOLDER [BITS]
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import _get_classes

QWEN3_8B = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "num_hidden_layers": 36,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}


def write(folder: Path, config: dict[str, Any], tokenizer: Path, bits: int | None = None) -> None:
    """`tokenizer` is a folder with a byte-level one. Made-up words fill it to the model's size."""
    folder.mkdir(parents=True, exist_ok=True)
    mx.random.seed(0)
    model_class, arguments = _get_classes(config)
    model = model_class(arguments.from_dict(config))
    model.set_dtype(mx.bfloat16)
    if bits:
        nn.quantize(model, group_size=64, bits=bits)
        config = config | {"quantization": {"group_size": 64, "bits": bits}}
    for module in model.modules()[::-1]:
        mx.eval(
            module.parameters()
        )  # piece by piece, or every float32 original would exist at once
    model.save_weights(str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))
    spec = json.loads((tokenizer / "tokenizer.json").read_bytes())
    words = spec["model"]["vocab"]
    words |= {f"\u0120w{token}": token for token in range(len(words), config["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    shutil.copy(tokenizer / "tokenizer_config.json", folder)


if __name__ == "__main__":
    write(Path(sys.argv[1]), QWEN3_8B, Path(sys.argv[2]), *map(int, sys.argv[3:]))
