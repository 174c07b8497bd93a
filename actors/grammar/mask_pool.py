"""Computes the masks that rows ask for at the same time in one call, on several cores."""

import asyncio
import os
import time

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

THREADS = min((os.cpu_count() or 1) // 2, 8)


class MaskPool:
    """The call holds the event loop up, so it is only for grammars whose masks are quick."""

    def __init__(self, threads: int, vocabulary_size: int) -> None:
        self._executor, self._words = LLExecutor(threads), -(-vocabulary_size // 32)
        self._asked: list[tuple[LLMatcher, asyncio.Future[tuple[bytes, float]]]] = []

    async def mask(self, matcher: LLMatcher) -> tuple[bytes, float]:
        """Returns its mask, and the seconds that its whole call took."""
        loop = asyncio.get_running_loop()
        if not self._asked:
            loop.call_soon(self._compute)
        answer: asyncio.Future[tuple[bytes, float]] = loop.create_future()
        self._asked.append((matcher, answer))
        return await answer

    def _compute(self) -> None:
        asked = [(matcher, answer) for matcher, answer in self._asked if not answer.cancelled()]
        self._asked, began = [], time.monotonic()
        if not asked:
            return
        masks = np.empty((len(asked), self._words), np.int32)
        matchers = [(matcher, at) for at, (matcher, _) in enumerate(asked)]
        try:
            fill_next_token_bitmask_par(self._executor, matchers, masks)
        except Exception as error:
            for _, answer in asked:
                answer.set_exception(error)
            return
        seconds = time.monotonic() - began
        for mask, (_, answer) in zip(masks, asked, strict=True):
            answer.set_result((mask.tobytes(), seconds))
