"""What the drafters of all heads do: they read the hidden states that a row's forwards left."""

from array import array
from hashlib import blake2b
from typing import Any, cast

import numpy as np

from stepfuse.runtime.backends.attention import PoolRows
from stepfuse.runtime.cache.hidden import HiddenStates
from stepfuse.runtime.engine.drafting.drafter import Drafter
from stepfuse.runtime.engine.drafting.jobs import UNREAD, DraftRequest, DraftState, Job
from stepfuse.runtime.engine.input_batch import Span
from stepfuse.runtime.engine.rows import Row
from stepfuse.runtime.models.replayed import HEAD_ROWS
from stepfuse.runtime.sampling.arrays import Verification


class HeadDrafter(Drafter):
    """Its KV has one slot for each of the row's hidden states, from the first that the row has."""

    _LEAD = 0
    """A slot's token lies this far past its hidden state."""

    def can_run_ahead(self, rows: list[Row]) -> bool:
        """Only a replayed forward can learn its positions on the device."""
        if not (replayed := self.runner.replayed) or len(rows) > HEAD_ROWS:
            return False
        more = 1 + max(row.draft for row in rows) + max(len(row.proposed) for row in rows)
        longest = max(len(row.sequence.tokens) for row in rows) + more
        return longest < replayed.positions and len(rows) * more <= replayed.most_tokens

    def _first(self, row: Row) -> int:
        return cast(HiddenStates, row.sequence.entries[-1]).first

    def _scope(self, row: Row, first: int) -> str:
        """Its KV also depends on the tokens before those that it has."""
        before = row.sequence.tokens[: first + self._LEAD].tobytes()
        return f" after {blake2b(before, digest_size=16).hexdigest()}"

    def _follow(self, request: DraftRequest, state: DraftState) -> int:
        row, own = request.row, request.row.sequence
        if not own.entries or (first := self._first(row)) >= own.length:
            return 0
        if (guessed := own.behind + len(request.known) - 1) >= self._options.drafts:
            return 0
        if first != state.first:
            self._release(row)
            self.runner.batch.remove(state.sequence)
            state.sequence, state.first = self._sequence(row, self._scope(row, first)), first
            state.agreed = 0
        sequence, real = state.sequence, own.length - first
        if state.source is not own.entries[-1] or len(sequence.tokens) != real:
            state.guesses, state.block, state.source = [], None, own.entries[-1]
            sequence.length = min(sequence.length, real - self._LEAD)
        state.agreed = min(state.agreed, real)  # a row that began again may not have come as far
        start = first + self._LEAD + state.agreed
        tokens = own.tokens[start:] + array("i", request.known)
        state.align(tokens[: real - state.agreed], tokens[real - state.agreed :].tolist())
        state.agreed = min(real, len(own.tokens) - first - self._LEAD)
        sequence.length = min(sequence.length, real + self._LEAD * (guessed - 1))
        state.ran_ahead = False
        return min(request.most, self._options.drafts - guessed)

    def _settle(self, row: Row, state: DraftState, tokens: tuple[int, ...]) -> None:
        sequence, state.guesses, state.block = state.sequence, [], None
        if state.ran_ahead and sequence.entries:
            # The slots of the accepted tokens were made from the row's own states.
            sequence.tokens[len(sequence.tokens) - self._LEAD :] = array(
                "i", tokens[: len(tokens) - 1 + self._LEAD]
            )
            sequence.length = len(sequence.tokens)
        sequence.length, state.ran_ahead = min(sequence.length, len(sequence.tokens)), False

    def _reserve(self, job: Job) -> bool:
        return self._reserve_hidden(job) and super()._reserve(job)

    def _reserve_hidden(self, job: Job) -> bool:
        """Makes room for its guesses at the row's next states."""
        row = job.request.row
        if UNREAD not in job.request.known:
            row.logits = None  # any forward that ran ahead wrote its state there
        more = len(job.request.known) + len(row.proposed) * (UNREAD in job.request.known)
        return self._memory.reserve(row.sequence, len(row.sequence.tokens) + more + job.count)

    def _hidden(self, jobs: list[Job], sizes: list[int], following: bool = False) -> list[PoolRows]:
        """Where the states of the rows' next slots lie, or the one state that follows those."""
        counts = np.array(sizes)
        firsts = counts.cumsum() - counts
        starts = np.array([job.state.first + job.state.sequence.length for job in jobs])
        if following:
            firsts, starts, counts = firsts + counts - 1, starts + counts, np.ones_like(counts)
        sequences = [job.request.row.sequence for job in jobs]
        return self._target.batch.hidden_rows(sequences, firsts, starts, counts)

    def _fill(self, jobs: list[Job], codes: list[list[int]], sampled: Any = None) -> None:
        sizes = list(map(len, codes))
        spans = [Span(job.state.sequence, size, 0) for job, size in zip(jobs, sizes, strict=True)]
        flat = [code for own in codes for code in own]
        self._forward(spans, flat, sampled, reads=self._hidden(jobs, sizes), fills=True)
        for span in spans:
            span.sequence.length += span.size

    def _fill_ahead(self, jobs: list[Job], follows: Verification) -> None:
        """Writes the slots of all the proposals that are being verified, accepted or not."""
        fills, lengths = {}, []
        for job, first in zip(jobs, follows.firsts.tolist(), strict=True):
            sequence = job.state.sequence
            lengths.append(len(sequence.tokens) - self._LEAD)
            samples = range(first, first + len(job.request.row.proposed))
            codes = job.codes(sequence.tokens[sequence.length : lengths[-1]])
            if codes := codes + [~at for at in samples]:
                fills[job] = codes
        if fills:
            self._fill(list(fills), list(fills.values()), follows.sampled)
        for job, length in zip(jobs, lengths, strict=True):
            job.state.sequence.length, job.state.ran_ahead = length, True
