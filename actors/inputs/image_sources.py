"""Turns whatever a request gives as an image into upright RGB, within the limits."""

import base64
import binascii
import io
import time
from typing import Any

import httpx

from stepfuse.config.settings import MediaSettings

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_SECONDS, _REDIRECTS = 10, 3


def opened(source: Any, limits: MediaSettings) -> Any:
    """A PIL image, from one, from bytes, or from a URL. Raises ValueError, which says why not."""
    from PIL import Image, ImageOps

    if isinstance(source, str):
        source = (
            _decoded(source, limits) if source.startswith("data:") else _fetched(source, limits)
        )
    is_ours = not isinstance(source, Image.Image)
    try:
        if is_ours:
            if not isinstance(source, bytes | bytearray | memoryview):
                raise ValueError("expected a URL, bytes or a PIL image")
            _check_size(len(source), limits)
            source = Image.open(io.BytesIO(source), formats=_FORMATS)  # reads only the header
        if not 0 < source.width * source.height <= limits.max_pixels:
            raise Image.DecompressionBombError
        # A decoded image takes four bytes a pixel, so it is copied only where it must be.
        image = source if is_ours else source.copy()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16 bits, which converting would clip
            image = image.convert("I").point(lambda value: value / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image if image.mode == "RGB" else image.convert("RGB")
    except Image.DecompressionBombError:
        raise ValueError(
            f"an image has 1 to {limits.max_pixels} pixels (media.max_pixels)"
        ) from None
    except (OSError, SyntaxError, EOFError):
        raise ValueError(f"it is not a whole image in one of {', '.join(_FORMATS)}") from None


def _check_size(size: int, limits: MediaSettings) -> None:
    if size > limits.max_bytes:
        raise ValueError(f"an image has at most {limits.max_bytes} bytes (media.max_bytes)")


def _decoded(url: str, limits: MediaSettings) -> bytes:
    head, _, data = url.partition(",")
    if not head.endswith(";base64"):
        raise ValueError("a data URL must be in base64")
    _check_size(len(data) * 3 // 4 - 2, limits)
    try:
        return base64.b64decode("".join(data.split()) + "==", altchars=b"-_")
    except (binascii.Error, ValueError):
        raise ValueError("the data URL's base64 is damaged") from None


def _fetched(address: str, limits: MediaSettings) -> bytes:
    allowed, deadline = {host.lower() for host in limits.allowed_hosts}, time.monotonic() + _SECONDS
    try:
        url = httpx.URL(address)
        with httpx.Client(timeout=_SECONDS, headers={"accept-encoding": "identity"}) as client:
            for _ in range(_REDIRECTS + 1):
                if url.scheme not in ("http", "https"):
                    raise ValueError("an image's URL begins with data:, http: or https:")
                if (f"{url.host}:{url.port}" if url.port else url.host) not in allowed:
                    raise ValueError(f"{url.netloc.decode()} is not in media.allowed_hosts")
                with client.stream("GET", url) as response:
                    if response.next_request:
                        url = response.next_request.url
                        continue
                    if not response.is_success:
                        raise ValueError(f"its host answered {response.status_code}")
                    data = bytearray()
                    for chunk in response.iter_raw():
                        data += chunk
                        _check_size(len(data), limits)
                        if time.monotonic() > deadline:
                            raise ValueError(f"fetching it took over {_SECONDS} seconds")
                    return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ValueError(f"it can't be fetched: {error}") from None
    raise ValueError(f"it redirects more than {_REDIRECTS} times")
