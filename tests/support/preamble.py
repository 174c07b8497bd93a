"""Precompiles the header of MLX's CPU kernels, which takes most of the time of building each one.

The tests build hundreds. g++ looks for the header beside their sources first, and takes it there.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx

HEADER = "mlx/backend/cpu/compiled_preamble.h"

if __name__ == "__main__" and sys.platform == "linux":
    include = Path(mx.__file__).parent / "include"
    built = Path(tempfile.gettempdir(), "mlx", mx.__version__, "cpu", f"{HEADER}.gch")
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-std=c++17", "-O3", "-fPIC", "-w", "-I", include]  # MLX's own, or it is ignored
        subprocess.run(
            ["g++", *flags, "-x", "c++-header", include / HEADER, "-o", built], check=True
        )
