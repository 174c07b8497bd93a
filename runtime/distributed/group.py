"""Joins the other ranks. MLX does that once for each process, and can't leave a group again."""

import json
import os
import re
import socket
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import psutil

from stepfuse.config.errors import ConfigError, ModelError
from stepfuse.runtime.distributed.launcher import (
    ADDRESSES,
    CONNECT_SECONDS,
    BackendName,
    Hosts,
    Launch,
    free_ports,
    read_hosts,
)

_SLEEP_MICROSECONDS = 1000


class Group(NamedTuple):
    backend: BackendName
    sums: Any
    """MLX's group for the sums of a forward."""
    ring: Any
    """MLX's ring, for messages. It is the same group, unless the backend is another."""
    left: list[socket.socket]
    right: list[socket.socket]
    """The ring's connections from the rank before, and to the rank after. Only MLX uses them for
    data. We wait on them, since MLX's own waiting spins and never gives up."""


def join(launch: Launch) -> Group:
    """Waits until all ranks have come. MLX holds the GIL meanwhile."""
    if not mx.distributed.is_available(launch.backend):
        raise ConfigError(
            f"distributed: this build of MLX has no {launch.backend} backend; use mlx.launch "
            "--backend ring"
        )
    if launch.backend == "ring":
        return join_ring(read_hosts(launch.rank), launch.rank)
    sums = _init(launch.backend)
    first = os.environ[ADDRESSES[launch.backend]].partition(":")[0]
    ring = join_ring(_exchange_addresses(sums, first), launch.rank)
    return ring._replace(backend=launch.backend, sums=sums)


def join_ring(hosts: Hosts, rank: int) -> Group:
    with tempfile.NamedTemporaryFile("w") as file:
        print(json.dumps(hosts), file=file, flush=True)
        with _variable("MLX_HOSTFILE", file.name), _variable("MLX_RANK", str(rank)):
            ring = _init("ring", partial(_ring_failure, hosts, rank))
    left, right = _sockets("laddr", hosts[rank]), _sockets("raddr", hosts[(rank + 1) % len(hosts)])
    if not (left and right):
        raise ConfigError("distributed: this process had already joined another of MLX's rings")
    return Group("ring", ring, ring, left, right)


def let_sleep(group: Group, sleeps: bool) -> None:
    """MLX's threads spin while a socket isn't ready, and take a core from the kernels. A socket
    that blocks lets them sleep. It must time out, since one thread both sends and receives on it.
    """
    for each in (*group.left, *group.right):
        os.set_blocking(each.fileno(), sleeps)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            each.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, _SLEEP_MICROSECONDS))


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Sets it for C alone, so that no other thread's Python sees it."""
    os.putenv(name, value)
    try:
        yield
    finally:
        if name in os.environ:
            os.putenv(name, os.environ[name])
        else:
            os.unsetenv(name)


def _init(backend: BackendName, explain: Callable[[str], str] = str) -> Any:
    try:
        return mx.distributed.init(strict=True, backend=backend)
    except (RuntimeError, ValueError) as error:
        problem = explain(str(error))
        raise ModelError(f"distributed: the ranks couldn't connect: {problem}") from None


def _ring_failure(hosts: Hosts, rank: int, said: str) -> str:
    """Adds the address and a remedy to MLX's message, which has only an error's number."""
    code = re.search(r"\(error: (\d+)\)", said)
    why, after = os.strerror(int(code[1])) if code else said, (rank + 1) % len(hosts)
    if "Couldn't connect" in said:
        return (
            f"rank {rank} tried to reach rank {after} at {', '.join(hosts[after])} for about "
            f"{CONNECT_SECONDS} seconds ({why}). Start rank {len(hosts) - 1} after the others, "
            "and check that address and any firewall"
        )
    if "Couldn't bind" in said:
        return (
            f"rank {rank} can't listen at {', '.join(hosts[rank])} ({why}). It must be an address "
            "of this machine, with a free port"
        )
    return said


def _exchange_addresses(group: Any, first: str) -> Hosts:
    """Each rank offers a free port, at the address from which it reaches rank 0."""
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((first, 1))  # this only looks up the route, and sends nothing
        address = route.getsockname()[0]
    own = mx.array([[*socket.inet_aton(address), *free_ports(address, 1)]], mx.int32)
    everyone: Any = mx.distributed.all_gather(own, group=group).tolist()
    return [[f"{socket.inet_ntoa(bytes(each[:4]))}:{each[4]}"] for each in everyone]


def _sockets(end: str, addresses: list[str]) -> list[socket.socket]:
    """Returns copies of the connections whose `end` is at one of these ports."""
    ports = {int(address.rpartition(":")[2]) for address in addresses}
    copies = [
        socket.socket(fileno=os.dup(each.fd))
        for each in psutil.Process().net_connections("tcp")
        if each.raddr and getattr(each, end).port in ports
    ]
    for each in copies:
        each.setblocking(False)  # as MLX has it, whatever default timeout an application has set
    return copies
