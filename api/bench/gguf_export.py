"""Writes a SmolLM2 checkpoint as a GGUF file, so that llama.cpp runs the same weights.

Weights that have 4 or 8 bits, or that are to get them, become Q4_0 or Q8_0. Others become F32.
"""

import json
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np

_TYPES = {4: gguf.GGMLQuantizationType.Q4_0, 8: gguf.GGMLQuantizationType.Q8_0}


def export(folder: Path, target: Path, bits: int) -> None:
    """Unless `bits` is 0, plain matrices are quantised to that many."""
    config, tokenizer, tokenizer_config = (
        json.loads((folder / f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    if config["model_type"] != "llama" or config["vocab_size"] != 49152:
        raise SystemExit("only SmolLM2 is converted; start llama-server yourself and give its URL")
    scheme = config.get("quantization")
    if scheme and scheme["bits"] not in _TYPES:
        raise SystemExit("only 4 and 8 bits are converted; start llama-server and give its URL")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary, controls = tokenizer["model"]["vocab"], {t["id"] for t in tokenizer["added_tokens"]}
    kinds = (gguf.TokenType.NORMAL, gguf.TokenType.CONTROL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([kinds[token in controls] for token in range(len(vocabulary))])
    writer.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    template = tokenizer_config.get("chat_template")  # a conversion moves it to a file
    writer.add_chat_template(template or (folder / "chat_template.jinja").read_text())

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in folder.glob("model*.safetensors"):
        weights: Any = mx.load(str(file))
        for name, weight in weights.items():
            stem, _, kind = name.rpartition(".")
            if kind != "weight":
                continue
            if quantised := f"{stem}.scales" in weights:
                scales, biases = weights[f"{stem}.scales"], weights[f"{stem}.biases"]
                weight = mx.dequantize(weight, scales, biases, scheme["group_size"], scheme["bits"])
            array = np.array(weight.astype(mx.float32))
            if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
                # llama.cpp rotates neighbouring pairs, where the checkpoint rotates halves.
                array = (
                    array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
                )
            size = scheme["bits"] if quantised else bits * (array.ndim == 2)
            stored = _TYPES.get(size, gguf.GGMLQuantizationType.F32)
            renamed = str(names.get_name(name, try_suffixes=[".weight"]))
            writer.add_tensor(renamed, gguf.quantize(array, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
