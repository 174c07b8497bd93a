"""What the event loop knows of the loaded model, and how it is loaded."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from stepfuse.actors.media.eyes import Eyes
from stepfuse.actors.text.chat import ChatTemplate
from stepfuse.actors.text.vocabulary import Vocabulary
from stepfuse.config.errors import ConfigError, ModelError, explain
from stepfuse.config.log import log
from stepfuse.config.presets import Composition, resolve
from stepfuse.config.settings import DenoisingSettings, SamplingDefaults, Settings, Whitespace
from stepfuse.runtime import backend
from stepfuse.runtime.models.files import load_failure, locate, read_json
from stepfuse.runtime.steps import Traits

if TYPE_CHECKING:
    from stepfuse.runtime.engine import Engine


class Served(NamedTuple):
    traits: Traits
    vocabulary: Vocabulary
    template: ChatTemplate
    defaults: dict[str, Any]
    """Sampling values for requests that leave them out."""
    whitespace: Whitespace
    eyes: Eyes | str
    """Or why the model takes no images."""
    mask_token: int | None
    """Only a model that denoises has one."""
    denoising: DenoisingSettings


@contextmanager
def load(settings: Settings) -> Iterator[tuple["Engine", Served]]:
    """Enter and leave this on the device thread."""
    folder = locate_model(settings.model.id, trusted := settings.model.trust_remote_code)
    log.info("loading", model=settings.model.id)
    backend.import_mlx_lm()
    from stepfuse.runtime.assembly import open_engine
    from stepfuse.runtime.models.vision import TEXT_MODELS, rope_axes, why_blind

    config, generation = (
        read_json(folder / f"{name}.json") for name in ("config", "generation_config")
    )
    defaults, sighted = (
        _defaults(generation, settings.sampling),
        config.get("model_type") in TEXT_MODELS,
    )
    # The text side needs no MLX, and takes about as long as a small model's weights.
    with ThreadPoolExecutor(1) as aside, ExitStack() as stack:
        tokenizing = aside.submit(_tokenizer, folder, trusted)
        sources = (generation, config, config.get("text_config") or {})
        size = sources[-1].get("vocab_size") or config.get("vocab_size")
        early = aside.submit(lambda: _vocabulary(tokenizing.result(), size, sources))
        draft_folder = _draft_folder(settings, tokenizing)
        engine, traits = stack.enter_context(open_engine(folder, settings, draft_folder))
        tokenizer = tokenizing.result()
        right = size == traits.vocabulary
        vocabulary = early.result() if right else _vocabulary(tokenizer, traits.vocabulary, sources)
        aside.shutdown()
        if sighted and (own := read_json(folder / "chat_template.json").get("chat_template")):
            tokenizer.chat_template, tokenizer.has_chat_template = own, True
        yield (
            engine,
            Served(
                traits,
                vocabulary,
                ChatTemplate(tokenizer, vocabulary, settings.model.chat_template, sighted),
                defaults,
                settings.grammar.whitespace,
                why_blind(folder) or Eyes(folder, rope_axes(config) is None, settings.media),
                None if traits.context == "causal" else _mask_token(config, tokenizer, traits),
                settings.denoising,
            ),
        )


def locate_model(name: str, with_code: bool = False) -> Path:
    if not name:
        raise ConfigError("model.id is not set: name a model on the hub, or a folder")
    return locate(name, with_code)


def composition_for(settings: Settings) -> Composition:
    """As it resolves on this device, for a model that the device's kernels can serve."""
    return resolve(settings.composition, backend.start().kind)


def _draft_folder(settings: Settings, target: Future[Any]) -> Path | None:
    chosen = settings.composition.draft
    if not (name := getattr(chosen, "model", None)):
        return None
    folder = locate(name, trusted := settings.model.trust_remote_code)
    ours, theirs = (
        {id: text for text, id in t.get_vocab().items()}
        for t in (target.result(), _tokenizer(folder, trusted))
    )
    # One may have control tokens that the other lacks. The ordinary tokens must all agree.
    for token in sorted((ours.keys() & theirs.keys()) | set(range(target.result().vocab_size))):
        if ours.get(token) != theirs.get(token):
            raise ConfigError(
                f"composition.draft.model: {name} has another vocabulary: token {token} is "
                f"{theirs.get(token)!r} there, and {ours.get(token)!r} in {settings.model.id}"
            )
    return folder


def _mask_token(config: dict[str, Any], tokenizer: Any, traits: Traits) -> int:
    from stepfuse.runtime.models.denoisers import LLADA_MASK_TOKEN

    for token in (config.get("mask_token_id"), tokenizer.mask_token_id, LLADA_MASK_TOKEN):
        if token is not None and token in range(traits.vocabulary):
            return int(token)
    raise ModelError("the model has no mask token: set mask_token_id in its config.json")


def _tokenizer(folder: Path, trusted: bool) -> Any:
    from mlx_lm.utils import load_tokenizer

    try:
        tokenizer = load_tokenizer(folder, {"trust_remote_code": trusted})
        if tokenizer.backend_tokenizer.get_vocab_size(with_added_tokens=False) < 16:
            raise ValueError("its vocabulary file is missing")
    except Exception as error:
        raise load_failure(f"can't load the tokenizer in {folder}", error) from error
    return tokenizer


def _vocabulary(tokenizer: Any, size: Any, configs: Iterable[dict[str, Any]]) -> Vocabulary:
    eos = set(tokenizer.eos_token_ids)
    for config in configs:
        declared = config.get("eos_token_id")
        eos.update(declared if isinstance(declared, list) else [declared])
    return Vocabulary(
        tokenizer.backend_tokenizer, size, {each for each in eos if each in range(size)}
    )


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
