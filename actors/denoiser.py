"""Denoises one choice block by block, and hands its tokens over as they become final."""

from collections.abc import Sequence
from typing import NamedTuple

from stepfuse.actors.batch import RowChannel
from stepfuse.actors.grammar.masks import Mask, allows
from stepfuse.actors.grammar.state import GrammarState
from stepfuse.actors.inputs.prepared import PreparedPrompt
from stepfuse.actors.proposers.proposal import Proposal
from stepfuse.runtime.engine.messages import MaskedSpan, Outcome, Step
from stepfuse.runtime.sampling.types import Logprob


class Final(NamedTuple):
    token: int
    logprob: Logprob | None
    forced: bool = False


class Denoiser:
    """A step depends on the block's revealed positions, which no checkpoint has. So a resumed
    choice denoises its last block again, and this keeps its own text and grammar state."""

    def __init__(self, prepared: PreparedPrompt, given: Sequence[int]) -> None:
        """`given` is the reply so far."""
        plan, rules, model = prepared.plan, prepared.rules, prepared.model
        assert plan.denoising
        assert prepared.model.mask_token is not None
        self._plan, self._options, self._composition = plan, plan.denoising, model.composition
        self._mask_token, self._context = prepared.model.mask_token, model.max_context
        self._caches = model.context == "blocks"
        # With no suffix to see, a block-causal model needs nothing past the current block.
        self._rolls = self._caches and not plan.suffix
        budgeted = rules.stages.closing and rules.reasoning_budget is not None
        masked = rules.content or rules.calls or rules.stages.needs_marker or rules.min_tokens
        self._in_order = bool(masked or rules.fills or budgeted)
        self._grammar, self._text = GrammarState(rules), list(plan.prompt)
        self._given = [*plan.prompt, *given]
        self._revealed: dict[int, Final] = {}
        self._over = False
        for token in self._given[len(plan.prompt) : self._block_at(len(self._given)).start]:
            self._append(token)

    async def advance(self, row: RowChannel) -> tuple[list[Final], Outcome | None]:
        """A jump, or else a step. Returns the new end of the reply, and any forward's outcome."""
        mask = await self._grammar.mask() if self._in_order else None
        outcome, start = None, len(self._text)
        if forced := await self._forced(row, mask):
            # A jump needs no forward, except for the logprobs that its tokens have while masked.
            if self._plan.sampling.logprobs is not None:
                outcome = await row.ask(self._step(row, tuple(forced.masks[:-1]), only_masks=True))
            for at, token in enumerate(forced.proposed):
                self._reveal(start + at, token, outcome.logprobs[at] if outcome else None, True)
        else:
            first = row.sent
            step = self._step(row, (mask,) if mask else (), only_masks=False)
            outcome = await row.ask(step)
            for at, logprob in zip(outcome.revealed, outcome.logprobs, strict=True):
                self._reveal(first + len(step.known) + at, logprob.token, logprob, False)
        return (await self._finals())[max(len(self._given) - start, 0) :], outcome

    def _block_at(self, position: int) -> range:
        """A block-causal model's blocks count from the start of the text, and others' from the
        start of the reply."""
        size, origin = self._options.block_length, 0 if self._caches else len(self._plan.prompt)
        start = position - (position - origin) % size
        return range(start, start + size)

    async def _forced(self, row: RowChannel, mask: Mask) -> Proposal | None:
        composition, grammar, plan = self._composition, self._grammar, self._plan
        if not mask or not (composition.grammar_jump or (composition.fill and grammar.filling)):
            return None
        end = min(self._block_at(len(self._text)).stop, len(plan.prompt) + plan.max_tokens)
        proposal = Proposal(row, grammar, self._text, mask, end - len(self._text))
        with grammar.trying():
            await proposal.add_forced()
        return proposal if proposal.proposed else None

    def _step(self, row: RowChannel, masks: tuple[Mask, ...], only_masks: bool) -> Step:
        plan, text, options = self._plan, self._text, self._options
        current = self._block_at(len(text))
        if self._rolls:
            start, end = current.start, min(current.stop, self._context)
        else:
            start = self._block_at(len(plan.prompt)).start if self._caches else 0
            end = len(plan.prompt) + plan.max_tokens
        gap = range(len(text), end)
        shown = (
            self._revealed[at].token if at in self._revealed else self._mask_token for at in gap
        )
        masked = [at - start for at in gap[: current.stop - len(text)] if at not in self._revealed]
        least = -(-options.block_length // (options.max_steps or options.block_length))
        block = MaskedSpan(
            tokens=(*text[start:], *shown, *plan.suffix),
            masked=tuple(masked[: len(masks)] if only_masks else masked),
            least=len(masks) if only_masks else least,
            threshold=options.threshold,
            in_order=self._in_order,
        )
        return Step(known=tuple(text[row.sent : start]), masked_span=block, masks=masks)

    def _reveal(self, position: int, token: int, logprob: Logprob | None, forced: bool) -> None:
        wanted = self._plan.sampling.logprobs is not None
        self._revealed[position] = Final(token, logprob if wanted else None, forced)

    async def _finals(self) -> list[Final]:
        finals: list[Final] = []
        while not self._over and (final := self._revealed.pop(len(self._text), None)):
            # Only a step's first token was sampled under a mask. The others must pass theirs now.
            if self._in_order and finals and not allows(await self._grammar.mask(), final.token):
                self._revealed.clear()
                break
            # What the reader already has stands, even if rounding now favours another token.
            given = self._given[len(self._text) : len(self._text) + 1]
            self._append(given[0] if given else final.token)
            finals.append(final)
        return finals

    def _append(self, token: int) -> None:
        self._text.append(token)
        ends = self._grammar.ends(token)
        if self._in_order and not ends:
            self._grammar.advance(token)
        self._over = ends or self._grammar.complete
