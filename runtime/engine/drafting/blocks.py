"""The drafter of a head that makes all of a round's drafts in one forward."""

from stepfuse.runtime.engine.drafting.heads import HeadDrafter
from stepfuse.runtime.engine.drafting.jobs import Drafts, Job
from stepfuse.runtime.engine.input_batch import Span
from stepfuse.runtime.engine.messages import MaskedSpan
from stepfuse.runtime.engine.rows import Logits
from stepfuse.runtime.sampling.arrays import Verification


class BlockDrafter(HeadDrafter):
    """A block is the row's newest token and a mask for each draft. Its KV is never kept.

    A masked row asks for one block's drafts in several turns, so the logits are kept for it.
    """

    def _draft(self, jobs: list[Job], drafts: Drafts, follows: Verification | None) -> None:
        if follows:
            self._fill_ahead(jobs, follows)
        elif behind := [job for job in jobs if job.state.sequence.behind]:
            self._fill(behind, [[0] * job.state.sequence.behind for job in behind])
        if new := [job for job in jobs if not job.state.block]:
            self._run_blocks(new, follows)
            drafts.forwards = 1
        wanted, runs, rows = [], [], []
        for at, job in enumerate(jobs):
            block, passed = job.state.block, len(job.state.guesses) - 1
            assert block
            if (count := min(job.count, block.size - passed)) > 0:
                wanted += [(job, nth) for nth in range(count)]
                runs.append((block.batch, block.first + passed, block.first + passed + count))
                rows += [at] * count
        if wanted:
            self._sample(wanted, runs, drafts, follows and follows.of(rows))

    def _run_blocks(self, jobs: list[Job], follows: Verification | None) -> None:
        block = self._options.block
        assert block
        spans: list[Span] = []
        codes: list[int] = []
        for job in jobs:
            newest, *passed = job.codes(job.state.guesses)
            count = len(passed) + job.count
            tokens = (newest, *[block.mask_token] * count)
            masked = tuple(range(1, 1 + count))
            span = MaskedSpan(tokens=tokens, masked=masked, least=0, threshold=0, in_order=True)
            spans.append(Span(job.state.sequence, 1 + count, count, None if block.causal else span))
            codes += tokens
        windows = block.causal_windows
        logits = self._forward(spans, codes, None, causal_windows=windows, follows=follows)
        first = 0
        for job, own in zip(jobs, spans, strict=True):
            job.state.block = Logits(logits, first, own.wanted, True)
            first += own.wanted
