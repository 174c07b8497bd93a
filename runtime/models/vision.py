"""Loads a vision model's text part as one of mlx-lm's, and its vision encoder from mlx-vlm."""

import re
import time
from collections import OrderedDict
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mlx.core as mx

from stepfuse.config.errors import ModelError
from stepfuse.runtime.backends.cpu.panels import Rounding
from stepfuse.runtime.backends.cpu.stock import pack_layers
from stepfuse.runtime.models.files import read_json
from stepfuse.runtime.models.images import ImageAttention, ImageInput, ImageStyle
from stepfuse.runtime.models.slicing import Slicer, Slices

TEXT_MODELS = {
    "idefics3": "llama",
    "smolvlm": "llama",
    "qwen2_vl": "qwen2",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
}
"""The families whose text part is loaded as another of mlx-lm's models."""

IMAGE_STYLES: dict[str, ImageStyle] = {
    "idefics3": "tiles",
    "smolvlm": "tiles",
    "qwen2_vl": "grid",
    "qwen2_5_vl": "grid",
    "qwen3_vl": "grid",
    "qwen3_5": "grid",
    "qwen3_5_moe": "grid",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
}
"""The families that take images."""
_TEXT_WEIGHT = re.compile(
    r"(?:(?:model|language_model|text_model)\.)*(lm_head\..*|(?:layers|norm|embed_tokens)\..*)"
)
_CACHED_BYTES = 256 * 2**20


def text_classes(config: dict[str, Any]) -> tuple[type, Any]:
    """For mlx-lm's loader: a family's text model, which takes its weights from among all."""
    module = import_module(f"mlx_lm.models.{TEXT_MODELS[config['model_type']]}")
    text = _text_config(config)

    def sanitize(self: Any, weights: dict[str, mx.array]) -> Any:
        found = ((_TEXT_WEIGHT.fullmatch(name), weight) for name, weight in weights.items())
        own = {"model." * (not m[1].startswith("lm_head")) + m[1]: w for m, w in found if m}
        return module.Model.sanitize(self, own)

    class Arguments:
        @staticmethod
        def from_dict(_: Any) -> Any:
            return module.ModelArgs.from_dict(text)

    members = {"sanitize": sanitize, "__module__": module.__name__}
    return type("Model", (module.Model,), members), Arguments


