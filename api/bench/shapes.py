"""The sizes of real architectures, for models with random weights."""

from typing import Any

_COMMON = {"rms_norm_eps": 1e-6, "max_position_embeddings": 40960, "tie_word_embeddings": False}


def _shape(
    kind: str, layers: int, widths: tuple[int, int], heads: tuple[int, int, int], **more: Any
) -> dict[str, Any]:
    """Takes the hidden and the MLP's width, and the query heads, the KV heads and their size."""
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip((*keys, "head_dim"), (*widths, *heads), strict=True))
    return _COMMON | {"model_type": kind, "num_hidden_layers": layers} | sizes | more


def _gated_delta(key_heads: int, value_heads: int) -> dict[str, int]:
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "full_attention_interval": 4,
    }


def _bert(layers: int, width: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "bert",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "vocab_size": 30522,
    }


SHAPES = {
    # Qwen3-8B
    "dense": _shape("qwen3", 36, (4096, 12288), (32, 8, 128), vocab_size=151936, rope_theta=1e6),
    # Qwen3.5-9B
    "hybrid": _shape(
        "qwen3_5", 32, (4096, 12288), (16, 4, 256), vocab_size=248320, **_gated_delta(16, 32)
    ),
    # Qwen3-30B-A3B, with half of its layers
    "experts": _shape(
        "qwen3_moe",
        24,
        (2048, 6144),
        (32, 4, 128),
        vocab_size=151936,
        rope_theta=1e6,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        decoder_sparse_step=1,
        mlp_only_layers=[],
    ),
    # gpt-oss-20b, with half of its layers
    "sinks": _shape(
        "gpt_oss",
        12,
        (2880, 2880),
        (64, 8, 64),
        vocab_size=201088,
        rope_theta=150000,
        num_local_experts=32,
        num_experts_per_tok=4,
        sliding_window=128,
    ),
    # Gemma 3 12B
    "windows": _shape(
        "gemma3_text",
        48,
        (3840, 15360),
        (16, 8, 256),
        vocab_size=262144,
        sliding_window=1024,
        sliding_window_pattern=6,
        query_pre_attn_scalar=256,
    ),
    # Qwen3.5's layers at about 100M parameters, for a CPU
    "small-hybrid": _shape(
        "qwen3_5",
        16,
        (512, 2048),
        (4, 2, 128),
        vocab_size=49152,
        tie_word_embeddings=True,
        **_gated_delta(4, 4),
    ),
    # bge-large-en-v1.5
    "embedder": _bert(24, 1024, 16),
    # all-MiniLM-L6-v2
    "small-embedder": _bert(6, 384, 12),
}
