"""A model with its KV stores and its rows. The target is one lane, and a drafter another."""

from dataclasses import dataclass, field

from stepfuse.runtime.cache.manager import Sequence
from stepfuse.runtime.cache.store import Store
from stepfuse.runtime.engine.costs import CostModel
from stepfuse.runtime.engine.messages import Open
from stepfuse.runtime.engine.scheduler import Row, Scheduler
from stepfuse.runtime.models.adapters import Bank
from stepfuse.runtime.models.own_cache import UnpackedForward
from stepfuse.runtime.models.packed import Forward
from stepfuse.runtime.models.vision import Tower


@dataclass
class Lane:
    forward: Forward | UnpackedForward
    stores: list[Store]
    scheduler: Scheduler
    costs: CostModel
    bank: Bank
    tower: Tower | None
    rows: dict[int, Row] = field(default_factory=dict)

    @property
    def waiting(self) -> bool:
        return any(row.step for row in self.rows.values())

    @property
    def has_windows(self) -> bool:
        return isinstance(self.forward, Forward) and any(store.forgets for store in self.stores)

    def sequence(self, opening: Open) -> Sequence:
        stops: tuple[int, ...] = ()
        if isinstance(self.forward, UnpackedForward) and self.stores[0].forgets:
            # A repeat of the whole prompt must still feed its last token.
            stops = (*opening.borders, opening.prompt_length - 1)
        return Sequence(
            self.stores,
            opening.scope,
            lasting=opening.lasting,
            adapter=opening.adapter,
            pictures=opening.pictures,
            stops=stops,
            block_length=opening.block_length,
        )

    def place(self, row: Row) -> tuple[int, int]:
        """In this order, rows' slots are sliced rather than gathered."""
        if isinstance(self.forward, UnpackedForward):
            return 0, 0
        holding = row.sequence.shelved[0]
        return holding.shelf.width, holding.cells[0].index
