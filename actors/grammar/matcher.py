"""Follows one row's tokens through its llguidance grammar, and gives the masks."""

import time
from collections.abc import Sequence
from typing import Self

import anyio
from llguidance import LLMatcher

from stepfuse.actors.grammar import pace
from stepfuse.actors.grammar.compiler import Compiled
from stepfuse.config.errors import GenerationError
from stepfuse.runtime.engine.messages import Failure

# Each forced token costs the tokenizing of all the forced text, so the actor jumps a longer one.
_MOST_FORCED_BYTES = 256


class Matcher:
    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._parser = compiled.new_parser(self)
        self._marked = False
        self._at_mark: LLMatcher | None = None

    @property
    def is_pooled(self) -> bool:
        """Its masks are computed together with other rows'."""
        return bool(self._compiled.pool) and self._compiled.pace.may_pool

    @property
    def complete(self) -> bool:
        """Nothing but the end can follow."""
        return self._parser.is_stopped()

    def advance(self, token: int) -> None:
        """Never pass an EOS: the matcher would report success and record nothing."""
        if self._marked and not self._at_mark:
            self._at_mark = self._parser.deep_copy()
        self._parser.consume_token(token)
        self._check()

    def accepts(self, tokens: list[int]) -> bool:
        return self._parser.validate_tokens(tokens) == len(tokens)

    def mark(self) -> None:
        self._marked = True

    def roll_back(self) -> None:
        """To the mark. llguidance's own rollback keeps a cached mask, which can then be given for
        another state. A copy of the matcher costs about as much as a mask."""
        self._parser, self._at_mark, self._marked = self._at_mark or self._parser, None, False

    def forced_bytes(self) -> bytes:
        """Text that must come next, though perhaps in more than one split into tokens."""
        return self._parser.compute_ff_bytes()

    def burst_masks(self, jumps: bool) -> "BurstMasks":
        return BurstMasks(self._compiled, self._parser.deep_copy(), jumps)

    async def mask(self) -> bytes:
        compiled = self._compiled
        # Where text is forced, the mask takes less time than a turn in the pool would.
        if compiled.pool and self.is_pooled and not self.forced_bytes():
            mask, seconds = await compiled.pool.mask(self._parser)
            compiled.pace.note_pooled_call(seconds)
            self._check()
            return mask
        if compiled.pace.is_quick:
            return self._timed_mask()
        return await anyio.to_thread.run_sync(
            self._timed_mask, abandon_on_cancel=True, limiter=compiled.workers
        )

    def _timed_mask(self) -> bytes:
        began, used = time.monotonic(), time.thread_time()
        mask = self._parser.compute_bitmask()
        # The wall clock counts waits for the interpreter, and in some sandboxes the thread's clock
        # moves only in ticks of 10 ms. So a mask is slow only if both say so.
        if (seconds := time.monotonic() - began) >= pace.QUICK_SECONDS:
            seconds = min(seconds, time.thread_time() - used)
        self._compiled.pace.note_mask(seconds)
        self._check()
        return mask

    def _check(self) -> None:
        if problem := _problem(self._parser):
            raise GenerationError(problem)


class BurstMasks:
    """A copy of a matcher, which the engine takes through a burst's tokens for their masks."""

    def __init__(self, compiled: Compiled, parser: LLMatcher, jumps: bool) -> None:
        self._compiled, self._parser, self._jumps = compiled, parser, jumps

    def advance(self, token: int, room: int, until: frozenset[int]) -> list[int] | None:
        began = time.monotonic()
        forced = self._advance(token, room, until)
        self._compiled.pace.note_pooled_call(time.monotonic() - began)
        return forced if self._compiled.pace.may_pool else None

    def _advance(self, token: int, room: int, until: frozenset[int]) -> list[int] | None:
        parser, forced = self._parser, list[int]()
        while parser.consume_token(token) and not parser.is_stopped():
            if not (self._jumps and (text := parser.compute_ff_bytes())):
                return forced
            if len(text) > _MOST_FORCED_BYTES:
                break
            # A mask allows only the first of these. The rest may change once that is taken.
            coming = parser.compute_ff_tokens()
            if not coming or coming[0] in until or len(forced) == room:
                return forced
            forced.append(token := coming[0])
        return None

    def masks_of(self, sources: Sequence[Self]) -> list[bytes | Failure]:
        assert self._compiled.pool
        try:
            masks, seconds = self._compiled.pool.masks([each._parser for each in sources])
        except Exception as error:
            if sources[1:]:
                return [mask for each in sources for mask in each.masks_of([each])]
            return [Failure(f"the grammar failed: {error}")]
        for each in sources:
            each._compiled.pace.note_pooled_call(seconds)
        problems = (_problem(each._parser) for each in sources)
        return [Failure(why) if why else mask for mask, why in zip(masks, problems, strict=True)]


def _problem(parser: LLMatcher) -> str | None:
    """An error is silent and permanent, and otherwise looks like a normal end."""
    if parser.is_error():
        return f"the grammar failed: {parser.get_error().splitlines()[0]}"
    return None
