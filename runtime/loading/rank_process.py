"""The life of a process whose rank isn't 0. As a program, it is one of `distributed.local_ranks`.

It ends with `os._exit`, since MLX's own clean-up waits for ever on a peer that is gone.
"""

import logging
import os
import signal
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec
import structlog

from stepfuse.config.errors import RanksLost
from stepfuse.config.log import log
from stepfuse.config.process import owning_process
from stepfuse.config.settings import Settings
from stepfuse.runtime.backends import startup
from stepfuse.runtime.distributed.launcher import check_distributed, launch
from stepfuse.runtime.distributed.local import Order, end_with_parent
from stepfuse.runtime.distributed.membership import LOCAL_JOIN_SECONDS, join_launched

if TYPE_CHECKING:
    from stepfuse.runtime.distributed.group import Group


def run_launched(settings: Settings) -> NoReturn:
    """For a rank that mlx.launch has started."""
    check_distributed(settings)
    found = launch()
    assert found
    structlog.contextvars.bind_contextvars(rank=found.rank)
    with owning_process():
        group = join_launched(found, settings)
        _let_rank_zero_drain(settings.server.drain_seconds)
        os._exit(0 if _follow(group, settings) else 1)


def _let_rank_zero_drain(seconds: float) -> None:
    """SIGTERM may have gone to all ranks. So this one exits only a while later, or at a second."""

    def leave_later(*_: object) -> None:
        log.info("following rank 0 while it drains", seconds=seconds)
        signal.signal(signal.SIGTERM, at_once)
        threading.Timer(seconds + 1, os._exit, [0]).start()

    at_once = signal.signal(signal.SIGTERM, leave_later)


def _run_local(rank: int, ranks: int) -> NoReturn:
    end_with_parent()
    # A service manager signals all ranks, and rank 0 may want to finish its requests.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%H:%M:%S")
    structlog.contextvars.bind_contextvars(rank=rank)
    startup.share_cores(rank, ranks)
    _choose_gpu(rank)
    startup.start()
    from stepfuse.runtime.distributed.group import join_ring
    from stepfuse.runtime.distributed.watchdog import joining

    with suppress(BrokenPipeError):  # rank 0 is gone, and so is its input
        os.write(sys.stdout.fileno(), b"\n")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # rank 0 reads no more
    group = None
    with owning_process():
        for line in sys.stdin.buffer:
            order = msgspec.json.decode(line, type=Order)
            os.chdir(order.directory)
            if not group:
                time.sleep(0.02)  # or rank 0 isn't listening yet, and MLX waits a second to retry
                with joining(LOCAL_JOIN_SECONDS):
                    group = join_ring(order.hosts, rank)
            _follow(group, order.settings)
    os._exit(0)


def _choose_gpu(rank: int) -> None:
    """Ranks take the NVIDIA GPUs in turn."""
    present = map(str, range(len(list(Path("/dev").glob("nvidia[0-9]*")))))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present)).split(",")
    if gpus[1:]:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[rank % len(gpus)]


def _follow(group: "Group", settings: Settings) -> bool:
    from stepfuse.runtime.distributed.ring import Ring

    def leave(error: RanksLost) -> NoReturn:
        log.error(f"exiting: {error}", rank=group.ring.rank())
        os._exit(1)

    with closing(Ring(group, settings.distributed, leave)) as ring:
        startup.import_mlx_lm()
        from stepfuse.runtime.loading.following import follow

        return follow(ring, settings)


if __name__ == "__main__":
    _run_local(*map(int, sys.argv[1:]))
