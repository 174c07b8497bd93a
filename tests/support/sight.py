"""Tiny seeded vision models, and mlx-vlm's own as their reference."""

import base64
import io
import json
from copy import deepcopy

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from PIL import Image
from tokenizers import Tokenizer

from stepfuse.runtime.models.files import read_json
from support.models import EOS, byte_level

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
QWEN = {
    "qwen2_vl": _TEXT | {"vision_config": _TOWER | {"embed_dim": 32, "hidden_size": 128}},
    "qwen2_5_vl": _TEXT | {"vision_config": _TOWER | _WIDENED | {"fullatt_block_indexes": [1]}},
    "qwen3_vl": {
        "text_config": _TEXT | {"model_type": "qwen3_vl_text", "head_dim": 64},
        "vision_config": _TOWER
        | _WIDENED
        | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64},
    },
}


def write_qwen(folder, kind):
    from mlx_vlm import utils

    tokenizer = Tokenizer.from_str(byte_level().to_str())
    tokenizer.add_special_tokens(MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ("vision_start", "vision_end", "image", "video")
    ids = {
        f"{name}_token_id": tokenizer.token_to_id(mark)
        for name, mark in zip(names, MARKS, strict=True)
    }
    config = deepcopy(QWEN[kind]) | ids | {"model_type": kind, "eos_token_id": EOS}
    config["vision_config"]["model_type"] = kind
    module = utils.get_model_and_args(config)[0]
    arguments = deepcopy(config)
    arguments = utils.update_module_configs(
        module.ModelConfig.from_dict(arguments), module, arguments, ["text", "vision"]
    )
    model, random = module.Model(arguments), np.random.default_rng(0)

    def draw(weight):
        noise = mx.array(random.standard_normal(weight.shape, np.float32))
        return (
            weight + noise / 8 if weight.ndim == 1 else noise * (len(weight) / weight.size) ** 0.5
        )

    model.update(tree_map(draw, model.parameters()))
    mx.save_safetensors(
        str(folder / "model.safetensors"),
        dict(utils.tree_flatten(model.parameters())),
        {"format": "mlx"},
    )
    files = {
        "config": config,
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "chat_template": TEMPLATE,
        },
        "preprocessor_config": {"patch_size": 14, "min_pixels": 56 * 56, "max_pixels": 700 * 700},
    }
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
    text = processor.apply_chat_template(messages, own, add_generation_prompt=True, tokenize=False)
    inputs = dict(processor(images=images, text=[text]))
    ids, pixels, mask = (
        mx.array(inputs.pop(name)) for name in ("input_ids", "pixel_values", "attention_mask")
    )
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
