"""A model with its KV stores and its rows. The target is one lane, and a drafter another."""

from dataclasses import dataclass, field

from stepfuse.runtime.cache.manager import Sequence
from stepfuse.runtime.cache.store import Store
from stepfuse.runtime.engine.costs import CostModel
from stepfuse.runtime.engine.messages import Open
from stepfuse.runtime.engine.scheduler import Row, Scheduler
from stepfuse.runtime.models.adapters import LoraWeights
from stepfuse.runtime.models.own_cache import OwnCacheForward
from stepfuse.runtime.models.packed import PackedForward
from stepfuse.runtime.models.vision import VisionEncoder


@dataclass
class ModelRunner:
    forward: PackedForward | OwnCacheForward
    stores: list[Store]
    scheduler: Scheduler
    costs: CostModel
    loras: LoraWeights
    encoder: VisionEncoder | None
    rows: dict[int, Row] = field(default_factory=dict)

    @property
    def waiting(self) -> bool:
        return any(row.step for row in self.rows.values())

    @property
    def has_windows(self) -> bool:
        return isinstance(self.forward, PackedForward) and any(
            store.forgets for store in self.stores
        )

    def sequence(self, opening: Open) -> Sequence:
        stops: tuple[int, ...] = ()
        if isinstance(self.forward, OwnCacheForward) and self.stores[0].forgets:
            # A repeat of the whole prompt must still feed its last token.
            stops = (*opening.borders, opening.prompt_length - 1)
        return Sequence(
            self.stores,
            opening.scope,
            may_persist=opening.may_persist,
            adapter=opening.adapter,
            images=opening.images,
            stops=stops,
            block_length=opening.block_length,
        )

    def place(self, row: Row) -> tuple[int, int]:
        """In this order, rows' slots are sliced rather than gathered."""
        if isinstance(self.forward, OwnCacheForward):
            return 0, 0
        table = row.sequence.block_tables[0]
        return table.pool.width, table.blocks[0].index
