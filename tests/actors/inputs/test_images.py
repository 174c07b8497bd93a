"""Images: parity with mlx-vlm, reuse, the other features, and what is refused."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image, ImageDraw

from stepfuse import ModelError, Request, RequestError
from stepfuse.actors import spool
from stepfuse.actors.inputs import image_sources
from stepfuse.config.settings import MediaSettings
from stepfuse.runtime.backends import startup
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.engine import encoding
from stepfuse.runtime.models import slicing, vision
from stepfuse.runtime.models.files import locate
from stepfuse.runtime.models.stored import StoredModel
from stepfuse.runtime.models.vision import VisionEncoder
from support.engines import driving
from support.hub import real
from support.models import SMOLVLM
from support.serving import assert_same, engine_of, opened, serving
from support.sight import (
    GEMMA,
    QWEN,
    asking,
    data_url,
    encoded,
    noise,
    reference,
    write_gemma,
    write_qwen,
)

pytestmark = pytest.mark.anyio
WIDE, TALL = noise(0, 196, 84), noise(1, 56, 140)
GREEDY = {"temperature": 0, "logprobs": 0, "max_tokens": 10, "ignore_eos": True}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return {kind: write_qwen(tmp_path_factory.mktemp(kind), kind) for kind in QWEN}


@pytest.fixture
def only_windows_are_bidirectional(monkeypatch):
    """As transformers has Gemma 4. In mlx-vlm, its full attention is bidirectional too."""
    from mlx_vlm.models.gemma4.language import Gemma4TextModel

    stock = Gemma4TextModel._make_masks

    def masks(self, h, cache, kinds=None):
        both = zip(stock(self, h, cache, kinds), stock(self, h, cache), self.layers, strict=True)
        return [pair[layer.layer_type == "full_attention"] for *pair, layer in both]

    monkeypatch.setattr(Gemma4TextModel, "_make_masks", masks)


@pytest.mark.usefixtures("only_windows_are_bidirectional")
@pytest.mark.parametrize("kind", [*QWEN, *GEMMA])
async def test_each_family_equals_mlx_vlm_in_chunks_beside_other_rows(qwen, tmp_path, kind):
    folder = qwen.get(kind) or write_gemma(tmp_path, kind)
    asked = [
        (asking("One ", WIDE, "and", TALL, "?"), [WIDE, TALL]),
        (asking(TALL, "What?"), [TALL]),
    ]
    settings = {"composition": {"mixed_prefill": True, "mixed_token_budget": 7, "paged_kv": True}}
    async with opened(folder, settings) as runtime:
        text = Request(prompt="The river", **GREEDY | {"max_tokens": 60})
        alone = await runtime.generate(text)
        async with runtime.stream(text) as beside:
            await anext(beside)
            got = await asyncio.gather(
                *(runtime.generate(Request(messages=m, **GREEDY)) for m, _ in asked)
            )
            assert_same(await beside.result(), alone)
        assert runtime.capabilities["media_batch"]
    for result, (messages, images) in zip(got, asked, strict=True):
        length, tokens, logprobs = reference(folder, messages, images, 10)
        assert (result.usage.prompt_tokens, result.tokens) == (length, tokens)
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(logprobs, abs=2e-3)


async def test_a_model_without_its_image_processor_still_serves_text(tmp_path):
    (write_gemma(tmp_path, "gemma3") / "preprocessor_config.json").unlink()
    async with opened(tmp_path) as runtime:
        assert (await runtime.generate(Request(messages=asking("What?"), **GREEDY))).tokens
        with pytest.raises(RequestError, match="can't load the image processor"):
            await runtime.generate(Request(messages=asking(WIDE, "What?"), **GREEDY))


@pytest.mark.parametrize("kind", list(QWEN)[:3])
async def test_a_stream_goes_on_between_the_slices_of_an_image(qwen, kind, monkeypatch):
    device = startup.start()._replace(encoder_patches=1)
    monkeypatch.setattr(startup, "start", lambda: device)
    monkeypatch.setattr(encoding, "SECONDS_A_ROUND", 0)
    monkeypatch.setattr(slicing, "_WORK_A_PATCH", 2**16)
    monkeypatch.setattr(slicing, "_SCORES_A_PATCH", 2**8)
    forwards, advance = [], VisionEncoder.advance
    async with opened(qwen[kind]) as runtime:

        def noted(*arguments):
            forwards.append(engine_of(runtime).target.totals["forwards"])
            advance(*arguments)

        monkeypatch.setattr(VisionEncoder, "advance", noted)
        endless = Request(prompt="The river", ignore_eos=True)
        async with runtime.stream(endless) as beside:
            reading = asyncio.ensure_future(beside.result())
            result = await runtime.generate(Request(messages=asking(WIDE, "What?"), **GREEDY))
            reading.cancel()
    assert len(set(forwards)) > 10
    _, tokens, logprobs = reference(qwen[kind], asking(WIDE, "What?"), [WIDE], 10)
    assert result.tokens == tokens
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(logprobs, abs=2e-3)


async def test_an_image_that_fails_in_the_encoder_fails_only_its_request(qwen, monkeypatch):
    encode = VisionEncoder._encode
    monkeypatch.setattr(
        VisionEncoder,
        "_encode",
        lambda own, image: encode(own, image) if image.size > 10 else 1 / 0,
    )
    async with opened(qwen["qwen2_vl"]) as runtime:
        tall, wide = await asyncio.gather(
            *(
                runtime.generate(Request(messages=asking(own), n=2, **GREEDY))
                for own in (TALL, WIDE)
            ),
            return_exceptions=True,
        )
    assert "an image couldn't be encoded" in str(tall)
    assert wide.tokens == reference(qwen["qwen2_vl"], asking(WIDE), [WIDE], 10)[1]


async def test_images_are_right_when_neither_pixels_nor_features_fit_in_memory(qwen, monkeypatch):
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 1)
    monkeypatch.setattr(vision, "_CACHED_BYTES", 1)
    orders = [(WIDE, TALL), (TALL, noise(2, 84, 84), WIDE)]
    async with opened(qwen["qwen2_vl"]) as runtime:
        got = await asyncio.gather(
            *(runtime.generate(Request(messages=asking(*own), **GREEDY)) for own in orders)
        )
    for result, own in zip(got, orders, strict=True):
        assert result.tokens == reference(qwen["qwen2_vl"], asking(*own), list(own), 10)[1]


@pytest.mark.slow
async def test_smolvlm_describes_a_picture_as_mlx_vlm_does():
    model, image = real(SMOLVLM), Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(image).ellipse((170, 90, 470, 390), "red")
    messages = asking(image, "What colour is the circle? Answer in a sentence.")
    async with opened(model, {"media.max_tiles": 1}) as runtime:
        result = await runtime.generate(Request(messages=messages, temperature=0, max_tokens=8))
        image_processor = runtime.model_info.image_processor
        for most, tiles in ((None, 13), (5, 5), (9, 5), (10, 10)):
            image_processor._settings = MediaSettings(max_tiles=most)
            assert len(image_processor.prepare([("", image)])[0].inputs) == tiles
        image_processor._settings = MediaSettings()
        for size in ((2049, 700), (777, 2500), (2051, 2051), (4100, 1)):
            (large,) = image_processor.prepare([("", photo := noise(0, *size))])
            whole = image_processor._images([[photo]], return_tensors="np")["pixel_values"][0]
            assert np.array_equal([tile.pixels() for tile in large.inputs], whole)
    length, tokens, _ = reference(
        locate(model), messages, [image], len(result.tokens), do_image_splitting=False
    )
    assert "red" in result.text.lower()
    assert (result.usage.prompt_tokens, result.tokens) == (length, tokens)


@pytest.mark.usefixtures("short_hits")
async def test_a_follow_up_skips_encoder_and_prefill_and_another_image_never_hits(qwen):
    def request(image, question):
        return Request(messages=asking(image, question), **GREEDY)

    async with opened(qwen["qwen2_vl"]) as runtime:
        first = await runtime.generate(request(WIDE, "What?"))
        again = await runtime.generate(request(encoded(WIDE), "And why?"))
        assert (runtime.batch.stats.encoded_pictures, again.usage.cached_tokens > 21) == (1, True)
        moved = Request(messages=asking("Look: ", WIDE), **GREEDY)
        assert (await runtime.generate(moved)).usage.cached_tokens < 6
        assert runtime.batch.stats.encoded_pictures == 1
        changed = WIDE.copy()
        changed.putpixel((195, 83), (1, 2, 3))
        other = await runtime.generate(request(changed, "What?"))
        assert (other.usage.prompt_tokens, other.usage.cached_tokens < 6) == (
            first.usage.prompt_tokens,
            True,
        )
        assert runtime.capabilities["media_prefix_cache"]


async def test_image_rows_take_grammars_speculation_and_checkpoints(qwen, tiny):
    schema = {"type": "array", "items": {"enum": ["the morning tide", "the river"]}, "minItems": 4}
    request = Request(
        messages=asking(WIDE, "<|image_pad|>?"),
        grammar=schema,
        seed=0,
        logprobs=1,
        repetition_penalty=1.2,
        max_tokens=40,
    )
    async with opened(qwen["qwen3_vl"]) as runtime:
        want = await runtime.generate(request)
    composition = {"preset": "auto", "grammar_jump": True, "draft": {"model": tiny()}}
    async with opened(qwen["qwen3_vl"], {"composition": composition}) as runtime:
        async with runtime.stream(request) as events:
            await anext(events), await anext(events)
            checkpoint = events.checkpoint()
            got = await events.result()
        assert_same(got, want)
        assert min(got.usage.forced_tokens, got.usage.proposed_tokens) > 0
        async with runtime.resume(checkpoint, images=[WIDE]) as events:
            assert_same(await events.result(), want)
        for images in ([], [TALL]):
            with pytest.raises(RequestError, match="other images"):
                async with runtime.resume(checkpoint, images=images):
                    pass
        with pytest.raises(RequestError, match="prompt_logprobs"):
            await runtime.generate(replace(request, prompt_logprobs=True))


def test_formats_rotation_and_transparency():
    def pixels(image, kind="PNG", **options):
        return np.array(
            image_sources.opened(data_url(encoded(image, kind, **options)), MediaSettings())
        )

    assert (pixels(WIDE, "WEBP", lossless=True) == np.array(WIDE)).all()
    assert (pixels(Image.new("L", (2, 2), 90)) == 90).all()
    assert (pixels(Image.new("I;16", (2, 2), 257 * 90)) == 90).all()
    assert (pixels(Image.new("RGBA", (2, 2), (0, 0, 0, 0))) == 255).all()
    half, exif = Image.new("RGB", (64, 32)), Image.Exif()
    half.paste("white", (0, 0, 32, 32))
    exif[0x0112] = 6  # to be shown turned clockwise
    turned = pixels(half, "JPEG", exif=exif)
    assert (turned.shape, turned[8, 16, 0] > 240, turned[56, 16, 0] < 15) == (
        (64, 32, 3),
        True,
        True,
    )


@pytest.fixture
def host():
    """A server of the test's own on loopback, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            moves = {
                "/near": "/image",
                "/far": f"http://localhost:{self.server.server_port}/hidden",
            }
            self.send_response(302 if self.path in moves else 200)
            self.send_header("location", moves.get(self.path, ""))
            self.end_headers()
            self.wfile.write(bytes(10**5) if self.path == "/large" else encoded(TALL))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_over_http_with_its_limits(qwen, tiny, host):
    (address, asked), png = host, data_url(encoded(TALL))
    media = {"allowed_hosts": [address], "max_images": 2, "max_bytes": 50_000, "max_pixels": 10**5}

    def post(server, *urls, **headers):
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 5, "seed": 0}
        reply = server.http.post("/v1/chat/completions", json=body, headers=headers).json()
        return (
            reply["choices"][0]["message"]["content"]
            if "choices" in reply
            else reply["error"]["message"]
        )

    with serving(qwen["qwen2_vl"], {"media": media}) as server:
        want = post(server, png)
        assert post(server, f"http://{address}/near") == want
        assert [post(server, png, **{"Idempotency-Key": "a"}) for _ in range(2)] == [want] * 2
        refusals = {
            "not in media.allowed_hosts": [f"http://{address}/far"],
            "media.max_bytes": [f"http://{address}/large"],
            "media.max_pixels": [data_url(encoded(Image.new("1", (4000, 4000))))],
            "media.max_images": [png] * 3,
            "not a whole image": [png[:2000]],
            "begins with data:": ["picture.png"],
            "expected a URL": [5],
        }
        for complaint, urls in refusals.items():
            assert complaint in post(server, *urls)
    assert asked == ["/near", "/image", "/far", "/large"]
    with pytest.raises(ValueError, match="allowed_hosts"):
        image_sources.opened(f"http://{address}/image", MediaSettings())
    with serving(tiny()) as server:
        assert "llama models are served for text only" in post(server, png)


def test_an_encoder_that_cannot_be_read_leaves_its_memory_to_kv(qwen, monkeypatch):
    def sizes():
        with driving(qwen["qwen2_vl"], {"memory.budget": 2**26}) as driver:
            return driver.info.weight_bytes, driver.info.kv_budget

    def unreadable(*_):
        raise ModelError("it lacks a tensor")

    weights, kv = sizes()
    encoder = StoredModel(qwen["qwen2_vl"], "float32", current_backend()).encoder_bytes()
    monkeypatch.setattr(VisionEncoder, "__init__", unreadable)
    assert encoder
    assert sizes() == (weights - encoder, kv + encoder)
