"""The steps of a load that all ranks take together. Each calls them in the order they have here."""

import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import mlx.core as mx
from msgspec.structs import replace

from stepfuse.config.errors import ModelError
from stepfuse.config.log import log
from stepfuse.config.presets import Composition
from stepfuse.config.settings import Settings, byte_count
from stepfuse.runtime.backends.portable.backend import Backend
from stepfuse.runtime.cache.block_pool import Budget
from stepfuse.runtime.cache.store import Store
from stepfuse.runtime.cache.stores import stores_for
from stepfuse.runtime.distributed.agreement import number_for
from stepfuse.runtime.distributed.leader import Leader
from stepfuse.runtime.distributed.mirrors import MirroredAdapters, MirroredKind
from stepfuse.runtime.distributed.replica import Replica, WholeModel
from stepfuse.runtime.distributed.ring import Ring
from stepfuse.runtime.distributed.splitting import Open, Split, into_shards, into_stages
from stepfuse.runtime.engine.messages import RanksInfo
from stepfuse.runtime.engine.runner import ModelRunner
from stepfuse.runtime.loading import placement
from stepfuse.runtime.models.adapters import adaptable_shapes
from stepfuse.runtime.models.footprint import Footprint, footprint, require_room
from stepfuse.runtime.models.loading import Model
from stepfuse.runtime.models.stored import StoredModel

Submit = Callable[[Callable[[], None]], None]
"""Has the device thread call a function between two rounds."""


class RankAssembly:
    _split: Split
    _whole: WholeModel
    _replica: Replica
    _leader: Leader

    def __init__(self, ring: Ring, settings: Settings, submit: Submit | None = None) -> None:
        self._ring, self._settings, self._submit = ring, settings, submit
        self._neighbours: list[int] = []
        """The other ranks that take from the same memory."""
        self._counted: list[int] = []
        """For each group, the layers that rank 0 counts against the budget."""

    @property
    def info(self) -> RanksInfo:
        ring, mode = self._ring, self._settings.distributed.split
        return RanksInfo(str(mode), ring.size, ring.group.backend, self._split.layers)

    def open_share(self, whole: StoredModel, open_model: Open, beside: int = 0) -> StoredModel:
        """Uses `whole` up. This rank will hold `beside` bytes of other weights."""
        ring, backend = self._ring, whole.backend
        self._whole = WholeModel([], adaptable_shapes(whole.module))
        place = number_for([socket.gethostname(), mx.device_info().get("uuid")])
        places = enumerate(ring.gather([place]))
        self._neighbours = [at for at, own in places if own == [place] and at != ring.rank]
        if ring.is_pipeline:
            ranks = ring.gather([self._memory(backend), beside])
            self._split = into_stages(whole, ring, [free for free, _ in ranks], ranks[0][1])
        else:
            self._split = into_shards(whole, ring, open_model, bool(self._settings.model.quantize))
            self._split.share.side_by_side = ring.side_by_side
        source = open_model(share=self._split.share)
        own = footprint(f"rank {ring.rank}'s weights", source, backend)
        held = ring.gather([own.held + beside])
        if others := sum(held[at][0] for at in self._neighbours):
            require_room(
                [own, Footprint("the other ranks here", others, others)], source.dtype, backend
            )
        ring.gather()  # nobody reads a weight before all know that theirs will fit
        log.info("sharing out the model", mode=self.info.mode, layers=self._split.layers)
        return source

    def pack(self, model: Model, composition: Composition, backend: Backend) -> placement.Loaded:
        """All ranks take rank 0's word on using the attention kernels, and on compiling."""
        assert model.survey
        own = model.layers(composition.kv)
        choices = placement.is_direct(composition, own, backend), composition.compiled_decode
        is_direct, compiles = map(bool, self._ring.gather(choices)[0])
        every = self._split.survey.coded(composition.kv, model.folder)
        self._whole = self._whole._replace(layers=every)
        if is_direct and (obstacle := backend.direct_obstacle(own)):
            raise ModelError(f"rank {self._ring.rank} can't use the attention kernels: {obstacle}")
        composition = replace(composition, compiled_decode=compiles)
        try:
            loaded = placement.packed(
                model, own, composition, backend.direct() if is_direct else backend, None
            )
        except placement.Unpackable as reason:
            raise ModelError(f"this {model.kind} model can't be shared out: {reason}") from None
        assert loaded.options
        self._replica = Replica(
            self._whole, model.share, loaded.forward, loaded.loras, loaded.options
        )
        return loaded._replace(layers=every)

    def tightest(self, budget: Budget) -> Budget:
        """Takes this rank's budget for KV, as if it had its machine to itself."""
        memory, groups = self._settings.memory, self._replica.forward.groups
        is_set = memory.budget is not None or memory.kv_budget is not None
        own = budget.limit if is_set else budget.limit // (1 + len(self._neighbours))
        ranks = self._ring.gather([max(own, 1), *(groups[spec] for spec in self._whole.groups)])
        budget.limit, self._counted = counted_layers(ranks)
        return budget

    def replica(self) -> Replica:
        """For every rank but the first."""
        replica: Replica = vars(self).pop("_replica")
        return replica

    def runner(
        self, loaded: placement.Loaded, composition: Composition, budget: Budget, stack: ExitStack
    ) -> ModelRunner:
        """For rank 0."""
        leader = self._leader = Leader(self._ring, replica := self.replica())
        stack.callback(leader.close)
        stores: list[Store] = []
        for group, (spec, count) in enumerate(zip(self._whole.groups, self._counted, strict=True)):
            kv, states = (
                MirroredKind(leader, group, kind.fixed)
                for kind in (replica.options.kv_tensors, replica.options.state_tensors)
            )
            options = replica.options._replace(kv_tensors=kv, state_tensors=states)
            stores += stores_for([spec] * count, composition, options, budget)
        head, sizes = loaded.network.head, (loaded.model.vocabulary,) * 2
        return ModelRunner(leader, head, MirroredAdapters(leader), stores, budget, sizes)

    def begin_serving(self) -> None:
        """For rank 0, once it has warmed up."""
        assert self._submit
        self._leader.begin_serving()
        self._ring.watchdog.on_quiet = partial(self._submit, self._leader.ping)

    def _memory(self, backend: Backend) -> int:
        free = backend.free_memory().size // (1 + len(self._neighbours))
        most = self._settings.memory.budget
        return free if most is None else min(free, byte_count(most))


def counted_layers(ranks: list[list[int]]) -> tuple[int, list[int]]:
    """Takes each rank's budget, followed by how many layers it has in each group.

    Returns the smallest budget, and a number of layers for each group. KV that fits in that budget
    when it is counted with those numbers fits on every rank.
    """
    least = min(budget for budget, *_ in ranks)
    scaled = [[-(-count * least // budget) for count in counts] for budget, *counts in ranks]
    return least, [max(group) for group in zip(*scaled, strict=True)]
