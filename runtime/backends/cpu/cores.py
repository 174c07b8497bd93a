"""How many threads the kernels get."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from stepfuse.runtime.backends.cgroups import own_cgroups

_CPUS = Path("/sys/devices/system/cpu")
_ranks = 1
_allowed: list[int] = []
"""The CPUs that the process had before it took its share of them."""


def take_share(rank: int, ranks: int) -> None:
    """For one of several processes that compute on this machine's cores. The calling thread, and
    those that it starts from now on, keep to cores of their own.

    Linux would often wake a rank on the core where another is computing.
    """
    global _ranks, _allowed
    _ranks, _allowed = ranks, _cpus()
    if len(cores := list(dict.fromkeys(map(_core_of, _allowed)))) >= ranks:
        own = cores[rank * len(cores) // ranks : (rank + 1) * len(cores) // ranks]
        os.sched_setaffinity(0, [cpu for cpu in _allowed if _core_of(cpu) in own])


def thread_count() -> int:
    """One for each core that the process may run on, and no more than its CPU quota pays for."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    return max(min([len(set(map(_core_of, _cpus()))), *_quotas()]) // _ranks, 1)


def _cpus() -> list[int]:
    return _allowed or psutil.Process().cpu_affinity() or [0]


def _core_of(cpu: int) -> str:
    """Hardware threads of one core share its vector units, so a second adds nothing."""
    try:
        return (_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _quotas() -> Iterator[int]:
    for group, version in own_cgroups("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # it isn't visible from here, or its quota is "max"
            quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
            if quota > 0:
                yield math.ceil(quota / period)
