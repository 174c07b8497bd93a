"""Builds sgemm.c and puts it in front of the reference BLAS in MLX's Linux wheel.

The dynamic linker binds MLX's `cblas_sgemm` when MLX is imported, so this must come first.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import psutil

_SOURCE = Path(__file__).with_name("sgemm.c")
_FLAGS = (
    "-O3",
    "-march=native",
    "-ffp-contract=fast",
    "-fopenmp-simd",
    "-shared",
    "-fPIC",
    "-pthread",
)

library: ctypes.CDLL | None = None
"""The loaded kernels, once `install` has succeeded."""


class BlasUnavailable(Exception):
    """Says why MLX keeps its reference BLAS, and what the user can do."""


def install() -> None:
    global library
    if library is not None:
        return
    if "mlx.core" in sys.modules:
        raise BlasUnavailable(
            "MLX was imported before the first stepfuse.Runtime was opened; "
            "open the runtime first, and import mlx or mlx_lm after it"
        )
    try:
        import scipy_openblas32

        openblas = ctypes.CDLL(
            str(next(Path(scipy_openblas32.get_lib_dir()).glob("*openblas*.so")))
        )
        shim = _load_shim()
    except (ImportError, OSError) as error:
        raise BlasUnavailable(f"{error}; reinstall stepfuse with its dependencies") from error
    # Two pools of spinning threads would fight over the cores, so the shim's is the only one.
    openblas.scipy_openblas_set_num_threads(1)
    shim.stepfuse_start(openblas.scipy_cblas_sgemm, _threads(), os.urandom(16))
    shape = [ctypes.c_long, ctypes.c_long, ctypes.c_int, ctypes.c_int, ctypes.c_int]
    shim.stepfuse_packed_bytes.argtypes = shape
    shim.stepfuse_packed_bytes.restype = ctypes.c_long
    shim.stepfuse_pack.argtypes = [*shape, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]
    library = shim


@cache
def header(job: int) -> np.ndarray:
    """A packed operand with no weights, which asks sgemm.c for something other than a product."""
    assert library is not None
    packed = np.zeros(16, np.float32)
    library.stepfuse_pack(0, 0, job, 0, 0, 0, None, packed.ctypes.data)
    return packed


def _threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    allowed = len(psutil.Process().cpu_affinity() or [0])
    return min(allowed, psutil.cpu_count(logical=False) or allowed, 16)


def _load_shim() -> ctypes.CDLL:
    # The code is built for this processor, and a home folder can be shared between machines.
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    sources = [file.read_bytes() for file in sorted(_SOURCE.parent.glob("*.c"))]
    recipe = repr((sources, _FLAGS, platform.machine(), features))
    name = f"sgemm-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stepfuse")
        if not (cache / name).exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                _compile(Path(scratch, name)).replace(cache / name)
        return ctypes.CDLL(str(cache / name), ctypes.RTLD_GLOBAL)
    except (OSError, RuntimeError):  # no home folder, or a read-only or damaged cache
        with tempfile.TemporaryDirectory() as scratch:
            return ctypes.CDLL(str(_compile(Path(scratch, name))), ctypes.RTLD_GLOBAL)


def _compile(target: Path) -> Path:
    found = next(filter(shutil.which, ("cc", "gcc", "clang")), "")
    compiler = shlex.split(os.environ.get("CC") or found)
    remedy = "install gcc and g++ (on Debian: apt install build-essential) and start again"
    if not compiler or not shutil.which(compiler[0]):
        raise BlasUnavailable(f"no C compiler was found; {remedy}")
    command = [*compiler, *_FLAGS, str(_SOURCE), "-o", str(target)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BlasUnavailable(f"{compiler[0]} failed ({done.stderr.strip()[-200:]}); {remedy}")
    return target
