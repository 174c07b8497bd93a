"""Tiny seeded draft heads, stored as their makers store them, and the models that they are for.

A pair can also be built so that the head is always right. The model's logits then depend only on
the prompt's topic: one layer averages the embeddings of the tokens in `TOPICS`, and drowns out the
rest. The head can learn the topic only from the model's hidden states. Sampled text still varies,
so a draft is right only if it also has its position's noise and mask.
"""

import json
import shutil
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from support.models import VOCABULARY, _built, write_model

TOPICS = (0, 1)
TOPIC_WIDTH, LOUD = 32, 1e7
_UNTIED = {"tie_word_embeddings": False}
_EXPERTS = _UNTIED | {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_DEEPSEEK = _EXPERTS | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
    "attention_bias": False,
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-6,
}
_LATENT = _DEEPSEEK | {"num_key_value_heads": 4, "qk_rope_head_dim": 64}
_GEMMA = _UNTIED | {"sliding_window": 12, "global_head_dim": 128, "final_logit_softcapping": None}
_NEXT = {"linear_conv_kernel_dim": 4, "decoder_sparse_step": 1, "mlp_only_layers": []}
_GLM = {"use_qk_norm": True, "partial_rotary_factor": 0.5, "rope_scaling": None}


class Case(NamedTuple):
    method: str
    kind: str
    """The model's, for `write_model`, which also takes `changes`."""
    changes: dict = {}  # noqa: RUF012
    head: dict = {}  # noqa: RUF012
    """More entries for the head's config.json."""


CASES = {
    "qwen3.5": Case("mtp", "hybrid", {"mtp_num_hidden_layers": 1}),
    "qwen3.5 experts": Case("mtp", "hybrid", _QWEN_EXPERTS | {"model_type": "qwen3_5_moe"}),
    "qwen3-next": Case(
        "mtp",
        "hybrid",
        _QWEN_EXPERTS | _NEXT | {"model_type": "qwen3_next", "partial_rotary_factor": 0.25},
    ),
    "deepseek": Case("mtp", "latent", _LATENT),
    "glm": Case("mtp", "llama", _DEEPSEEK | _GLM | {"model_type": "glm4_moe"}),
    "glm lite": Case("mtp", "latent", _LATENT | {"model_type": "glm4_moe_lite"}),
    "eagle3": Case("eagle3", "llama", {"num_hidden_layers": 8}),
    "eagle3 of speculators": Case(
        "eagle3",
        "gemma2",
        {"num_hidden_layers": 3},
        {
            "speculators_model_type": "eagle3",
            "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
            "norm_before_residual": True,
            "norm_before_fc": True,
        },
    ),
    "eagle3 with a window": Case(
        "eagle3",
        "llama",
        {"num_hidden_layers": 3},
        {
            "layer_types": ["sliding_attention"],
            "sliding_window": 12,
            "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
            "norm_output": True,
        },
    ),
    "dflash for gemma": Case("dflash", "shared layers", _GEMMA, {"num_target_layers": 4}),
    "dflash": Case("dflash", "hybrid"),
    "dflash with a window": Case(
        "dflash",
        "llama",
        {"num_hidden_layers": 3},
        {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12},
    ),
    "assistant": Case("assistant", "shared layers", _GEMMA),
    "assistant with clusters": Case(
        "assistant",
        "shared layers",
        _GEMMA,
        {"use_ordered_embeddings": True, "num_centroids": 20, "centroid_intermediate_top_k": 12},
    ),
}


class Pair(NamedTuple):
    model: object
    head: object
    """The two folders. They are one if the head is inside the checkpoint."""

    @property
    def settings(self):
        if self.head == self.model:
            return {"composition.draft.method": "mtp"}
        return {"composition.draft.model": self.head}


def write_pair(folder, name, right=False, bits=None, model=None):
    """`model` is a folder to copy, in place of the case's own model."""
    case, target = CASES[name], folder / "model"
    if model:
        shutil.copytree(model, target)
    else:
        target.mkdir()
        write_model(target, case.kind, **case.changes)
    if right:
        _give_topics(target)
    if bits:
        _quantise(target, bits)
    whole = json.loads((target / "config.json").read_text())
    config = whole.get("text_config", whole)
    head_config, shapes = _LAYOUTS[case.method](case, whole)
    random = np.random.default_rng(1)
    tensors = {key: _drawn(random, key, shape) for key, shape in shapes.items()}
    if "d2t" in tensors:
        scored = np.sort(random.permutation(VOCABULARY)[: len(tensors["d2t"])])
        scored = np.arange(2, VOCABULARY) if right else scored
        tensors["d2t"] = scored - np.arange(len(scored))
        tensors["t2d"] = np.isin(np.arange(VOCABULARY), scored)
    if "masked_embedding.token_ordering" in tensors:
        tensors["masked_embedding.token_ordering"] = random.permutation(VOCABULARY)
    if right:
        tensors = _passing_the_topic_on(tensors, config["hidden_size"], _output_head(target))
        head_config |= {"draft_vocab_size": VOCABULARY - 2} if "d2t" in tensors else {}
    arrays = {key: mx.array(value) for key, value in tensors.items()}
    if not head_config:
        mx.save_safetensors(str(target / "model-mtp.safetensors"), arrays, {"format": "pt"})
        return Pair(target, target)
    (head := folder / "head").mkdir()
    mx.save_safetensors(str(head / "model.safetensors"), arrays, {"format": "pt"})
    (head / "config.json").write_text(json.dumps(head_config))
    return Pair(target, head)


