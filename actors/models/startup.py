"""What a command needs of `runtime/` before it opens a `Runtime`, or without one."""

from pathlib import Path

from stepfuse.config.presets import Composition, resolve
from stepfuse.config.settings import DraftMethod, Settings
from stepfuse.runtime.backends import startup
from stepfuse.runtime.distributed.launcher import is_follower
from stepfuse.runtime.loading.rank_process import run_launched
from stepfuse.runtime.models.files import locate
from stepfuse.runtime.models.heads.methods import method_for


def follow_unless_first(settings: Settings) -> None:
    """In a rank of mlx.launch's other than 0, it follows rank 0 and then ends the process."""
    if is_follower(settings):
        run_launched(settings)


def import_libraries() -> None:
    """Imports what every load needs."""
    startup.import_mlx_lm()
    import stepfuse.runtime.loading.assembly  # noqa: F401


def composition_for(settings: Settings) -> Composition:
    """As it resolves on this device, for a model that the device's kernels can serve."""
    return resolve(settings.composition, startup.start().kind)


def drafts_with_head(settings: Settings) -> bool:
    """Whether the drafter is known to be a head, without downloading it."""
    chosen = settings.composition.draft_table
    method: DraftMethod = chosen.method or "auto"
    if chosen.model and Path(chosen.model).expanduser().is_dir():
        method = method_for(locate(chosen.model), method)
    return not chosen.model or method not in ("auto", "model")
