"""How much memory is left for this process on the host, and which limit decides that."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from stepfuse.runtime.backends.cgroups import own_cgroups

# By version: the files with a group's limit and its usage, and the prefix of its statistics.
_CGROUP_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
# Loading starts about ten threads, and each reserves addresses for a stack and a heap of its own.
_THREAD_ADDRESSES = 768 * 2**20


class FreeMemory(NamedTuple):
    size: int
    limit: str
    """What sets the size, as in "3 GiB is free in ..."."""
    remedy: str
    """How to get more."""


def host_memory(for_loading: bool) -> FreeMemory:
    """The least that the machine, the process's cgroups and its resource limits leave.

    Swap counts only `for_loading`: a model that needs it is slow, but it runs.
    """
    free = psutil.virtual_memory().available + (psutil.swap_memory().free if for_loading else 0)
    machine = FreeMemory(int(free), "this machine's memory", "close other programs")
    least = min([machine, *_under_cgroups(), *_under_resource_limits(for_loading)])
    return least._replace(size=max(least.size, 0))


def _under_cgroups() -> Iterator[FreeMemory]:
    for group, version in own_cgroups("memory"):
        limit, usage, prefix = _CGROUP_FILES[version]
        with suppress(OSError, ValueError):  # it isn't visible from here, or its limit is "max"
            free = int((group / limit).read_text()) - _held(group, usage, prefix)
            yield FreeMemory(free, "this container or cgroup", f"raise {group / limit}")


def _held(group: Path, usage: str, prefix: str) -> int:
    """A group's usage without its cached files, which the kernel drops when it needs the room."""
    try:
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        cached = sum(int(stats.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
        return int((group / usage).read_text()) - cached
    except OSError:  # a sandbox may show only the limit
        return int(psutil.Process().memory_info().rss)


def _under_resource_limits(for_loading: bool) -> Iterator[FreeMemory]:
    used = psutil.Process().memory_info()
    for kind, taken, flag in (
        (resource.RLIMIT_AS, used.vms + _THREAD_ADDRESSES * for_loading, "v"),
        (resource.RLIMIT_DATA, getattr(used, "data", 0), "d"),
    ):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            remedy = f"raise `ulimit -{flag}`"
            yield FreeMemory(limit - taken, "this process's resource limit", remedy)
