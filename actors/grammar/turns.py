"""Keeps one request's choices from filling a turn of the event loop."""

import asyncio
from collections import deque

_SHARE = 32


class Turns:
    """Lets a request do a few pieces of work, such as masks, and then the loop do all others'.

    Yielding in each choice wouldn't do: one turn of the loop runs every task that is ready.
    """

    def __init__(self) -> None:
        self._left = _SHARE
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def take(self) -> None:
        if self._left:
            self._left -= 1
            return
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._renew)
        self._waiting.append(turn := loop.create_future())
        await turn

    def _renew(self) -> None:
        woken = min(len(self._waiting), _SHARE)
        for _ in range(woken):
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
        self._left = _SHARE - woken
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._renew)
