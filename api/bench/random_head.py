"""Writes a draft head of a real size and with seeded random weights, to time its rounds.

python -m stepfuse.api.bench.random_head FOLDER MODEL_FOLDER METHOD
"""

import json
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from stepfuse.runtime.models.heads.base import HeadModule, Target
from stepfuse.runtime.models.heads.dflash import DFlashModule
from stepfuse.runtime.models.heads.eagle import EagleModule
from stepfuse.runtime.models.heads.mtp import MtpModule

_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
# As in the heads that are published for Qwen3-8B.
_EAGLE_VOCABULARY, _DFLASH_LAYERS = 32000, 5


def write(folder: Path, model_folder: Path, method: str) -> None:
    """Its layers are as wide as the model's."""
    model, own = load_model(model_folder, lazy=True)
    target, text = Target(model, own["model_type"]), own.get("text_config", own)
    config = {key: text.get(key) for key in (*_SIZES, "head_dim")}
    config |= {"vocab_size": target.vocabulary, "rope_theta": 1e6, "num_hidden_layers": 1}
    mx.random.seed(0)
    head: HeadModule
    if method == "mtp":
        config, head = {"model_type": f"{target.kind}_mtp"}, MtpModule(target)
    elif method == "eagle3":
        config["architectures"] = ["LlamaForCausalLMEagle3"]
        config["draft_vocab_size"] = min(_EAGLE_VOCABULARY, target.vocabulary)
        head = EagleModule(config, {}, target)
    else:
        config |= {"num_hidden_layers": _DFLASH_LAYERS, "dflash_config": {"mask_token_id": 0}}
        head = DFlashModule(config, target)
    head.set_dtype(mx.bfloat16)
    weights: Any = tree_flatten(head.parameters())
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(weights), {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
