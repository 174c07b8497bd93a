"""Gets the next mask of each row whose burst is inside a grammar. No MLX here."""

from collections.abc import Iterator

from msgspec.structs import replace

from stepfuse.runtime.engine.messages import Failure
from stepfuse.runtime.engine.rows import Row


def renew_masks(rows: list[Row]) -> Iterator[tuple[Row, Failure]]:
    """Puts each row's new mask in its step. Yields the rows whose grammar has failed."""
    sources = {row: row.step.next_masks for row in rows if row.step and row.step.next_masks}
    if not sources:
        return
    masks = next(iter(sources.values())).masks_of(list(sources.values()))
    for row, mask in zip(sources, masks, strict=True):
        if isinstance(mask, Failure):
            yield row, mask
        elif row.step:
            row.step = replace(row.step, masks=(mask,))
