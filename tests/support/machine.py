"""Describes this machine and its software, with nothing that says whose it is.

As a script, it starts MLX and prints the chip and the backend.
"""

import json
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import psutil


def describe():
    """Returns a text for each heading. MLX starts in another process, since it may crash."""
    here = Path(__file__).parents[1]
    commit = _output(["git", "describe", "--always", "--dirty", "--exclude=*"], here)
    device = _output([sys.executable, "-m", "support.machine"], here)
    chip, backend = json.loads(device) if device else ("unknown chip", "unknown: MLX didn't start")
    libraries = (f"{name} {_version(name)}" for name in ("mlx", "mlx-lm", "mlx-vlm"))
    memory = psutil.virtual_memory().total / 2**30
    return {
        "stepfuse": f"{_version('stepfuse')}, commit {commit or 'unknown'}",
        "Software": f"Python {platform.python_version()}, {', '.join(libraries)}",
        "Machine": f"{chip}, {memory:.0f} GiB, {platform.platform()}",
        "Backend": backend,
    }


def _version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _output(command, folder):
    """Returns the last line, or None if the command fails."""
    try:
        said = subprocess.check_output(command, cwd=folder, text=True, timeout=300)
    except (OSError, subprocess.SubprocessError):
        return None
    return said.strip().rpartition("\n")[2]


def _chip_and_backend():
    from stepfuse.runtime.backends import startup

    startup.import_mlx_lm()
    import mlx.core as mx

    from stepfuse.runtime.backends.selection import current_backend

    backend = current_backend()
    package = type(backend).__module__.split(".")[-2]
    chip = mx.device_info().get("device_name") or platform.machine()
    return chip, f"{package} (device: {backend.device.kind})"


if __name__ == "__main__":
    print(json.dumps(_chip_and_backend()))
