"""Computes the masks that rows need at the same time in one call, on several cores."""

import asyncio
import os
import time

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

THREADS = min((os.cpu_count() or 1) // 2, 8)


class MaskPool:
    """A call holds its thread up, so it is only for grammars whose masks are quick."""

    def __init__(self, threads: int, vocabulary_size: int) -> None:
        self._executor, self._words = LLExecutor(threads), -(-vocabulary_size // 32)
        self._asked: list[tuple[LLMatcher, asyncio.Future[tuple[bytes, float]]]] = []

    def masks(self, matchers: list[LLMatcher]) -> tuple[list[bytes], float]:
        """Also returns the seconds that they took. Any thread may call it."""
        began, masks = time.monotonic(), np.empty((len(matchers), self._words), np.int32)
        places = [(matcher, at) for at, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, places, masks)
        return [mask.tobytes() for mask in masks], time.monotonic() - began

    async def mask(self, matcher: LLMatcher) -> tuple[bytes, float]:
        """Shares a call with all who ask in this turn of the event loop. Returns its seconds."""
        loop = asyncio.get_running_loop()
        if not self._asked:
            loop.call_soon(self._answer)
        answer: asyncio.Future[tuple[bytes, float]] = loop.create_future()
        self._asked.append((matcher, answer))
        return await answer

    def _answer(self) -> None:
        asked = [(matcher, answer) for matcher, answer in self._asked if not answer.cancelled()]
        self._asked = []
        if not asked:
            return
        try:
            masks, seconds = self.masks([matcher for matcher, _ in asked])
        except Exception as error:
            for _, answer in asked:
                answer.set_exception(error)
            return
        for mask, (_, answer) in zip(masks, asked, strict=True):
            answer.set_result((mask, seconds))
