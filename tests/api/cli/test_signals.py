"""Ctrl-C and SIGTERM at each stage of a command's life, and of a script's."""

import os
import pty
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from signal import SIGINT, SIGTERM

import pytest

from support.processes import STEPFUSE

MAIN = "import runpy; runpy.run_module('stepfuse', run_name='__main__')"
STUCK_IN_AN_IMPORT = """
import os, signal, sys

class Finder:
    def find_spec(name, *_):
        if name in ("anyio", "msgspec", "numpy", "typer"):
            os.write(2, b"importing\\n")
            while True:
                signal.pause()

sys.meta_path.insert(0, Finder)
"""
# The device thread stays inside MLX, which is where Python would abort.
ENDLESS_WARM_UP = """
import os
from stepfuse.runtime.backends import startup

startup.import_mlx_lm()
from stepfuse.runtime.loading import warmup

def endless(*_):
    os.write(2, b"endless\\n")
    return [warmup._Run([200], warmup._GREEDY, 50)] * 10**5

usual, warmup._runs = warmup._runs, endless
"""


@contextmanager
def started(command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(descriptor, pattern):
    seen = b""
    while not re.search(pattern.encode(), seen, re.DOTALL):
        more = os.read(descriptor, 4096)
        assert more, seen.decode()
        seen += more
    return seen


def ended_by(process, number):
    """Returns the exit status, and what else came on standard error."""
    process.send_signal(number)
    _, errors = process.communicate(timeout=60)
    return process.returncode, (errors or b"").decode()


@pytest.mark.parametrize(
    ("command", "number", "status"),
    [
        ("serve", SIGINT, 0),
        ("serve", SIGTERM, 0),
        ("generate", SIGINT, 130),
        ("config", SIGTERM, 143),
    ],
)
def test_during_the_imports(command, number, status):
    with started([sys.executable, "-c", STUCK_IN_AN_IMPORT + MAIN, command]) as process:
        read_until(process.stderr.fileno(), "importing\n")
        assert ended_by(process, number) == (status, "")


def test_during_a_download(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(60)
        address = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        hub = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = [*STEPFUSE, "serve", "org/model", "--port", 0, "--log-level", "warning"]
        with (
            started(command, env=os.environ | hub | {"no_proxy": "*"}) as process,
            silent_hub.accept()[0],
        ):
            assert ended_by(process, SIGTERM) == (0, "")


def test_during_the_warm_up_whose_progress_a_terminal_shows(tiny):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", ENDLESS_WARM_UP + MAIN, "serve", tiny(), "--port", 0]
    try:
        with started(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
            os.close(terminal)
            shown = read_until(screen, "endless.*warming up.*0%")
            assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l"), "the cursor is hidden"
            assert ended_by(process, SIGINT)[0] == 0
    finally:
        os.close(screen)


def test_during_a_reply_the_command_closes_its_runtime(tiny, tmp_path):
    folder = f"--set=memory.prefix_cache_dir='{tmp_path}'"
    command = [
        *STEPFUSE,
        "generate",
        tiny(),
        "a b " * 40,
        "--temperature",
        0,
        folder,
    ]
    with started(command) as process:
        assert process.stdout.read(1)
        status, log = ended_by(process, SIGINT)
    assert (status, "Traceback" in log, "%" in log) == (130, False, False)
    assert len(list(tmp_path.glob("*.kv"))) == 1


def test_a_script_exits_in_order_with_one_runtime_open_and_another_warming_up(tiny, tmp_path):
    script = f"""{ENDLESS_WARM_UP}
import asyncio, signal, stepfuse

signal.signal(signal.SIGINT, signal.default_int_handler)
warmup._runs = usual
left_open = stepfuse.SyncRuntime.open(
    {{"model.id": {str(tiny())!r}, "memory.prefix_cache_dir": {str(tmp_path)!r}}}
)
left_open.generate(stepfuse.Request(prompt=[7] * 40, max_tokens=1))
warmup._runs = endless
try:
    asyncio.run(stepfuse.Runtime.open({str(tiny())!r}).__aenter__())
except KeyboardInterrupt:
    raise SystemExit(3)
"""
    with started([sys.executable, "-c", script]) as process:
        read_until(process.stderr.fileno(), "endless\n")
        assert ended_by(process, SIGINT) == (3, "")
    assert len(list(tmp_path.glob("*.kv"))) == 1


def test_a_script_that_waits_for_its_device_thread_can_be_interrupted():
    script = """
import os, signal, time
from stepfuse.runtime.engine.thread import DeviceThread

def stay_busy():
    while device._calls.empty():
        time.sleep(0.001)
    os.write(2, b"asked to end\\n")
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
device = DeviceThread(last=list)
device.submit(stay_busy)
"""
    with started([sys.executable, "-c", script]) as process:
        read_until(process.stderr.fileno(), "asked to end\n")
        assert ended_by(process, SIGINT) == (-SIGINT, "")