def _drawn(random, name, shape):
    noise = random.standard_normal(shape, np.float32)
    if len(shape) > 1:
        return noise * 1.5 / shape[-1] ** 0.5
    return noise / 4 + (not name.startswith("mtp."))  # Qwen leaves the 1 out of its norms


def _mtp(case, config):
    """Takes the shapes of the layer from one more of the model's own kind."""
    text = config.get("text_config", config)
    width, is_qwen = text["hidden_size"], config["model_type"].startswith("qwen")
    deeper = text | {"num_hidden_layers": 2 if is_qwen else text["num_hidden_layers"] + 1}
    layer = _built(deeper | {"model_type": config["model_type"]}).layers[-1]
    shapes = {}
    for name, weight in tree_flatten(layer.parameters()):
        path, _, part = name.partition(".switch_mlp.")
        if part and config["model_type"] == "qwen3_5_moe":
            size, rows, columns = weight.shape
            kind, rows = ("down", rows) if "down" in part else ("gate_up", 2 * rows)
            shapes[f"{path}.experts.{kind}_proj"] = size, rows, columns
        elif part:
            shapes |= {f"{path}.experts.{at}.{part}": weight.shape[1:] for at in range(len(weight))}
        elif "embed_q" in name or "unembed_out" in name:
            rows = text["num_attention_heads"] * (text["qk_nope_head_dim"] + text["v_head_dim"])
            shapes["self_attn.kv_b_proj.weight"] = rows, text["kv_lora_rank"]
        else:
            shapes[name] = weight.shape
    if is_qwen:
        own = {f"layers.0.{name}": shape for name, shape in shapes.items()}
        own |= _norms(width, "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        return {}, _under("mtp.", own | {"fc.weight": (width, 2 * width)})
    shapes |= _norms(width, "enorm", "hnorm", "shared_head.norm")
    shapes |= dict.fromkeys(("embed_tokens.weight", "shared_head.head.weight"), (VOCABULARY, width))
    shapes["eh_proj.weight"] = width, 2 * width
    return {}, _under(f"model.layers.{text['num_hidden_layers']}.", shapes)


def _layer_sizes(width, layers):
    return {
        "hidden_size": width,
        "intermediate_size": 96,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "rms_norm_eps": 1e-6,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 2048,
    }


def _layer(width, attention_input):
    shapes = {f"self_attn.{name}_proj.weight": (64, attention_input) for name in "kv"}
    shapes |= {f"mlp.{name}_proj.weight": (96, width) for name in ("gate", "up")}
    shapes |= _norms(width, "input_layernorm", "post_attention_layernorm")
    return shapes | {
        "self_attn.q_proj.weight": (128, attention_input),
        "self_attn.o_proj.weight": (width, 128),
        "mlp.down_proj.weight": (width, 96),
    }


def _eagle3(case, config):
    width = config.get("text_config", config)["hidden_size"]
    sizes = _layer_sizes(width, 1) | {"model_type": "llama"}
    layer = _layer(width, 2 * width) | _norms(width, "hidden_norm")
    shapes = _norms(width, "norm") | {"fc.weight": (width, 3 * width)}
    shapes |= {"lm_head.weight": (300, width), "d2t": (300,)}
    if "speculators_model_type" not in case.head:
        own = {"architectures": ["LlamaForCausalLMEagle3"], "rope_theta": 500.0}
        return sizes | own | case.head | {"draft_vocab_size": 300}, shapes | _under(
            "midlayer.", layer
        )
    sizes["rope_parameters"] = {"rope_type": "default", "rope_theta": 500.0}
    shapes |= _norms(3 * width, "input_norm") | {"embed_tokens.weight": (VOCABULARY, width)}
    own = {"architectures": ["Eagle3Speculator"], "transformer_layer_config": sizes}
    return own | case.head | {"draft_vocab_size": 300}, shapes | _under("layers.0.", layer)


def _dflash(case, config):
    width = config.get("text_config", config)["hidden_size"]
    layer = _layer(width, width) | _norms(64, "self_attn.q_norm", "self_attn.k_norm")
    shapes = _norms(width, "norm", "hidden_norm") | {"fc.weight": (width, 2 * width)}
    own = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": 16,
        "num_target_layers": 3,
        "dflash_config": {"mask_token_id": 499, "target_layer_ids": [0, 2]},
        "rope_theta": 500.0,
        "use_sliding_window": True,
    }
    shapes |= _under("layers.0.", layer) | _under("layers.1.", layer)
    return _layer_sizes(width, 2) | own | case.head, shapes


