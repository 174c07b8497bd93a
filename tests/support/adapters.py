"""Seeded LoRA adapters in both formats, and the merged models that they stand for."""

import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.utils import load_model


def write_adapter(folder, base, seed, targets=("_proj",), peft=False, **config):
    """Returns the adapter's folder and that of the merged model, which is in float32."""
    model, own = load_model(base)
    random, tensors, merged = np.random.default_rng(seed), {}, {}
    for name, layer in model.named_modules():
        if not (isinstance(layer, nn.Linear | nn.QuantizedLinear) and name.endswith(targets)):
            continue
        weight = layer.weight
        if "scales" in layer:
            weight = mx.dequantize(weight, layer.scales, layer.biases, layer.group_size, layer.bits)
        rank = config.get("rank_pattern", {}).get(name.rpartition(".")[2], 4)
        down, up = (
            mx.array(random.normal(0, 0.1, s))
            for s in ((rank, weight.shape[1]), (len(weight), rank))
        )
        alpha = config.get("alpha_pattern", {}).get(name.rpartition(".")[2], 8)
        scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
        merged[name] = nn.Linear(1, 1, bias=False)
        merged[name].weight = weight + scale * up @ down
        if peft:
            prefix = f"base_model.model.{name}.lora_"
            tensors |= {f"{prefix}A.weight": down, f"{prefix}B.weight": up}
        else:
            tensors |= {f"{name}.lora_a": down.T, f"{name}.lora_b": up.T}
    (adapter := folder / "adapter").mkdir(parents=True)
    mx.save_safetensors(str(adapter / f"adapter{'_model' if peft else 's'}.safetensors"), tensors)
    stored = (
        {"peft_type": "LORA", "r": 4, "lora_alpha": 8}
        if peft
        else {"lora_parameters": {"scale": 2}}
    )
    (adapter / "adapter_config.json").write_text(json.dumps(stored | config))
    for name, layer in merged.items():
        parent, _, leaf = name.rpartition(".")
        dict(model.named_modules())[parent][leaf] = layer
    shutil.copytree(base, folder / "merged")
    model.save_weights(str(folder / "merged" / "model.safetensors"))
    (folder / "merged" / "config.json").write_text(json.dumps(own))
    return adapter, folder / "merged"
