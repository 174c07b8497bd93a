"""How many threads the kernels get."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from stepfuse.runtime.backends.cgroups import own_cgroups

_CPUS = Path("/sys/devices/system/cpu")
_sharers = 1


def share_among(processes: int) -> None:
    """Says that this many processes will compute on the same cores."""
    global _sharers
    _sharers = processes


def thread_count() -> int:
    """One for each core that the process may run on, and no more than its CPU quota pays for."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    cores = set(map(_core_of, psutil.Process().cpu_affinity() or [0]))
    return max(min([len(cores), *_quotas()]) // _sharers, 1)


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
