"""Loads a model: its engine, and what the event loop knows of it."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from stepfuse.actors.models.text_side import TextSide
from stepfuse.actors.models.tokenizer import LoadedTokenizer, load_tokenizer
from stepfuse.actors.retrieval.inputs import PoolingInputs
from stepfuse.config.errors import ConfigError, ModelError, RanksLost
from stepfuse.config.log import log
from stepfuse.config.presets import Composition, resolve
from stepfuse.config.progress import off_thread, result_of
from stepfuse.config.settings import DraftMethod, ModelSettings, Settings
from stepfuse.runtime.backends import startup
from stepfuse.runtime.distributed.launcher import is_follower
from stepfuse.runtime.distributed.membership import leading
from stepfuse.runtime.engine.messages import EngineInfo, NoRoomForModel
from stepfuse.runtime.engine.rank_process import run_launched
from stepfuse.runtime.models.files import locate, locate_configs
from stepfuse.runtime.models.heads.methods import method_for, refuse_head_as_model
from stepfuse.runtime.models.pooling_spec import Kind, pooling_spec

if TYPE_CHECKING:
    from stepfuse.runtime.engine.core import Engine
    from stepfuse.runtime.engine.rank_assembly import RankAssembly
    from stepfuse.runtime.engine.resources import SharedResources


class ModelParts(NamedTuple):
    info: EngineInfo
    """A `ModelInfo`, if the model has a decoder's vocabulary and template."""
    pooling: PoolingInputs | None


class Supervision(NamedTuple):
    """What a model on several ranks needs of its runtime. Any thread may call either."""

    submit: Callable[[Callable[[], None]], None]
    """Has the device thread call a function between two rounds."""
    on_lost: Callable[[RanksLost], None]


@contextmanager
def load(
    settings: Settings,
    resources: "Callable[[], SharedResources] | None" = None,
    supervision: Supervision | None = None,
) -> Iterator[tuple["Engine", ModelParts]]:
    """Enter and leave this on the device thread. Other threads do all that needs no MLX.

    Without `supervision`, this process holds the whole model.
    """
    with _located(settings, supervision) as (folder, ranks), ExitStack() as stack:
        name = settings.model.id
        # The hub's cache names a folder by its commit.
        commit = {"commit": folder.name} if folder.parent.name == "snapshots" else {}
        log.info("loading", model=name, **commit)
        off_thread(partial(refuse_head_as_model, folder, name))
        spec = off_thread(partial(pooling_spec, folder, name))
        startup.import_mlx_lm()
        from stepfuse.runtime.engine.assembly import open_engine

        shared, draft_folder = resources() if resources else None, None
        # The text side takes about as long as a small model's weights.
        with closing(TextSide(folder, settings, spec)) as text:
            if not (spec and spec.is_encoder):
                draft_folder = off_thread(partial(_draft_folder, settings, folder, text.tokenizer))
            try:
                engine, info = stack.enter_context(
                    open_engine(folder, settings, draft_folder, spec, shared, ranks)
                )
            except NoRoomForModel:
                result_of(text.tokenizer)  # no model should make way for one that can't load
                raise
            parts = [ModelParts(*text.parts(info))]
        del text
        yield engine, parts.pop()  # whoever takes them frees them, before the memory is given back


@contextmanager
def _located(
    settings: Settings, supervision: Supervision | None
) -> Iterator[tuple[Path, "RankAssembly | None"]]:
    """Gives the model's folder, and keeps any ranks that share the model together meanwhile."""
    chosen, trusted = settings.model, settings.model.trust_remote_code
    locate = partial(off_thread, partial(locate_model, chosen.id, trusted, chosen.revision))
    if not (supervision and settings.distributed.split):
        yield locate(), None
        return
    with leading(settings, supervision.on_lost) as ring:
        startup.import_mlx_lm()
        from stepfuse.runtime.distributed.agreement import agreed_model
        from stepfuse.runtime.engine.rank_assembly import RankAssembly

        yield agreed_model(ring, settings, locate), RankAssembly(ring, settings, supervision.submit)


def follow_unless_first(settings: Settings) -> None:
    """In a rank of mlx.launch's other than 0, it follows rank 0 and then ends the process."""
    if is_follower(settings):
        run_launched(settings)


def import_libraries() -> None:
    """Imports what every load needs."""
    startup.import_mlx_lm()
    import stepfuse.runtime.engine.assembly  # noqa: F401


def fetch_files(settings: Settings) -> None:
    """Downloads the model and its drafter, unless they are here."""
    chosen = settings.model
    locate_model(chosen.id, chosen.trust_remote_code, chosen.revision)
    if (drafter := getattr(settings.composition.draft, "model", None)) and drafter != chosen.id:
        locate(drafter, chosen.trust_remote_code)


def kind_of_model(chosen: ModelSettings) -> tuple[Kind, bool]:
    """Also says whether it may generate text."""
    spec = pooling_spec(locate_configs(chosen.id, chosen.revision), chosen.id)
    return (spec.kind, not spec.is_encoder) if spec else ("generation", True)


def locate_model(name: str, with_code: bool = False, revision: str | None = None) -> Path:
    if not name:
        raise ConfigError("model.id is not set: name a model on the hub, or a folder")
    return locate(name, with_code, revision)


def composition_for(settings: Settings) -> Composition:
    """As it resolves on this device, for a model that the device's kernels can serve."""
    return resolve(settings.composition, startup.start().kind)


def drafts_with_head(settings: Settings) -> bool:
    """Whether the drafter is known to be a head, without downloading it."""
    chosen = settings.composition.draft
    name = getattr(chosen, "model", None)
    method: DraftMethod = getattr(chosen, "method", None) or "auto"
    if name and Path(name).expanduser().is_dir():
        method = method_for(locate(name), method)
    return not name or method not in ("auto", "model")


def _draft_folder(settings: Settings, own: Path, target: Future[LoadedTokenizer]) -> Path | None:
    chosen = settings.composition.draft
    if not (name := getattr(chosen, "model", None)):
        return None
    if name == settings.model.id:
        return own  # model.revision is of this repository alone
    first = target.result()
    try:
        folder = locate(name, trusted := settings.model.trust_remote_code)
        if method_for(folder, getattr(chosen, "method", None) or "auto") != "model":
            return folder  # a head has no tokenizer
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
