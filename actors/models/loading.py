"""Loads a model: its engine, and what the event loop knows of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from stepfuse.actors.models.files import locate_drafter, locate_model
from stepfuse.actors.models.text_side import ModelParts, TextSide
from stepfuse.config.errors import RanksLost
from stepfuse.config.log import log
from stepfuse.config.long_work import off_thread, result_of
from stepfuse.config.settings import Settings
from stepfuse.runtime.backends import startup
from stepfuse.runtime.distributed.membership import leading
from stepfuse.runtime.engine.messages import NoRoomForModel
from stepfuse.runtime.models.heads.methods import refuse_head_as_model
from stepfuse.runtime.models.pooling_spec import pooling_spec

if TYPE_CHECKING:
    from stepfuse.runtime.engine.core import Engine
    from stepfuse.runtime.loading.rank_assembly import RankAssembly
    from stepfuse.runtime.loading.resources import SharedResources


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
        from stepfuse.runtime.loading.assembly import open_engine

        shared, draft_folder = resources() if resources else None, None
        # The text side takes about as long as a small model's weights.
        with closing(TextSide(folder, settings, spec)) as text:
            if not (spec and spec.is_encoder):
                draft_folder = off_thread(partial(locate_drafter, settings, folder, text.tokenizer))
            try:
                engine, info = stack.enter_context(
                    open_engine(folder, settings, draft_folder, spec, shared, ranks)
                )
            except NoRoomForModel:
                result_of(text.tokenizer)  # no model should make way for one that can't load
                raise
            parts = [text.parts(info)]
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
        from stepfuse.runtime.loading.rank_assembly import RankAssembly

        yield agreed_model(ring, settings, locate), RankAssembly(ring, settings, supervision.submit)
