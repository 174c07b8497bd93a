"""Turns images into the inputs of a model's vision encoder, with the model's own processor."""

import hashlib
from collections.abc import Sequence
from math import isqrt
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stepfuse.actors.inputs.image_sources import opened
from stepfuse.actors.spool import Spool
from stepfuse.config.errors import ModelError, RequestError, loggable_refusal
from stepfuse.config.settings import MediaSettings
from stepfuse.runtime.models.images import ImageAttention, ImageInput, ImageStyle

_TILE_PIXELS = 512 * 512


class PreparedImage(NamedTuple):
    text: str
    """What stands for the image in the prompt. It has a placeholder for each tile's tokens."""
    inputs: list[ImageInput]


class ImageProcessor:
    """Made on the device thread, where mlx-vlm is imported. It then needs only NumPy and PIL."""

    def __init__(
        self, folder: Path, style: ImageStyle, attention: ImageAttention, settings: MediaSettings
    ) -> None:
        from mlx_vlm.models.smolvlm.processing_smolvlm import get_image_prompt_string
        from mlx_vlm.utils import load_processor

        try:
            processor = load_processor(folder, add_detokenizer=False, trust_remote_code=False)
        except Exception as error:
            raise ModelError(
                f"can't load the image processor in {folder}: {str(error)[:300]}"
            ) from error
        self.placeholder = str(getattr(processor.image_token, "content", processor.image_token))
        self._marks = [getattr(processor.tokenizer, f"{at}oi_token", "") for at in "be"]
        self.mark = self._marks[0] if style == "gemma3" else self.placeholder
        """What a chat template writes for an image."""
        self._whole_text = getattr(processor, "full_image_sequence", "")
        self._images, self._settings, self._attention = (
            processor.image_processor,
            settings,
            attention,
        )
        ways = {"tiles": self._tiles, "grid": self._grid, "gemma3": self._square}
        self._convert = ways.get(style, self._fitted)
        self._tile_tokens, self._tile_text = (
            getattr(processor, "image_seq_len", 0),
            get_image_prompt_string,
        )

    def prepare(self, sources: Sequence[tuple[str, Any]]) -> list[PreparedImage]:
        """`sources` has each image with the field that it came in."""
        if len(sources) > (most := self._settings.max_images):
            field = sources[most][0]
            raise loggable_refusal(
                f"{field}: a request has at most {most} images (media.max_images)", field
            )
        prepared, spool = [], Spool()
        for field, source in sources:
            try:
                prepared.append(self._convert(opened(source, self._settings), spool))
            except ValueError as error:
                raise RequestError(f"{field}: {error}", field) from None
        return prepared

    def _tiles(self, image: Any, spool: Spool) -> PreparedImage:
        options: dict[str, Any] = {"return_row_col_info": True, "return_tensors": "np"}
        if most := self._settings.max_tiles:
            # A square of tiles, and one more for the whole image.
            edge = isqrt(most - 1) * self._images.max_image_size["longest_edge"]
            if most < 5:
                options["do_image_splitting"] = False
            elif edge < self._images.size["longest_edge"]:
                options["size"] = {"longest_edge": edge}
        if self._images.do_resize:
            edge = options.get("size", self._images.size)["longest_edge"]
            image = _shrunk(image, edge, self._images.resample)
        # Tiles stay as bytes until each one's turn. As floats they would all be copied many times.
        out = self._images([[image]], do_rescale=False, do_normalize=False, do_pad=False, **options)
        rows, columns = (int(np.ravel(out[name])[0]) for name in ("rows", "cols"))
        marks = ("<fake_token_around_image>", self.placeholder, "<global-img>")
        text = self._tile_text(rows, columns, self._tile_tokens, *marks)
        tiles = map(self._normalized, out["pixel_values"][0])
        return PreparedImage(text, [_input(own, self._tile_tokens, None, spool) for own in tiles])

    def _normalized(self, tile: np.ndarray) -> Any:
        options = {"do_resize": False, "do_image_splitting": False, "return_tensors": "np"}
        return self._images([[tile]], **options)["pixel_values"][0][0]

    def _grid(self, image: Any, spool: Spool) -> PreparedImage:
        most = min((self._settings.max_tiles or 2**20) * _TILE_PIXELS, self._images.max_pixels)
        out = self._images(images=[image], max_pixels=most)
        height, width = (
            int(side) // self._images.merge_size for side in out["image_grid_thw"][0][1:]
        )
        image_input = _input(out["pixel_values"], height * width, (height, width), spool)
        return PreparedImage(self.placeholder * image_input.size, [image_input])

    def _square(self, image: Any, spool: Spool) -> PreparedImage:
        """Gemma 3 gives every image one size."""
        pixels = self._images([image], do_pan_and_scan=False, return_tensors="np")["pixel_values"]
        own = _input(pixels[0], self._whole_text.count(self.placeholder), None, spool)
        return PreparedImage(self._whole_text, [own._replace(attention=self._attention)])

    def _fitted(self, image: Any, spool: Spool) -> PreparedImage:
        """Gemma 4 keeps an image's proportions, within a number of tokens."""
        out, (size,) = self._images([image])
        own = _input(out["pixel_values"][0], size, None, spool)
        text = (self.placeholder * size).join(self._marks)
        return PreparedImage(text, [own._replace(attention=self._attention)])


def _shrunk(image: Any, edge: int, resample: int) -> Any:
    """Does the first step of the tiling processor, which would copy a large image three times."""
    (width, height), ratio = image.size, image.width / image.height
    if max(width, height) <= edge:
        return image
    short = int(edge / ratio if width >= height else edge * ratio)
    short = max(short + short % 2, 1)
    return image.resize((edge, short) if width >= height else (short, edge), resample)


def _input(values: Any, size: int, grid: tuple[int, int] | None, spool: Spool) -> ImageInput:
    pixels = np.ascontiguousarray(values, np.float32)
    digest = hashlib.sha256(pixels.data)
    digest.update(str(grid).encode())
    extent, shape = spool.write(pixels.data), pixels.shape

    def read() -> np.ndarray:
        return np.frombuffer(spool.read(extent), np.float32).reshape(shape)

    return ImageInput(digest.hexdigest()[:32], size, grid, read)
