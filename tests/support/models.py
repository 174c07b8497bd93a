"""Tiny seeded models with real architectures, and the stock mlx-lm model as their reference."""

import json
from functools import cache

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map_with_path
from mlx_lm.utils import _get_classes, load_model
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from stepfuse.runtime.models.denoisers import denoiser_classes

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VOCABULARY = 500
MASK, EOS = 0, 2
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ lead }}{% endif %}"
)
CORPUS = [
    "The river runs down to the harbour, and the boats wait there for the morning tide.",
    'user assistant system {"name": "Ada", "age": 36, "tags": ["x", "y"], "ok": true, "no": null}',
    "Bread is baked in an oven. She walked home through the rain with a loaf under her arm.",
    "Numbers such as 12, 345 and 6789 appear in invoices, together with a total and a currency.",
] * 3

_SHAPE = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 32768,
    "rope_theta": 10000.0,
    "eos_token_id": EOS,
}
_GRANITE = {
    "hidden_size": 256,
    "attention_bias": False,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 1.5,
}
CONFIGS = {
    "llama": {"model_type": "llama", "tie_word_embeddings": False},
    "qwen2": {"model_type": "qwen2", "hidden_size": 256, "tie_word_embeddings": False},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "sliding_window": 12,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 64,
    },
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "granite": _GRANITE | {"model_type": "granite", "mlp_bias": False},
    "granite experts": _GRANITE
    | {"model_type": "granitemoe", "num_local_experts": 8, "num_experts_per_tok": 3},
    "gemma2": {"model_type": "gemma2", "query_pre_attn_scalar": 64},
    "hybrid": {
        "model_type": "qwen3_5",
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "linear_num_value_heads": 4,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
    },
    "mamba2": {
        "model_type": "granitemoehybrid",
        "hidden_size": 256,
        "layer_types": ["mamba", "attention"],
        **dict.fromkeys(("embedding_multiplier", "logits_scaling", "residual_multiplier"), 1.0),
        "attention_multiplier": 0.125,
        "attention_bias": False,
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_d_state": 32,
        "mamba_d_conv": 4,
        "mamba_n_groups": 2,
        "mamba_proj_bias": False,
        "mamba_conv_bias": True,
        "tie_word_embeddings": False,
    },
    "experts": {
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
    },
    "sinks": {
        "model_type": "gpt_oss",
        "intermediate_size": 64,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 12,
    },
    "latent": {
        "model_type": "deepseek_v3",
        "kv_lora_rank": 64,
        "q_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
    "shared layers": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 0,
    },
    "own caches": {
        "model_type": "rwkv7",
        "head_dim": 32,
        "norm_eps": 1e-5,
        **{f"{name}_low_rank_dim": 8 for name in ("a", "v", "gate", "decay")},
    },
    "short convolution": {
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 64,
        "block_ff_dim": 128,
        "block_multiple_of": 8,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
    "mamba": {
        "model_type": "mamba",
        "state_size": 8,
        "conv_kernel": 4,
        "time_step_rank": 4,
        "use_bias": False,
        "use_conv_bias": True,
    },
    "llada": {
        "model_type": "llada2_moe",
        "hidden_size": 256,
        "moe_intermediate_size": 32,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 4,
        "topk_group": 2,
        "mask_token_id": MASK,
    },
    "modernbert": {"model_type": "modernbert", "local_attention": 16, "mask_token_id": MASK},
}


@cache
def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=CONTROLS,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


@cache
def sentencepiece():
    """As Llama 2's is converted: a space marker, byte fallback, and a BOS."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=200, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    names = [*CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, list(map(tuple, model["merges"])), byte_fallback=True)
    )
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{CONTROLS[0]} $A", special_tokens=[(CONTROLS[0], 0)]
    )
    return tokenizer


def _built(config):
    if config["model_type"] == "llada2_moe":  # with the names that mlx-vlm converts to
        from mlx_vlm.models import llada2_moe

        return llada2_moe.Model(llada2_moe.ModelConfig.from_dict(config))
    finder = denoiser_classes if config["model_type"] == "modernbert" else _get_classes
    model_class, arguments = finder(config)
    return model_class(arguments.from_dict(config))


def write_model(
    folder,
    kind,
    *,
    bits=None,
    stored="float32",
    spm=False,
    template=TEMPLATE,
    generation=None,
    seed=0,
    blur=0.0,
    added=(),
    **changes,
):
    config = _SHAPE | CONFIGS[kind] | changes
    model = _built(config)
    random, blurring = np.random.default_rng(seed), np.random.default_rng(99)

    def draw(path, weight):
        # Large enough that attention is sharp and every weight matters, norms included.
        noise = random.standard_normal(weight.shape, np.float32)
        noise += blur * blurring.standard_normal(weight.shape, np.float32)  # a fair drafter
        values = 1 + noise / 4 if weight.ndim == 1 else noise * 1.5 / weight.shape[-1] ** 0.5
        if path.endswith("A_log"):  # a state should last for dozens of tokens
            values = noise / 4 - 3.5
        return mx.array(values).astype(getattr(mx, stored))

    model.update(tree_map_with_path(draw, model.parameters()))
    if bits:
        nn.quantize(model, group_size=32, bits=bits)
        config["quantization"] = {"group_size": 32, "bits": bits}
    model.save_weights(str(folder / "model.safetensors"))
    tokenizer = Tokenizer.from_str((sentencepiece() if spm else byte_level()).to_str())
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": CONTROLS[EOS]}
    files = {
        "config": config,
        "tokenizer_config": tokenizer_config | {"chat_template": template},
        "generation_config": generation or {},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@cache
def stock(folder):
    model = load_model(folder)[0]
    model.set_dtype(mx.float32)
    return model


def stock_logprobs(folder, tokens):
    """[len(tokens), vocabulary] in float64, from one uncached call of the unmodified model."""
    logits = np.array(stock(folder)(mx.array([list(tokens)]))[0], np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


@cache
def _likeliest_after(folder, tokens):
    return int(stock_logprobs(folder, tokens)[-1].argmax())


def stock_greedy(folder, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(_likeliest_after(folder, tuple(tokens)))
    return tokens[len(prompt) :]


def tokens_for(seed, count):
    return np.random.default_rng(seed).integers(3, 400, count).tolist()
