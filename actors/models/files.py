"""Finds the folders of a model and of its drafter, and downloads what isn't here."""

from concurrent.futures import Future
from pathlib import Path

from stepfuse.actors.models.tokenizer import LoadedTokenizer, load_tokenizer
from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.config.settings import Settings
from stepfuse.runtime.models.files import locate
from stepfuse.runtime.models.heads.methods import method_for


def locate_model(name: str, with_code: bool = False, revision: str | None = None) -> Path:
    if not name:
        raise ConfigError("model.id is not set: name a model on the hub, or a folder")
    return locate(name, with_code, revision)


def fetch_files(settings: Settings) -> None:
    """Downloads the model and its drafter, unless they are here."""
    chosen = settings.model
    locate_model(chosen.id, chosen.trust_remote_code, chosen.revision)
    if (drafter := settings.composition.draft_table.model) and drafter != chosen.id:
        locate(drafter, chosen.trust_remote_code)


def locate_drafter(settings: Settings, own: Path, target: Future[LoadedTokenizer]) -> Path | None:
    """Refuses a draft model whose vocabulary isn't the target's. `own` is the target's folder."""
    chosen = settings.composition.draft_table
    if not (name := chosen.model):
        return None
    if name == settings.model.id:
        return own  # model.revision is of this repository alone
    first = target.result()
    try:
        folder = locate(name, trusted := settings.model.trust_remote_code)
        if method_for(folder, chosen.method or "auto") != "model":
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
