"""The drafters that make one token in a forward: draft models, and MTP and EAGLE heads."""

from array import array
from typing import Any

from stepfuse.runtime.cache.sequence import Sequence
from stepfuse.runtime.engine.drafting.drafter import Drafter
from stepfuse.runtime.engine.drafting.heads import HeadDrafter
from stepfuse.runtime.engine.drafting.jobs import DraftRequest, Drafts, DraftState, Job
from stepfuse.runtime.engine.input_batch import NO_SETTINGS, Span
from stepfuse.runtime.engine.rows import Row
from stepfuse.runtime.sampling.arrays import Verification
from stepfuse.runtime.sampling.penalties import counts_tokens


class ChainDrafter(Drafter):
    """Each forward takes the tokens that the last one gave."""

    def _step(
        self, jobs: list[Job], codes: list[list[int]], wanted: list[bool], sampled: Any
    ) -> Any:
        """Starts a forward, and returns the logits after the rows that want them."""
        raise NotImplementedError

    def _most_fed(self, job: Job, behind: int) -> int:
        """How many of the tokens that a row is behind can share a forward."""
        return behind

    def _draft(self, jobs: list[Job], drafts: Drafts, follows: Verification | None) -> None:
        feeds = {job: job.codes(_unseen(job.state)) for job in jobs}
        sampled = None
        while jobs:
            if self.runner.forward.slices_slots:
                jobs.sort(key=lambda job: self._attended(job).slot_order)
            codes = [feeds[job][: self._most_fed(job, len(feeds[job]))] for job in jobs]
            wanted = [own == feeds[job] for job, own in zip(jobs, codes, strict=True)]
            logits = self._step(jobs, codes, wanted, sampled)
            drafts.forwards += 1
            for job, own in zip(jobs, codes, strict=True):
                job.state.sequence.length += len(own)
                del feeds[job][: len(own)]
            if drawing := [job for job in jobs if not feeds[job]]:
                draws = [(job, len(job.places)) for job in drawing]
                started = self._sample(draws, [(logits, 0, len(draws))], drafts, None)
                feeds |= {job: [~at] for at, job in enumerate(drawing)}
                sampled = started.tokens
                # Penalties are worked out on the host, and the next draft's count this one.
                if any(counts_tokens(job.request.row.open.sampling) for job in drawing):
                    for job, token in zip(drawing, started.collect().tokens, strict=True):
                        job.read += [token] * (len(job.read) + 1 == len(job.places))
            jobs = [job for job in jobs if len(job.places) < job.count]

    def _attended(self, job: Job) -> Sequence:
        """The sequence whose KV a row's forwards read."""
        return job.state.sequence


def _unseen(state: DraftState) -> list[int]:
    tokens, length = state.sequence.tokens, state.sequence.length
    return tokens[length:].tolist() + state.guesses[max(length - len(tokens), 0) :]


class ModelDrafter(ChainDrafter):
    def _follow(self, request: DraftRequest, state: DraftState) -> int:
        row, sequence = request.row, state.sequence
        self._align(row, state, request.known)
        sequence.length = min(sequence.length, len(sequence.tokens) + len(state.guesses) - 1)
        self.runner.rewind(sequence)
        return request.most

    def _settle(self, row: Row, state: DraftState, tokens: tuple[int, ...]) -> None:
        if state.guesses:
            self._align(row, state, ())
            self.runner.rewind(state.sequence)

    def _align(self, row: Row, state: DraftState, known: tuple[int, ...]) -> None:
        """The first known token was sampled. Those after it may yet be taken back."""
        state.align(row.sequence.tokens[state.agreed :] + array("i", known[:1]), list(known[1:]))
        state.agreed = len(row.sequence.tokens)

    def _fill(self, jobs: list[Job], codes: list[list[int]], sampled: Any = None) -> None:
        self._step(jobs, codes, [False] * len(jobs), sampled)
        for job, own in zip(jobs, codes, strict=True):
            job.state.sequence.length += len(own)

    def _step(
        self, jobs: list[Job], codes: list[list[int]], wanted: list[bool], sampled: Any
    ) -> Any:
        spans = list(map(Span, map(self._attended, jobs), map(len, codes), wanted))
        return self._forward(spans, [code for own in codes for code in own], sampled)


class ChainHeadDrafter(ChainDrafter, HeadDrafter):
    """Slot i of its KV is made from the row's hidden state i and token i + 1.

    Past the row's own states it goes on from its guesses at them. Those are written where the row's
    will be, and the slots that were made from them are made again once the row has been there.
    """

    _LEAD = 1

    def _most_fed(self, job: Job, behind: int) -> int:
        return max(job.state.sequence.behind, 1)

    def _draft(self, jobs: list[Job], drafts: Drafts, follows: Verification | None) -> None:
        if not follows:
            super()._draft(jobs, drafts, None)
            return
        self._fill_ahead(jobs, follows)
        ones, count = [1] * len(jobs), jobs[0].count
        spans = [Span(job.state.sequence, 1, 1) for job in jobs]
        reads, writes = self._hidden(jobs, ones), self._hidden(jobs, ones, following=True)
        batch = self.runner.forward_batch(spans, count, reads=reads, writes=writes, follows=follows)
        sampling = self._sampling([job.draw(0) for job in jobs], follows, count)
        assert self.runner.replayed
        drafts.samples.append(self.runner.replayed.chain(batch, sampling, count))
        drafts.size, drafts.forwards = count * len(jobs), count
        self.totals.update(forwards=count, forward_tokens=drafts.size)
        for at, job in enumerate(jobs):
            job.places = list(range(at, drafts.size, len(jobs)))

    def _step(
        self, jobs: list[Job], codes: list[list[int]], wanted: list[bool], sampled: Any
    ) -> Any:
        sizes = list(map(len, codes))
        return self._forward(
            list(map(Span, map(self._attended, jobs), sizes, wanted)),
            [code for own in codes for code in own],
            sampled,
            reads=self._hidden(jobs, sizes),
            writes=self._hidden(jobs, sizes, following=True),
        )


class SharedKvDrafter(ChainHeadDrafter):
    """For a head that reads the row's own KV. Of the row's hidden states it needs only the last."""

    _views: dict[Job, Sequence]
    """The rows' own KV, as sequences whose next token lies at the last position."""

    def _first(self, row: Row) -> int:
        return max(row.sequence.length - 1, super()._first(row))

    def _sequence(self, row: Row, more_scope: str) -> Sequence:
        return Sequence([], "")

    def _scope(self, row: Row, first: int) -> str:
        return ""

    def _reserve(self, job: Job) -> bool:
        return self._reserve_hidden(job)

    def _caught_up(self, jobs: list[Job], drafts: Drafts) -> list[Job]:
        return list(filter(self._reserve, jobs))

    def _draft(self, jobs: list[Job], drafts: Drafts, follows: Verification | None) -> None:
        self._views = {}
        try:
            for job in jobs:
                row = job.request.row
                view = Sequence([], "", length=row.sequence.length - 1)
                view.entries, self._views[job] = row.sequence.entries[:-1], view
                self.runner.batch.add(view, NO_SETTINGS)
            super()._draft(jobs, drafts, follows)
        finally:
            for view in self._views.values():
                self.runner.batch.remove(view)

    def _attended(self, job: Job) -> Sequence:
        return self._views[job]
