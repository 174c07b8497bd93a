"""Starts the ranks of `distributed.local_ranks`, as processes beside this one. No MLX here.

A rank reads orders from its standard input, and ends when that does.
"""

import ctypes
import os
import selectors
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress

import msgspec

from stepfuse.config.errors import ModelError
from stepfuse.config.settings import Settings
from stepfuse.runtime.distributed.launcher import Hosts, free_ports

_SET_PARENT_DEATH_SIGNAL = 1
_LOOPBACK = "127.0.0.1"
_PROGRAM = "stepfuse.runtime.loading.rank_process"


class Order(msgspec.Struct):
    """Tells a local rank to load its share of a model, and to follow until rank 0 stops it."""

    settings: Settings
    directory: str
    hosts: Hosts


def loopback_hosts(count: int) -> Hosts:
    return [[f"{_LOOPBACK}:{port}"] for port in free_ports(_LOOPBACK, count)]


def end_with_parent() -> None:
    """For a local rank. Linux then kills it even if it is stopped, or stuck in MLX."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


class LocalRanks:
    def __init__(self, count: int) -> None:
        """`count` includes this process."""
        started: Future[list[subprocess.Popen[bytes]]] = Future()
        threading.Thread(target=_parent, args=(count, started), daemon=True).start()
        self._processes = started.result()

    def wait_until_started(self, seconds: float) -> None:
        for rank, process in enumerate(self._processes, 1):
            assert process.stdout
            with process.stdout, selectors.DefaultSelector() as selector:
                selector.register(process.stdout, selectors.EVENT_READ)
                if not selector.select(seconds):
                    raise ModelError(f"rank {rank} didn't start within distributed.start_seconds")
                if not process.stdout.readline():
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


def _parent(count: int, started: "Future[list[subprocess.Popen[bytes]]]") -> None:
    """Starts the ranks, and then lasts as long as the process: to Linux, a parent is a thread."""

    def start(rank: int) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-P", "-m", _PROGRAM, str(rank), str(count)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"TRANSFORMERS_VERBOSITY": "error", **os.environ},
            start_new_session=True,  # Ctrl-C is for rank 0
        )

    try:
        started.set_result(list(map(start, range(1, count))))
    except OSError as error:
        started.set_exception(ModelError(f"distributed.local_ranks: can't start them: {error}"))
    threading.Event().wait()
