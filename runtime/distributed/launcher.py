"""Reads what mlx.launch has told this process, and checks it against the settings. No MLX here."""

import os
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from stepfuse.config.errors import ConfigError
from stepfuse.config.log import log
from stepfuse.config.settings import Settings

BackendName = Literal["ring", "nccl", "jaccl"]
Hosts = list[list[str]]
"""Each rank's addresses, as `ip:port`."""

# The variable that says where rank 0 is, or for a ring where all ranks are.
ADDRESSES: dict[BackendName, str] = {
    "nccl": "NCCL_HOST_IP",
    "jaccl": "MLX_JACCL_COORDINATOR",
    "ring": "MLX_HOSTFILE",
}
NO_HEADS = "a draft head can't be used with [distributed]; name a draft model, or use echo"
CONNECT_SECONDS = 30
"""About how long a rank of MLX's ring tries to reach the next one. MLX has no setting for it."""
_Address = Annotated[str, msgspec.Meta(pattern=r".:\s*\d+\s*$")]
_Addresses = Annotated[list[_Address], msgspec.Meta(min_length=1)]


class Launch(NamedTuple):
    backend: BackendName
    rank: int


def launch() -> Launch | None:
    """Returns None if no launcher started this process."""
    rank = os.environ.get("MLX_RANK", "")
    backend = next((name for name, key in ADDRESSES.items() if os.environ.get(key)), None)
    return Launch(backend, int(rank)) if backend and rank.isdecimal() else None


def read_hosts(rank: int) -> Hosts:
    """The addresses of a ring's ranks, from the file that `MLX_HOSTFILE` names."""
    file = Path(os.environ[ADDRESSES["ring"]])
    try:
        text = file.read_bytes().strip() or b"[]"  # it is empty for one host
        hosts = msgspec.json.decode(text, type=list[_Addresses])
    except OSError as error:
        raise ConfigError(f"MLX_HOSTFILE: can't read {file}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise ConfigError(
            f"MLX_HOSTFILE: {file} must be JSON with a list of addresses for each rank, such as "
            '[["192.168.7.1:32323"], ["192.168.7.2:32323"]]. A file with "ssh" and "ips" is for '
            "mlx.launch --hostfile"
        ) from None
    if len(hosts) < 2:
        raise ConfigError(
            f"distributed.mode needs two ranks or more, and MLX_HOSTFILE ({file}) has no second: "
            "add one there, or to the hosts of mlx.launch"
        )
    if rank >= len(hosts):
        raise ConfigError(f"MLX_RANK is {rank}, and {file} has the ranks 0 to {len(hosts) - 1}")
    return hosts


def describe_wait(found: Launch, start_seconds: float) -> str:
    """What a rank waits for as it joins, and for how long.

    In a ring, the last rank begins by connecting to rank 0. Each other rank listens until the one
    before it has connected, and only then connects to the next.
    """
    limit = f"for distributed.start_seconds ({start_seconds:g}) at most"
    if found.backend != "ring":
        return f"waiting for the other ranks, {limit}"
    hosts = read_hosts(found.rank)
    own, last = ", ".join(hosts[found.rank]), len(hosts) - 1
    if found.rank < last:
        return f"waiting for the other ranks at {own}, {limit}; start rank {last} last"
    if start_seconds > CONNECT_SECONDS:
        limit = f"for about {CONNECT_SECONDS} seconds at most"
    return f"connecting to rank 0 at {', '.join(hosts[0])}, {limit}; start the other ranks first"


def free_ports(address: str, count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server((address, 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def is_follower(settings: Settings) -> bool:
    """Whether this process is to run its share of rank 0's forwards, and serve nothing."""
    return bool(settings.distributed.split and (found := launch()) and found.rank)


def check_distributed(settings: Settings) -> None:
    """Refuses what ranks can't do, as far as that is known without the model."""
    chosen, found = settings.distributed, launch()
    if found and not (chosen.mode or chosen.split):
        log.warning(
            f"MLX_RANK and {ADDRESSES[found.backend]} are set, but distributed.mode is not, so "
            'this process serves the whole model alone; set it to "pipeline" or "tensor" to join '
            "the other ranks"
        )
    if not chosen.split:
        return
    if chosen.local_ranks and found:
        raise ConfigError(
            "distributed.local_ranks can't be set under mlx.launch, which starts the ranks "
            "itself: set distributed.mode alone"
        )
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        raise ConfigError("distributed: MPI isn't supported; use mlx.launch --backend ring")
    if not (chosen.local_ranks or found):
        raise ConfigError(
            "distributed.mode needs ranks: set distributed.local_ranks to start them on this "
            "machine, or start stepfuse with mlx.launch"
        )
    if found and found.backend == "nccl" and chosen.split == "pipeline":
        raise ConfigError(
            'distributed.mode can\'t be "pipeline" on NCCL, which MLX gives no send and receive: '
            'use mlx.launch --backend ring, or the mode "tensor"'
        )
    if settings.models:
        raise ConfigError(
            "[models] can't be used with [distributed], which shares out one model: name it under "
            "[model], and serve the others from another process"
        )
    if settings.memory.prefix_cache_dir is not None:
        raise ConfigError(
            "memory.prefix_cache_dir can't be used with [distributed], since no rank has all of a "
            "prefix's KV; prefixes are still cached in memory"
        )
    draft, table = settings.composition.draft, settings.composition.draft_table
    if draft and (not table.model or table.method not in (None, "auto", "model")):
        raise ConfigError(f"composition.draft: {NO_HEADS}")
