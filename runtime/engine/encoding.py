"""Gives the vision encoder a part of each round, for the rows that wait on their images."""

import time
from collections.abc import Iterator

from stepfuse.config.log import log
from stepfuse.runtime.engine.rows import Row
from stepfuse.runtime.engine.scheduler import Scheduler
from stepfuse.runtime.models.vision import VisionEncoder

SECONDS_A_ROUND = 0.1


class ImageQueue:
    """Images are encoded in the order of their rows' places."""

    def __init__(self, encoder: VisionEncoder, scheduler: Scheduler) -> None:
        self._encoder, self._scheduler = encoder, scheduler
        scheduler.is_encoded = encoder.has

    def advance(self) -> Iterator[tuple[Row, str]]:
        """Yields each row whose image failed, with the reason. The KV is not touched."""
        encoder, scheduler = self._encoder, self._scheduler
        rows = (row for row in scheduler.placed() if row.open.images and row.sequence.entries)
        wanted = [(row, image) for row in rows for image in scheduler.next_images(row)]
        encoder.keep([image for _, image in wanted])
        deadline = time.monotonic() + SECONDS_A_ROUND
        for row, image in wanted:
            if row.step and not encoder.has(image):
                row.began = row.began or time.monotonic()
                try:
                    encoder.advance(image, deadline)
                except Exception as error:
                    log.error("the vision encoder failed", exc_info=error)
                    yield row, str(error)
                if time.monotonic() >= deadline:
                    return
