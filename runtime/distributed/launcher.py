"""Reads what mlx.launch has told this process, and checks it against the settings. No MLX here."""

import os
import socket
from contextlib import ExitStack
from typing import Literal, NamedTuple

from stepfuse.config.errors import ConfigError
from stepfuse.config.settings import DraftSettings, Settings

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


class Launch(NamedTuple):
    backend: BackendName
    rank: int


def launch() -> Launch | None:
    """Returns None if no launcher started this process."""
    rank = os.environ.get("MLX_RANK", "")
    backend = next((name for name, key in ADDRESSES.items() if os.environ.get(key)), None)
    return Launch(backend, int(rank)) if backend and rank.isdecimal() else None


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
    draft = settings.composition.draft
    table = draft if isinstance(draft, DraftSettings) else DraftSettings()
    if draft and (not table.model or table.method not in (None, "auto", "model")):
        raise ConfigError(f"composition.draft: {NO_HEADS}")
