"""Finds the control groups whose limits apply to this process."""

from collections.abc import Iterator
from pathlib import Path

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def own_cgroups(controller: str) -> Iterator[tuple[Path, int]]:
    """Yields each one's folder and its version, 1 or 2.

    A container's limit is at the root, and a service's or a job's on a group further down.
    """
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        root, version = (_CGROUP_ROOT / controller, 1) if controllers else (_CGROUP_ROOT, 2)
        own = Path(path.lstrip("/"))
        yield from ((root / each, version) for each in (own, *own.parents))
