"""Puts drafts into the model's next forward, with no trip to the rows' actors."""

import time
from typing import Any

from msgspec.structs import replace

from stepfuse.runtime.engine.drafting.drafter import Drafter
from stepfuse.runtime.engine.drafting.jobs import UNREAD, DraftRequest, Drafts
from stepfuse.runtime.engine.rows import Logits, Row, Work
from stepfuse.runtime.engine.samples import Samples
from stepfuse.runtime.engine.scheduler import Scheduler
from stepfuse.runtime.sampling.arrays import OnDevice
from stepfuse.runtime.sampling.penalties import counts_tokens


class DraftRounds:
    """A worker calls `hold_places` before it plans, `start` before it builds, and then `finish`."""

    def __init__(self, drafter: Drafter, scheduler: Scheduler, arrays: OnDevice) -> None:
        """`arrays` are those of the model's own samples."""
        self._drafter, self._scheduler, self._arrays = drafter, scheduler, arrays
        # If only one of the two is replayed, the drafts must go through the host.
        self._shares_tokens = type(arrays) is type(drafter.sampler.arrays)
        self._unread: list[Drafts] = []
        self._tokens: dict[Row, tuple[int, ...]] = {}

    def hold_places(self) -> None:
        """Lets the scheduler see how many tokens each row will bring."""
        self._drafter.note_round()
        for row in self._scheduler.placed():
            row.drafter_rests = bool(row.draft) and self._drafter.rests(row)
            if not row.logits:
                row.drafted = (0,) * row.room_for_drafts(self._scheduler.border)

    def run_ahead(self, rows: list[Row], samples: Samples) -> None:
        """Starts on the rows' next drafts before their samples are read, if the drafter can.

        The device then drafts while the host settles the last forward and builds the next.
        """
        rows = [
            row
            for row in rows
            if row.wants_drafts
            and row.answered
            and row.given + 1 < row.granted
            and row.sequence.behind == 0
            and row.sequence.writable  # or its last page may be copied without its proposals
            and not counts_tokens(row.open.sampling)
        ]
        if rows and self._shares_tokens and self._drafter.can_run_ahead(rows):
            most = max(row.draft for row in rows)
            requests = [_request(row, most)._replace(known=(UNREAD,)) for row in rows]
            self._unread = [self._drafter.start(requests, samples.verification(rows))]

    def note_samples_read(self) -> None:
        """Drafts that ran ahead had to wait for those, so their own time begins now."""
        for drafts in self._unread:
            drafts.began = drafts.began and time.perf_counter()

    def start(self, work: list[Work], sampled: Any) -> tuple[dict[Row, list[int]], Any]:
        """Starts on the drafts of the rows that hold places for some.

        Returns each row's as codes of `NextTokens`, and `sampled` with the tokens for those added.
        """
        rows = [item.row for item in work if item.completes and item.row.drafted and not item.ahead]
        begun = {row for drafts in self._unread for row in (*drafts.jobs, *drafts.waiting)}
        if requests := [_request(row, len(row.drafted)) for row in rows if row not in begun]:
            for drafts in self._unread:
                drafts.began = None
            self._unread.append(self._drafter.start(requests))
        parts = [] if sampled is None else [sampled]
        codes: dict[Row, list[int]] = {}
        for drafts in self._unread if self._shares_tokens else ():
            first = sum(map(len, parts))
            codes |= {row: [~(first + at) for at in job.places] for row, job in drafts.jobs.items()}
            parts += drafts.tokens
        if not self._shares_tokens:
            codes = {row: list(tokens) for row, tokens in self._read().items()}
        codes = {row: codes[row][: len(row.drafted)] for row in rows if row in codes}
        for row in rows:
            row.drafted = row.drafted[: len(codes.get(row, ()))]
        if not codes:
            self.drop_unused()
        return codes, self._arrays.joined(parts) if parts else None

    def finish(self, logits: dict[Row, Logits]) -> None:
        """Waits for the drafts. Those from the first that would end a burst aren't verified."""
        for row, tokens in self._read().items():
            if row.step and row.drafted and row in logits:
                places, own = len(row.drafted), logits[row]
                ends = (at for at, token in enumerate(tokens[:places]) if token in row.step.until)
                row.drafted = tokens[: next(ends, places)]
                logits[row] = replace(own, size=own.size - places + len(row.drafted))
        self.drop_unused()

    def drop_unused(self) -> None:
        self._unread, self._tokens = [], {}

    def forget(self) -> None:
        self.drop_unused()
        self._drafter.forget()

    def _read(self) -> dict[Row, tuple[int, ...]]:
        while self._unread:
            self._tokens |= self._drafter.read(self._unread.pop(0))
        return self._tokens


def _request(row: Row, count: int) -> DraftRequest:
    mask = row.step.masks[0] if row.step and row.step.masks else None
    return DraftRequest(row, count, masks=(mask, mask))
