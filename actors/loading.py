"""Loads a model: its engine, and what the event loop knows of it."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from stepfuse.actors.chat.format import ChatFormat
from stepfuse.actors.chat.template import Template
from stepfuse.actors.inputs.images import ImageProcessor
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.tokenizer import LoadedTokenizer, load_tokenizer
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.config.errors import ConfigError, ModelError, explain
from stepfuse.config.log import log
from stepfuse.config.presets import Composition, resolve
from stepfuse.config.settings import SamplingDefaults, Settings
from stepfuse.runtime.backends import startup
from stepfuse.runtime.engine.messages import EngineInfo
from stepfuse.runtime.models.files import locate, read_json

if TYPE_CHECKING:
    from stepfuse.runtime.engine.core import Engine


@contextmanager
def load(settings: Settings) -> Iterator[tuple["Engine", ModelInfo]]:
    """Enter and leave this on the device thread."""
    chosen, trusted = settings.model, settings.model.trust_remote_code
    folder = locate_model(chosen.id, trusted, chosen.revision)
    # The hub's cache names a folder by its commit.
    commit = {"commit": folder.name} if folder.parent.name == "snapshots" else {}
    log.info("loading", model=chosen.id, **commit)
    startup.import_mlx_lm()
    from stepfuse.runtime.engine.assembly import open_engine
    from stepfuse.runtime.models.vision import TEXT_MODELS

    config = read_json(folder / "config.json")
    generation = read_json(folder / "generation_config.json")
    defaults = _defaults(generation, settings.sampling)
    sighted = config.get("model_type") in TEXT_MODELS
    sources = (generation, config, config.get("text_config") or {})
    declared = sources[-1].get("vocab_size") or config.get("vocab_size")
    # The text side needs no MLX, and takes about as long as a small model's weights.
    with ThreadPoolExecutor(1) as aside, ExitStack() as stack:
        tokenizing = aside.submit(load_tokenizer, folder, trusted)
        early = aside.submit(lambda: _vocabulary(tokenizing.result(), declared, sources))
        if not (folder / "tokenizer.json").exists():
            tokenizing.result()  # it may well be refused, and that shouldn't wait for the weights
        draft_folder = _draft_folder(settings, folder, tokenizing)
        engine, info = stack.enter_context(open_engine(folder, settings, draft_folder))
        aside.shutdown()
        tokenizer = tokenizing.result().wrapper
        if declared == info.vocab_size:
            vocabulary = early.result()
        else:  # a few architectures pad their heads, or name the size otherwise
            vocabulary = _vocabulary(tokenizing.result(), info.vocab_size, sources)
        if lacking := vocabulary.unembedded:
            log.warning(
                f"the model has no embedding for {len(lacking)} of its tokenizer's tokens, "
                f"such as {lacking[0]!r}, so their text is spelt with other tokens"
            )
        # A model that was made for images may have its template only among its processor's files.
        if (sighted or not tokenizer.has_chat_template) and (
            own := read_json(folder / "chat_template.json").get("chat_template")
        ):
            tokenizer.chat_template, tokenizer.has_chat_template = own, True
        denoises = info.context != "causal"
        model = ModelInfo(
            **msgspec.structs.asdict(info),
            vocabulary=vocabulary,
            chat=ChatFormat(Template(tokenizer, settings.model.chat_template, sighted), vocabulary),
            defaults=defaults,
            whitespace=settings.grammar.whitespace,
            image_processor=info.why_no_images or _image_processor(folder, config, settings),
            mask_token=_mask_token(config, tokenizer, info) if denoises else None,
            denoising=settings.denoising,
        )
        yield engine, model


def _image_processor(
    folder: Path, config: dict[str, Any], settings: Settings
) -> ImageProcessor | str:
    """Or why there is none. A conversion for text may have kept the encoder without its files."""
    from stepfuse.runtime.models.vision import IMAGE_STYLES, image_attention

    try:
        style = IMAGE_STYLES[config["model_type"]]
        return ImageProcessor(folder, style, image_attention(config), settings.media)
    except ModelError as error:
        log.warning(f"serving text only: {error}")
        return str(error)


def locate_model(name: str, with_code: bool = False, revision: str | None = None) -> Path:
    if not name:
        raise ConfigError("model.id is not set: name a model on the hub, or a folder")
    return locate(name, with_code, revision)


def composition_for(settings: Settings) -> Composition:
    """As it resolves on this device, for a model that the device's kernels can serve."""
    return resolve(settings.composition, startup.start().kind)


def _draft_folder(settings: Settings, own: Path, target: Future[LoadedTokenizer]) -> Path | None:
    chosen = settings.composition.draft
    if not (name := getattr(chosen, "model", None)):
        return None
    if name == settings.model.id:
        return own  # model.revision is of this repository alone
    first = target.result()
    try:
        folder = locate(name, trusted := settings.model.trust_remote_code)
        tokenizers = (first, load_tokenizer(folder, trusted))
    except ModelError as error:
        raise ModelError(f"composition.draft.model: {error}") from None
    ours, theirs = ({id: text for text, id in t.backend.get_vocab().items()} for t in tokenizers)
    # One may have control tokens that the other lacks. The ordinary tokens must all agree.
    ordinary = range(first.wrapper.vocab_size)
    for token in sorted((ours.keys() & theirs.keys()) | set(ordinary)):
        if ours.get(token) != theirs.get(token):
            raise ConfigError(
                f"composition.draft.model: {name} has another vocabulary: token {token} is "
                f"{theirs.get(token)!r} there, and {ours.get(token)!r} in {settings.model.id}"
            )
    return folder


def _mask_token(config: dict[str, Any], tokenizer: Any, info: EngineInfo) -> int:
    from stepfuse.runtime.models.denoisers import LLADA_MASK_TOKEN

    for token in (config.get("mask_token_id"), tokenizer.mask_token_id, LLADA_MASK_TOKEN):
        if token is not None and token in range(info.vocab_size):
            return int(token)
    raise ModelError("the model has no mask token: set mask_token_id in its config.json")


def _vocabulary(
    tokenizer: LoadedTokenizer, size: Any, configs: Iterable[dict[str, Any]]
) -> Vocabulary:
    eos = set(tokenizer.wrapper.eos_token_ids)
    for config in configs:
        declared = config.get("eos_token_id")
        eos.update(declared if isinstance(declared, list) else [declared])
    eos = {each for each in eos if each in range(size)}
    return Vocabulary(tokenizer.backend, size, eos, tokenizer.own_encode)


def _defaults(generation: dict[str, Any], chosen: SamplingDefaults) -> dict[str, Any]:
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    values = {name: generation[name] for name in names if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        values["temperature"] = 0.0
    values |= {k: v for k, v in msgspec.structs.asdict(chosen).items() if v is not None}
    try:
        msgspec.convert(values, SamplingDefaults)
    except msgspec.ValidationError as error:
        name, complaint = explain(error)
        raise ModelError(
            f"generation_config.json: {name}: {complaint}; set sampling.{name}"
        ) from None
    return values
