"""Tiny seeded vision models, and mlx-vlm's own as their reference."""

import base64
import io
import json
from copy import deepcopy

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map_with_path
from PIL import Image
from tokenizers import Tokenizer

from stepfuse.runtime.models.files import read_json
from support.models import CONFIGS, EOS, byte_level

MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
_TEXT = {
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-6,
    "vocab_size": 512,
    "rope_theta": 100.0,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "rope_scaling": {"type": "mrope", "mrope_section": [12, 10, 10]},
}
_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 14, "intermediate_size": 32}
_WIDENED = {"hidden_size": 32, "out_hidden_size": 128}
_PARTIAL_ROPE = {"type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
_PARTIAL_ROPE |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
QWEN = {
    "qwen2_vl": _TEXT | {"vision_config": _TOWER | {"embed_dim": 32, "hidden_size": 128}},
    "qwen2_5_vl": _TEXT | {"vision_config": _TOWER | _WIDENED | {"fullatt_block_indexes": [1]}},
    "qwen3_vl": {
        "text_config": _TEXT | {"model_type": "qwen3_vl_text", "head_dim": 64},
        "vision_config": _TOWER
        | _WIDENED
        | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64},
    },
    "qwen3_5": {
        "text_config": _TEXT
        | CONFIGS["hybrid"]
        | {"model_type": "qwen3_5_text", "head_dim": 64, "linear_conv_kernel_dim": 4}
        | {"rope_scaling": None, "rope_parameters": _PARTIAL_ROPE},
        "vision_config": _TOWER
        | _WIDENED
        | {"deepstack_visual_indexes": [], "num_position_embeddings": 64},
    },
}
_GEMMA_TEXT = _TEXT | {"head_dim": 64, "sliding_window": 24, "tie_word_embeddings": True}
del _GEMMA_TEXT["rope_scaling"]
_GEMMA_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "patch_size": 7}
_GEMMA4 = {
    "text_config": _GEMMA_TEXT
    | {"model_type": "gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 64}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 512}
    | {
        "rope_parameters": {
            f"{kind}_attention": {"rope_theta": 100.0} for kind in ("sliding", "full")
        }
    },
    "vision_config": _GEMMA_TOWER
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    | {"position_embedding_size": 64, "pooling_kernel_size": 2},
    "audio_config": None,
    "vocab_size": 512,
}
GEMMA = {
    "gemma3": {
        "text_config": _GEMMA_TEXT
        | {"model_type": "gemma3_text", "sliding_window_pattern": 2, "mm_tokens_per_image": 16}
        | {"rope_global_base_freq": 100.0},  # as mlx-vlm names it
        "vision_config": _GEMMA_TOWER
        | {"model_type": "siglip_vision_model", "num_attention_heads": 2, "image_size": 56},
        "vocab_size": 512,
    },
    "gemma4": _GEMMA4,
    "gemma4 bidirectional": _GEMMA4
    | {"text_config": _GEMMA4["text_config"] | {"use_bidirectional_attention": "vision"}},
}


def write_qwen(folder, kind, **text_changes):
    config = deepcopy(QWEN[kind]) | {"model_type": kind}
    config.get("text_config", config).update(text_changes)
    config["vision_config"]["model_type"] = kind
    sizes = {"patch_size": 14, "min_pixels": 56 * 56, "max_pixels": 700 * 700}
    return _write(folder, config, {"chat_template": TEMPLATE}, {"preprocessor_config": sizes})


def write_gemma(folder, kind):
    config = deepcopy(GEMMA[kind]) | {"model_type": kind.split()[0]}
    marks = dict(zip(("boi_token", "eoi_token", "image_token"), MARKS, strict=False))
    mark = marks["boi_token" if kind == "gemma3" else "image_token"]
    template = TEMPLATE.replace(MARKS[0] + MARKS[2] + MARKS[1], mark)
    sizes = {"patch_size": 7, "pooling_kernel_size": 2, "max_soft_tokens": 20}
    files = {"processor_config": {"image_processor": sizes}}
    if kind == "gemma3":
        sizes = {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 56, "width": 56},
        }
        files = {"preprocessor_config": sizes, "processor_config": {"image_seq_length": 16}}
    return _write(folder, config, {"chat_template": template, "extra_special_tokens": marks}, files)


def _write(folder, config, tokenizer_config, files):
    from mlx_vlm import utils

    tokenizer = Tokenizer.from_str(byte_level().to_str())
    tokenizer.add_special_tokens(MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, mark in zip(("vision_start", "vision_end", "image", "video"), MARKS, strict=True):
        config[f"{name}_token_id"] = tokenizer.token_to_id(mark)
    config |= {"eos_token_id": EOS, "image_token_index": config["image_token_id"]}
    module = utils.get_model_and_args(config)[0]
    arguments = deepcopy(config)
    arguments = utils.update_module_configs(
        module.ModelConfig.from_dict(arguments), module, arguments, ["text", "vision"]
    )
    mx.random.seed(0)
    model, random = module.Model(arguments), np.random.default_rng(0)

    def draw(path, weight):
        noise = mx.array(random.standard_normal(weight.shape, np.float32))
        if path.endswith("A_log"):  # a state should last for dozens of tokens
            return noise / 4 - 3.5
        return (
            weight + noise / 8 if weight.ndim == 1 else noise * (len(weight) / weight.size) ** 0.5
        )

    model.update(tree_map_with_path(draw, model.parameters()))
    if config["model_type"].startswith("gemma"):  # or a tied head would repeat the last token
        model.language_model.model.embed_tokens.weight /= 12
    if config["model_type"] == "gemma3":
        model.language_model.lm_head.weight = model.language_model.model.embed_tokens.weight
    mx.save_safetensors(
        str(folder / "model.safetensors"),
        dict(utils.tree_flatten(model.parameters())),
        {"format": "mlx"},
    )
    tokenizer_config |= {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    files |= {"config": config, "tokenizer_config": tokenizer_config}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def reference(folder, messages, images, count, **image_options):
    """mlx-vlm's prompt length, greedy tokens and their logprobs, in float32."""
    from mlx_vlm import load
    from mlx_vlm.generate import generate_step

    model, processor = load(str(folder))
    model.set_dtype(mx.float32)
    vars(processor.image_processor).update(image_options)
    own = read_json(folder / "chat_template.json").get("chat_template")
    options = {"chat_template": own, "add_generation_prompt": True, "tokenize": False}
    text = processor.tokenizer.apply_chat_template(messages, **options)
    inputs = dict(processor(images=images, text=[text]))
    ids, mask = (mx.array(inputs.pop(name)) for name in ("input_ids", "attention_mask"))
    pixels = inputs.pop("pixel_values")
    pixels = list(map(mx.array, pixels)) if isinstance(pixels, list) else mx.array(pixels)
    steps = generate_step(ids, model, pixels, mask, max_tokens=count, temperature=0, **inputs)
    tokens, logprobs = zip(*((int(t), float(own.reshape(-1)[t])) for t, own in steps), strict=True)
    return ids.size, tokens, logprobs


def noise(seed, width, height):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts):
    """A user's message of texts and images."""
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p}
        for p in parts
    ]
    return [{"role": "user", "content": content}]
