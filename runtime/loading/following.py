"""Loads the share of a rank that doesn't serve, and has it follow rank 0."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import NoReturn

from stepfuse.config.errors import StepfuseError
from stepfuse.config.log import log
from stepfuse.config.presets import resolve
from stepfuse.config.settings import Settings
from stepfuse.runtime.backends.selection import current_backend
from stepfuse.runtime.cache import handover
from stepfuse.runtime.distributed.agreement import agreed_model
from stepfuse.runtime.distributed.follower import obey_messages
from stepfuse.runtime.distributed.replica import Replica
from stepfuse.runtime.distributed.ring import Ring, Stopped
from stepfuse.runtime.engine.loop import drop_locals
from stepfuse.runtime.loading.rank_assembly import RankAssembly
from stepfuse.runtime.loading.resources import SharedResources
from stepfuse.runtime.models.files import locate
from stepfuse.runtime.models.footprint import footprint
from stepfuse.runtime.models.loading import Model
from stepfuse.runtime.models.stored import open_target, rounds_activations


def follow(ring: Ring, settings: Settings) -> bool:
    """Returns once rank 0 has stopped it, and says whether the model had loaded."""
    has_loaded = False
    with ExitStack() as stack:
        resources = SharedResources(settings, stack)
        stack.callback(resources.give_back)
        stack.callback(handover.synchronize)
        with suppress(Stopped):
            try:
                replicas = [_load(ring, settings, resources, stack)]
            except Exception as error:
                _report(ring, error)
            has_loaded = True
            log.info("following rank 0")
            obey_messages(ring, replicas.pop(), current_backend().give_back_memory)
    return has_loaded


def _load(ring: Ring, settings: Settings, resources: SharedResources, stack: ExitStack) -> Replica:
    chosen, backend, ranks = settings.model, current_backend(), RankAssembly(ring, settings)
    trusted = chosen.trust_remote_code
    folder = agreed_model(ring, settings, partial(locate, chosen.id, trusted, chosen.revision))
    open_model = partial(open_target, folder, chosen, backend)
    rounds = rounds_activations(chosen, source := open_model(), backend)
    source = ranks.open_share(source, open_model)
    own = footprint(f"rank {ring.rank}'s weights", source, backend)
    weights = stack.enter_context(resources.holding([own], source.dtype))
    ranks.pack(Model(source), resolve(settings.composition, backend.device.kind), backend)
    backend.give_back_memory()
    if rounds:
        backend.round_activations()
    ranks.tightest(resources.kv_budget(weights))
    return ranks.replica()


def _report(ring: Ring, error: Exception) -> NoReturn:
    """Logs why the load failed, and tells rank 0. If that failed too, a local rank keeps quiet."""
    drop_locals(error)
    say = partial(log.error, str(error), exc_info=not isinstance(error, StepfuseError) and error)
    if not ring.settings.local_ranks:
        say()
    earlier = ring.receive().body
    if ring.settings.local_ranks:
        say()
    ring.give_up(earlier)
