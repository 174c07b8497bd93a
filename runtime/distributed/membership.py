"""Brings the ranks together for one model, and lets them go. Importing it imports no MLX."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stepfuse.config.errors import ConfigError, RanksLost
from stepfuse.config.log import log
from stepfuse.config.process import owns_process
from stepfuse.config.settings import Settings
from stepfuse.runtime.backends import startup
from stepfuse.runtime.distributed.launcher import Launch, describe_wait, launch
from stepfuse.runtime.distributed.local import LocalRanks, Order, loopback_hosts

if TYPE_CHECKING:
    from stepfuse.runtime.distributed.group import Group
    from stepfuse.runtime.distributed.ring import Ring

LOCAL_JOIN_SECONDS = 60


@dataclass
class _Joined:
    group: "Group"
    local: LocalRanks | None
    lost: bool = False


_joined: _Joined | None = None
"""MLX joins one ring in a process's life. So local ranks stay, empty, for its next runtime."""
_in_use = threading.Lock()


@contextmanager
def leading(settings: Settings, on_lost: Callable[[RanksLost], None]) -> Iterator["Ring"]:
    """For rank 0. Any thread may call `on_lost`, once."""
    if _joined and _joined.lost:
        raise ConfigError("distributed: this process has lost its ranks: start another process")
    if not _in_use.acquire(blocking=False):
        raise ConfigError(
            "distributed: another runtime in this process has the ranks, or is still closing"
        )
    try:
        joined = _ranks_for(settings)
        from stepfuse.runtime.distributed.ring import Ring

        def lose(error: RanksLost) -> None:
            joined.lost = True
            on_lost(error)
            if joined.local:
                joined.local.kill()

        with closing(Ring(joined.group, settings.distributed, lose)) as ring:
            try:
                yield ring
            except BaseException:
                if joined.local and owns_process():  # they may be minutes from their next message
                    ring.close()
                    joined.local.kill()
                else:
                    _stop(ring)
                raise
            _stop(ring)
    finally:
        _in_use.release()


def join_launched(found: Launch, settings: Settings) -> "Group":
    startup.start()
    from stepfuse.runtime.distributed.group import join
    from stepfuse.runtime.distributed.watchdog import joining

    seconds = settings.distributed.start_seconds
    log.info(describe_wait(found, seconds))
    with joining(seconds):
        return join(found)


def _stop(ring: "Ring") -> None:
    with suppress(RanksLost):
        ring.stop()


def _ranks_for(settings: Settings) -> _Joined:
    global _joined
    count, found = settings.distributed.local_ranks or 1, launch()
    if _joined is None and found:
        _joined = _Joined(join_launched(found, settings), None)
    elif _joined is None:
        _joined = _start_local(settings, count)
    elif not _joined.local or count != _joined.group.ring.size():
        raise ConfigError(
            "distributed: MLX lets a process join ranks only once, and this one has had "
            f"{_joined.group.ring.size()} ranks: start another process"
        )
    else:
        startup.share_cores(0, count)
        _joined.local.give(Order(settings, os.getcwd(), []))
    return _joined


def _start_local(settings: Settings, count: int) -> _Joined:
    local = LocalRanks(count)  # first, or they would inherit this thread's share of the cores
    try:
        startup.share_cores(0, count)
        startup.start()
        from stepfuse.runtime.distributed.group import join_ring
        from stepfuse.runtime.distributed.watchdog import joining

        local.wait_until_started(settings.distributed.start_seconds)
        local.give(Order(settings, os.getcwd(), hosts := loopback_hosts(count)))
        with joining(LOCAL_JOIN_SECONDS):
            return _Joined(join_ring(hosts, 0), local)
    except BaseException:
        local.kill()
        raise
