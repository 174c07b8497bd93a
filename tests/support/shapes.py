"""Values that make mlx-lm's architectures tiny, by the name of the config's field."""


def each(value, names):
    return dict.fromkeys(names.split(), value)


ALTERNATING = ["sliding_attention", "full_attention"] * 2
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
YARN = {"type": "yarn", "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}

# Set wherever an architecture has the field.
OPTIONAL = {
    **each(64, "hidden_size n_embd d_model model_dim hidden_dim block_dim dim_model_base"),
    **each(64, "intermediate_size ffn_hidden_size mlp_hidden_size n_inner intermediate_size_mlp"),
    **each(64, "ff_intermediate_size dense_intermediate_size block_ff_dim mamba_d_ssm"),
    **each(32, "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size"),
    **each(32, "shared_intermediate_size moe_shared_expert_intermediate_size share_expert_dim"),
    **each(32, "moe_hidden_size kv_lora_rank q_lora_rank o_lora_rank"),
    **each(4, "num_hidden_layers n_layer n_layers num_layers num_transformer_layers"),
    **each(4, "num_attention_heads n_head n_heads num_heads swa_num_attention_heads"),
    **each(2, "num_key_value_heads n_kv_heads num_kv_heads swa_num_key_value_heads"),
    **each(16, "head_dim v_head_dim qk_nope_head_dim swa_head_dim swa_v_head_dim kv_channels"),
    **each(16, "hidden_size_per_head global_head_dim index_head_dim mamba_d_head mamba_head_dim"),
    **each(16, "hidden_size_per_layer_input"),
    **each(8, "qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state"),
    **each(32, "linear_key_head_dim linear_value_head_dim"),
    **each(2, "linear_num_key_heads linear_num_value_heads index_n_heads num_attention_groups"),
    **each(4, "mamba_num_heads mamba_n_heads"),
    **each(500, "vocab_size num_vocab embedding_size vocab_size_per_layer_input"),
    **each(4, "num_experts n_routed_experts num_local_experts moe_num_experts"),
    **each(2, "num_experts_per_tok num_experts_per_token moe_topk moe_k moe_top_k"),
    **each(12, "sliding_window sliding_window_size attention_window_size window_size"),
    **each(12, "loop_window_size attention_chunk_size"),
    **each(1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers"),
    **each(2, "layer_group_size full_attention_interval"),
}

# Set only where the field has no default.
REQUIRED = {
    **each(1e-5, "rms_norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps"),
    **each(1e-5, "post_norm_eps"),
    **each(2048, "max_position_embeddings n_ctx n_positions block_size model_max_length"),
    **each(10000.0, "rope_theta swa_rope_theta rope_local_base_freq rotary_emb_base"),
    **each(4, "conv_kernel conv1d_width linear_conv_kernel_dim mamba_d_conv time_step_rank"),
    **each(8, "a_low_rank_dim decay_low_rank_dim gate_low_rank_dim v_low_rank_dim laurel_rank"),
    **each(2, "attn_layer_period expert_layer_period mamba_expand altup_num_inputs conv_window"),
    **each(2, "interleave_moe_layer_step dense_attention_every_n_layers zero_expert_num"),
    **each(2, "cla_share_factor conv_L_cache"),
    **each(1, "attn_layer_offset expert_layer_offset decoder_sparse_step moe_layer_freq"),
    **each(1, "n_shared_experts num_shared_experts num_shared_expert group_norm_size"),
    **each(0, "altup_active_idx num_kv_reuse_layers num_kv_shared_layers"),
    **each(8, "block_multiple_of ffn_dim_divisor"),
    **each(1.0, "embedding_multiplier logits_scaling residual_multiplier routed_scaling_factor"),
    **each(1.0, "scale_depth scale_emb output_multiplier block_ffn_dim_multiplier"),
    **each(0.5, "attention_multiplier partial_rotary_factor rotary_pct"),
    **each(30.0, "final_logit_softcapping logits_soft_cap gegelu_limit altup_coef_clip"),
    **each(False, "attention_bias mlp_bias conv_bias use_bias mamba_proj_bias post_norm"),
    **each(False, "tie_word_embeddings block_auto_adjust_ff_dim use_cla use_mixed_mlp_moe"),
    **each(False, "add_full_attention_sink_bias"),
    **each(True, "norm_topk_prob use_conv_bias use_qk_norm qk_norm use_qkv_bias use_expert_bias"),
    **each(True, "mla_scale_kv_lora mla_scale_q_lora altup_correct_scale linear_allow_neg_eigval"),
    **each(True, "add_swa_attention_sink_bias"),
    **each(None, "rope_scaling"),
    "layer_types": ALTERNATING,
    "rope_parameters": ROPE,
    "mlp_only_layers": [],
    "index_topk": 8,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "time_step_limit": [0.001, 100.0],
    "zero_expert_type": "identity",
}

# Architectures that wrap a text model, with the class of its config.
NESTED = {
    **each("llama", "mistral3 pixtral"),
    **each("qwen3_5.TextModelArgs", "qwen3_5 qwen3_5_moe"),
    **each("deepseek_v3", "kimi_k25"),
    "gemma3": "gemma3_text",
    "gemma3n": "gemma3n.TextConfig",
    "gemma4": "gemma4_text",
    **{name: f"{name}.TextArgs" for name in ("kimi_k3", "minimax_m3_vl", "muse_spark")},
    "kimi_vl": "kimi_vl.TextArgs",
    "lfm2-vl": "lfm2",
    "llama4": "llama4.TextArgs",
    "qwen2_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}

_SHARED_KV = {
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 2,
    "layer_types": [*ALTERNATING, *ALTERNATING[:2]],
}
SPECIAL = {
    "baichuan_m1": {"sliding_window_layers": [0, 2]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"rope_scaling": YARN, "n_shared_experts": 1},
    "deepseek_v3": {"n_shared_experts": 1},
    "falcon_h1": each(1.0, "lm_head_multiplier embedding_multiplier attention_out_multiplier"),
    "hunyuan": {"rope_scaling": {"alpha": 10.0, "factor": 1.0, "type": "dynamic"}},
    "llama4": {"num_experts_per_tok": 1},
    "mellum": {"rope_parameters": dict.fromkeys(ALTERNATING, ROPE)},
    "minicpm3": {
        "num_key_value_heads": 4,
        "rope_scaling": {"short_factor": 1.0, "long_factor": 1.0},
    },
    **each({"rope_parameters": ROPE | YARN | {"llama_4_scaling_beta": 0.1}}, "ministral3 mistral4"),
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True] * 2},
    "gear": {
        "layer_types": ["conv_mixer", *ALTERNATING[:2], "conv_mixer"],
        "attn_logit_softcapping": 5.0,
    },
    "gemma3_text": {"sliding_window_pattern": 2},
    "gemma3n": {"activation_sparsity_pattern": [0.5, *[0] * 5]} | _SHARED_KV,
    "gemma4_text": _SHARED_KV,
    "gpt_bigcode": {"num_key_value_heads": 1},
    **each({"num_key_value_heads": 4}, "gpt2 gpt_neox gptj qwen"),
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "mamba_d_conv": 4},
    **each(
        {
            "linear_attn_config": {
                "num_heads": 2,
                "head_dim": 32,
                "kda_layers": [1, 3],
                "short_conv_kernel_size": 4,
            }
        },
        "kimi_linear kimi_k3",
    ),
    **each({"layer_types": ["conv", "full_attention"] * 2}, "lfm2 lfm2_moe"),
    "llama4_text": {"no_rope_layers": [1, 0] * 2},
    "longcat_flash": {"attention_method": "MLA"},
    "longcat_flash_ngram": {"ngram_vocab_size_ratio": 2},
    "mimo_v2_flash": {"hybrid_layer_pattern": [0, 1] * 2, "moe_layer_freq": [0, 1] * 2},
    "minimax_m3_vl": {"sparse_attention_freq": [0, 1] * 2, "index_block_size": 4}
    | each(2, "index_topk_blocks index_local_blocks"),
    "muse_spark": {"layer_rope_theta": [10000.0] * 4},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron_h": {"hybrid_override_pattern": ["M", "*", "-", "M"]},
    "olmo_hybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "openelm": {"ffn_multipliers": [1] * 4, "num_query_heads": [4] * 4, "num_kv_heads": [2] * 4},
    "phi3small": {"vocab_size": 100352},  # it masks fixed ids
    "nemotron-nas": {
        "block_configs": [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1}}] * 4
    },
    "plamo": {"n_shared_head": 2},
    "qwen2_vl": {"tie_word_embeddings": True},
    "qwen3": {"rope_theta": 10000.0},
    "spark2_5": {"rope_parameters": dict.fromkeys(ALTERNATING, ROPE)},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}