def _assistant(case, config):
    """Its layers have fewer query heads than the model's, or with clusters more."""
    width, heads = config["hidden_size"], 6 if case.head else 2
    text = _layer_sizes(width, 2) | {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "num_attention_heads": heads,
        "num_key_value_heads": 2,
        "global_head_dim": 128,
        "sliding_window": 12,
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    shapes = _norms(width, "model.norm") | {"model.embed_tokens.weight": (VOCABULARY, width)}
    shapes |= {
        "pre_projection.weight": (width, 2 * width),
        "post_projection.weight": (width, width),
    }
    for at, size in enumerate((64, 128)):
        layer = {k: v for k, v in _layer(width, width).items() if "self_attn" not in k}
        layer |= _norms(width, "pre_feedforward_layernorm", "post_feedforward_layernorm")
        layer |= _norms(size, "self_attn.q_norm") | {"layer_scalar": (1,)}
        layer["self_attn.q_proj.weight"] = heads * size, width
        layer["self_attn.o_proj.weight"] = width, heads * size
        shapes |= _under(f"model.layers.{at}.", layer)
    if case.head:
        shapes["masked_embedding.centroids.weight"] = 20, width
        shapes["masked_embedding.token_ordering"] = (VOCABULARY,)
    own = {"model_type": "gemma4_assistant", "backbone_hidden_size": width, "text_config": text}
    return own | case.head, shapes


_LAYOUTS = {"mtp": _mtp, "eagle3": _eagle3, "dflash": _dflash, "assistant": _assistant}


def _norms(width, *names):
    return {f"{name}.weight": (width,) for name in names}


def _under(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def _give_topics(folder):
    file = str(folder / "model.safetensors")
    stored, metadata = mx.load(file, return_metadata=True)
    tensors = {name: np.array(each) for name, each in stored.items()}
    own = {name: each for name, each in tensors.items() if "vision" not in name}
    is_gemma = any("layer_scalar" in name for name in own)
    # The first layer that sees the whole text. Of Gemma's, that is the second.
    path = sorted(name for name in own if name.endswith("self_attn.o_proj.weight"))[is_gemma]
    path = path.removesuffix("self_attn.o_proj.weight")
    for name, weight in own.items():
        module = name.split(".")[-2]
        if "norm" in module or "layer_scalar" in name:
            weight[:] = LOUD if is_gemma and name.startswith(f"{path}post_attention") else 1
        elif module == "embed_tokens":
            weight[len(TOPICS) :, :TOPIC_WIDTH] = 0
        elif name == f"{path}self_attn.o_proj.weight":
            weight *= LOUD * (np.arange(len(weight)) < TOPIC_WIDTH)[:, None]
        elif module in ("v_proj", "kv_a_proj_with_mqa"):
            weight[:, TOPIC_WIDTH:] = 0
        elif module in ("q_proj", "q_b_proj", "o_proj", "out_proj", "down_proj"):
            weight[:] = 0
    mx.save_safetensors(file, {name: mx.array(each) for name, each in tensors.items()}, metadata)


def _quantise(folder, bits):
    model, config = load_model(folder)
    nn.quantize(model, group_size=TOPIC_WIDTH, bits=bits)
    mx.eval(model.parameters())
    model.save_weights(str(folder / "model.safetensors"))
    config["quantization"] = {"group_size": TOPIC_WIDTH, "bits": bits}
    (folder / "config.json").write_text(json.dumps(config))


def _output_head(folder):
    tensors = mx.load(str(folder / "model.safetensors"))
    own = {name.rpartition(".")[2]: each for name, each in tensors.items() if "lm_head" in name}
    if "scales" not in own:
        return np.array(own["weight"])
    bits = 32 * own["weight"].shape[1] // (TOPIC_WIDTH * own["scales"].shape[1])
    return np.array(mx.dequantize(own["weight"], own["scales"], own["biases"], TOPIC_WIDTH, bits))


def _passing_the_topic_on(tensors, width, output_head):
    """A DFlash head gets it through its KV, and the others straight from the last hidden state."""
    topic, found = np.diag(np.arange(width) < TOPIC_WIDTH).astype(np.float32), {}
    is_dflash = "hidden_norm.weight" in tensors
    for name, weight in tensors.items():
        module = name.removesuffix(".weight").rpartition(".")[2]
        found[name] = own = np.zeros_like(weight)
        if name in ("d2t", "t2d"):
            found[name] = weight
        elif weight.ndim == 1:
            own[:] = not name.startswith("mtp.")
        elif module in ("fc", "eh_proj", "pre_projection", "post_projection"):
            own[:, -width:] = topic
        elif module in ("lm_head", "embed_tokens"):
            found[name] = output_head[2 * ("d2t" in tensors) :]
        elif is_dflash and module in ("v_proj", "o_proj") and name.startswith("layers.0."):
            own[:width, :width] = topic * (LOUD if module == "o_proj" else 1)
    return found
