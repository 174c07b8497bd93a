"""Starts the ranks of `distributed.local_ranks`, as processes beside this one. No MLX here.

A rank reads orders from its standard input, and ends when that does.
"""

import os
import subprocess
import sys
from contextlib import suppress

import msgspec

from stepfuse.config.errors import ModelError
from stepfuse.config.settings import Settings
from stepfuse.runtime.distributed.launcher import Hosts, free_ports

_LOOPBACK = "127.0.0.1"
_PROGRAM = "stepfuse.runtime.engine.rank_process"


class Order(msgspec.Struct):
    """Tells a local rank to load its share of a model, and to follow until rank 0 stops it."""

    settings: Settings
    directory: str
    hosts: Hosts


def loopback_hosts(count: int) -> Hosts:
    return [[f"{_LOOPBACK}:{port}"] for port in free_ports(_LOOPBACK, count)]


class LocalRanks:
    def __init__(self, count: int) -> None:
        """`count` takes in this process."""
        environment = {"TRANSFORMERS_VERBOSITY": "error", **os.environ}
        self._processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", _PROGRAM, str(rank), str(count)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
            )
            for rank in range(1, count)
        ]

    def wait_until_started(self) -> None:
        for rank, process in enumerate(self._processes, 1):
            assert process.stdout
            with process.stdout:
                if not process.stdout.readline():
                    self.kill()
                    raise ModelError(f"rank {rank} couldn't start: its log says why")

    def give(self, order: Order) -> None:
        for process in self._processes:
            assert process.stdin
            with suppress(BrokenPipeError):  # the watchdog says which rank is gone
                process.stdin.write(msgspec.json.encode(order) + b"\n")
                process.stdin.flush()

    def kill(self) -> None:
        """Also ends a rank that has stalled."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