def rope_axes(config: dict[str, Any]) -> list[int] | None:
    """For each frequency, whether it turns with time, height or width. None if they are one."""
    text = config.get("text_config") or config
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if config["model_type"] not in IMAGE_STYLES or not (sections := rope.get("mrope_section")):
        return None
    if config["model_type"].startswith("qwen2"):
        return [axis for axis, count in enumerate(sections) for _ in range(count)]
    return [at % 3 if at < 3 * sections[at % 3] else 0 for at in range(sum(sections))]


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    text = {
        "tie_word_embeddings": config.get("tie_word_embeddings", False),
        "num_attention_heads": 32,
    }
    text |= config.get("text_config") or config
    rope = dict(text.get("rope_parameters") or text.get("rope_scaling") or {})
    plain = rope.get("rope_type", rope.get("type", "default")) in ("default", "mrope")
    text |= {
        "model_type": TEXT_MODELS[config["model_type"]],
        "rope_scaling": None if plain else rope,
    }
    return text | ({"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {})


def why_no_images(folder: Path) -> str | None:
    """Why a model can't take images, if it can't."""
    if (kind := read_json(folder / "config.json").get("model_type")) not in IMAGE_STYLES:
        return f"{kind} models are served for text only"
    if not find_spec("mlx_vlm"):
        return "it needs the vision extra: pip install 'stepfuse[vision]'"
    names = (name for file in folder.glob("model*.safetensors") for name in mx.load(str(file)))
    has_encoder = any("vision" in str(name) or "visual" in str(name) for name in names)
    return None if has_encoder else "these weights have no vision tower"


def image_attention(config: dict[str, Any]) -> ImageAttention:
    if config["model_type"] == "gemma3":
        return "bidirectional"
    asked = (config.get("text_config") or {}).get("use_bidirectional_attention")
    return "bidirectional in windows" if asked == "vision" else "causal"


def largest_uncut_image(folder: Path, config: dict[str, Any]) -> int:
    """The most tokens that an image may need in one forward."""
    if image_attention(config) == "causal":
        return 0
    files = [read_json(folder / f"{name}_config.json") for name in ("processor", "preprocessor")]
    tables = [*files, files[0].get("image_processor") or {}]
    sizes = (table.get(key) for table in tables for key in ("max_soft_tokens", "image_seq_length"))
    return max(280, *(size for size in sizes if isinstance(size, int)), 0)


class VisionEncoder:
    """Encodes images a slice at a time, and remembers the most recent."""

    def __init__(self, folder: Path, dtype: mx.Dtype, patches: int) -> None:
        """`patches` is how many the device takes through a layer in a few milliseconds."""
        from mlx_vlm.utils import load_model

        try:
            model = load_model(folder, lazy=True)
        except Exception as error:
            raise ModelError(f"mlx-vlm can't load {folder}: {str(error)[:300]}") from error
        for unused in ("language_model", "audio_tower", "embed_audio"):
            model.pop(unused, None)
        pack_layers(model, dtype, Rounding())
        model.set_dtype(dtype)
        self.encoded = self._cached_bytes = 0
        self._model, self._dtype, self._slicer = model, dtype, Slicer(model, patches)
        self._style = IMAGE_STYLES[read_json(folder / "config.json")["model_type"]]
        self._begun: dict[str, Slices] = {}
        self._cache: OrderedDict[str, mx.array] = OrderedDict()

    def features(self, image: ImageInput) -> mx.array:
        """`[tokens, 1 + extra, hidden]`: embeddings, and what some add after the first layers."""
        self._cache.move_to_end(image.hash)
        return self._cache[image.hash]

    def has(self, image: ImageInput) -> bool:
        return image.hash in self._cache

    def keep(self, wanted: Sequence[ImageInput]) -> None:
        """Drops all work on other images, and the oldest of their features that don't fit."""
        hashes = {image.hash for image in wanted}
        self._begun = {key: own for key, own in self._begun.items() if key in hashes}
        for key in list(self._cache)[:-1] if self._cached_bytes > _CACHED_BYTES else ():
            if self._cached_bytes > _CACHED_BYTES and key not in hashes:
                self._cached_bytes -= self._cache.pop(key).nbytes

    def advance(self, image: ImageInput, deadline: float) -> None:
        """Computes a slice of it, and more until `time.monotonic` reaches the deadline."""
        slices = self._begun.pop(image.hash, None)
        slices = slices or self._slicer.build(lambda: self._encode(image).astype(self._dtype))
        while slices:
            mx.eval(arrays := slices.popleft())
            if slices and time.monotonic() >= deadline:
                self._begun[image.hash] = slices
                return
        self._cache[image.hash] = arrays[0]
        self._cached_bytes += arrays[0].nbytes
        self.encoded += 1

    def _encode(self, image: ImageInput) -> mx.array:
        model, pixels = self._model, mx.array(image.pixels()).astype(self._dtype)
        if self._style == "gemma3":
            hidden = model.vision_tower(pixels.transpose(1, 2, 0)[None], output_hidden_states=True)
            return mx.stack([model.multi_modal_projector(hidden[0])[0]], axis=1)
        if self._style == "gemma4":
            return mx.stack([model.encode_image(pixels[None])[0]], axis=1)
        if not image.grid:
            side = pixels.shape[1] // model.config.vision_config.patch_size
            everywhere = mx.ones((1, side, side), mx.bool_)
            hidden = model.vision_model(pixels.transpose(1, 2, 0)[None], everywhere)[0]
            return mx.stack([model.connector(hidden)[0]], axis=1)
        merge = model.config.vision_config.spatial_merge_size
        out = model.vision_tower(pixels, mx.array([[1, *(side * merge for side in image.grid)]]))
        return mx.stack([out[0], *out[1]] if isinstance(out, tuple) else [out], axis=1)
