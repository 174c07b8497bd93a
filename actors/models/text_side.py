"""Loads a model's tokenizer, vocabulary and template on a thread, beside its weights."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from stepfuse.actors.chat.format import ChatFormat
from stepfuse.actors.chat.template import Template
from stepfuse.actors.inputs.images import ImageProcessor
from stepfuse.actors.inputs.model_info import ModelInfo
from stepfuse.actors.models.tokenizer import LoadedTokenizer, load_tokenizer
from stepfuse.actors.retrieval.inputs import PoolingInputs
from stepfuse.actors.retrieval.judging import JudgingPrompt
from stepfuse.actors.vocabulary import Vocabulary
from stepfuse.config.errors import ConfigError, ModelError, explain
from stepfuse.config.log import log
from stepfuse.config.long_work import off_thread, result_of
from stepfuse.config.settings import SamplingDefaults, Settings
from stepfuse.runtime.engine.messages import EngineInfo
from stepfuse.runtime.models.files import read_json
from stepfuse.runtime.models.pooling_spec import PoolingSpec


class ModelParts(NamedTuple):
    info: EngineInfo
    """A `ModelInfo`, if the model has a decoder's vocabulary and template."""
    pooling: PoolingInputs | None


class TextSide:
    def __init__(self, folder: Path, settings: Settings, spec: PoolingSpec | None) -> None:
        self._folder, self._settings, self._spec = folder, settings, spec
        self._config = config = read_json(folder / "config.json")
        generation = read_json(folder / "generation_config.json")
        self._defaults = _defaults(generation, settings.sampling)
        self._configs = (generation, config, config.get("text_config") or {})
        self._declared = self._configs[-1].get("vocab_size") or config.get("vocab_size")
        self._thread = ThreadPoolExecutor(1)
        self.tokenizer = self._thread.submit(
            load_tokenizer, folder, settings.model.trust_remote_code
        )
        self._early = None
        if not (spec and spec.is_encoder):
            self._early = self._thread.submit(self._vocabulary, self._declared)
        if not (folder / "tokenizer.json").exists():
            # It may well be refused, which shouldn't wait for the weights.
            result_of(self.tokenizer)

    def parts(self, info: EngineInfo) -> ModelParts:
        """Call it on the device thread, once the engine is open."""
        from stepfuse.runtime.models.vision import TEXT_MODELS

        tokenizer, settings = result_of(self.tokenizer), self._settings
        unused = {"sampling": settings.sampling != SamplingDefaults()}
        unused["model.chat_template"] = settings.model.chat_template is not None and not self._early
        if not info.generates and (name := next(filter(unused.get, unused), None)):
            raise ConfigError(f"{name} can't be used: this model doesn't generate text")
        if self._early:
            images = info.why_no_images or _image_processor(self._folder, self._config, settings)
            sighted = self._config.get("model_type") in TEXT_MODELS
            info = off_thread(partial(self._model_info, info, images, sighted))
        return ModelParts(info, self._pooling(self._spec, tokenizer, info) if self._spec else None)

    def close(self) -> None:
        result_of(self._thread.submit(lambda: None))
        self._thread.shutdown()

    def _model_info(
        self, info: EngineInfo, images: ImageProcessor | str, sighted: bool
    ) -> ModelInfo:
        assert self._early
        tokenizer, settings = self.tokenizer.result().wrapper, self._settings
        if self._declared == info.vocab_size:
            vocabulary = self._early.result()
        else:  # a few architectures pad their heads, or name the size otherwise
            vocabulary = self._vocabulary(info.vocab_size)
        if lacking := vocabulary.unembedded:
            log.warning(
                f"the model has no embedding for {len(lacking)} of its tokenizer's tokens, "
                f"such as {lacking[0]!r}, so their text is spelt with other tokens"
            )
        # A model that was made for images may have its template only among its processor's files.
        if (sighted or not tokenizer.has_chat_template) and (
            own := read_json(self._folder / "chat_template.json").get("chat_template")
        ):
            tokenizer.chat_template, tokenizer.has_chat_template = own, True
        denoises = info.context != "causal"
        return ModelInfo(
            **msgspec.structs.asdict(info),
            vocabulary=vocabulary,
            chat=ChatFormat(Template(tokenizer, settings.model.chat_template, sighted), vocabulary),
            defaults=self._defaults,
            whitespace=settings.grammar.whitespace,
            image_processor=images,
            mask_token=_mask_token(self._config, tokenizer, info) if denoises else None,
            denoising=settings.denoising,
        )

    def _pooling(
        self, spec: PoolingSpec, tokenizer: LoadedTokenizer, info: EngineInfo
    ) -> PoolingInputs:
        if spec.kind == "rerank" and info.dimensions != 1:
            raise ModelError(f"this model gives {info.dimensions} scores, and a reranker has one")
        judging = None
        if spec.kind == "rerank" and isinstance(info, ModelInfo):
            template = Template(tokenizer.wrapper, self._settings.model.chat_template, False)
            judging = JudgingPrompt(template, info.vocabulary, self._config["model_type"])
        stated = spec.max_tokens or tokenizer.wrapper.model_max_length
        limit = int(min(info.max_context, self._settings.model.max_context or stated))
        return PoolingInputs(spec, tokenizer.backend, (info.vocab_size, limit), judging)

    def _vocabulary(self, size: Any) -> Vocabulary:
        return _vocabulary(self.tokenizer.result(), size, self._configs)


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
