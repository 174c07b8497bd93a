"""Finds llama.cpp's server, and tells whether its build is a fair peer."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from stepfuse.config.errors import ConfigError


def server() -> str:
    if not (path := shutil.which("llama-server")):
        raise ConfigError("--target llama.cpp needs llama-server on PATH")
    return path


def describe_build() -> str:
    """Names the instruction sets that llama-server was built for.

    Only its verbose log has them. That log would slow a timed server, so a separate one is started
    on a missing model, and exits at once.
    """
    with tempfile.TemporaryDirectory() as empty:
        model = str(Path(empty, "missing.gguf"))
        command = [server(), "--verbose", "-m", model, "--host", "127.0.0.1", "--port", "0"]
        said = subprocess.run(command, capture_output=True, text=True, errors="replace")
    line = re.search(r"system_info:.*", said.stdout + said.stderr)
    if not line:
        return "llama.cpp did not report its instruction sets"
    sets = re.findall(r"(\w+) = 1 \|", line[0].partition("|")[2])
    text = f"llama.cpp's instruction sets: {', '.join(sets) or 'none'}"
    if not {"AVX2", "NEON"} & set(sets):
        text += (
            "\nIt has neither AVX2 nor NEON, so it is no fair peer. Build it with GGML_NATIVE=ON."
        )
    return text
