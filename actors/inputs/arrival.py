"""What the runtime notes of a request as it comes, whatever its kind."""

import time
from typing import NamedTuple

from stepfuse.actors.types import Caller
from stepfuse.config.settings import MemorySettings


class Arrival(NamedTuple):
    caller: Caller
    number: int
    """Counts requests in their order of arrival."""
    time: float
    scope: str
    """Its rows share prefixes only with those of the same scope."""


def arriving(caller: Caller, number: int, memory: MemorySettings) -> Arrival:
    """Without the prefix cache, only the rows of one request share a prompt."""
    scope = caller.scope if memory.prefix_cache else f"request {number}"
    return Arrival(caller, number, time.monotonic(), scope)
