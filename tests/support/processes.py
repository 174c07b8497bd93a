"""`stepfuse serve` as a process of its own."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx

STEPFUSE = [sys.executable, "-m", "stepfuse"]
FLOAT32 = "model.dtype=float32"


@contextmanager
def served(model, *settings, program=STEPFUSE, **options):
    """The process, and a client for it."""
    settings = ("server.keep_alive_seconds=600", FLOAT32, *settings)  # as in `serving`
    command = [*program, "serve", model, "--port", "0", *(f"--set={each}" for each in settings)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            url = _address_in(process.stderr)
            threading.Thread(target=process.stderr.read, daemon=True).start()
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
                yield process, http
        finally:
            process.kill()


def _address_in(log):
    said = []
    for line in log:
        if found := re.search(r"http://[\d.:]+", line):
            return found[0]
        said.append(line)
    raise AssertionError(f"the server ended before it was ready:\n{''.join(said)}")


def run_command(*arguments):
    return subprocess.run(
        [*STEPFUSE, *map(str, arguments)], capture_output=True, text=True, check=False
    )
