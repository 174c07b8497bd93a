"""Puts our kernels in front of the reference BLAS in MLX's Linux wheel.

The dynamic linker binds MLX's `cblas_sgemm` when MLX is imported, so this must come first.
"""

import ctypes
import os
import sys
from pathlib import Path

from stepfuse.config.log import log
from stepfuse.runtime.backends.cpu import compiler
from stepfuse.runtime.backends.cpu.cores import thread_count

SIGNATURE = os.urandom(16)
"""An operand that starts with these bytes is one of our headers, and no matrix."""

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
        kernels = compiler.load()
    except (ImportError, OSError) as error:
        raise BlasUnavailable(f"{error}; reinstall stepfuse with its dependencies") from error
    except compiler.CompilerError as error:
        raise BlasUnavailable(str(error)) from None
    # Two pools of spinning threads would fight over the cores, so ours is the only one.
    openblas.scipy_openblas_set_num_threads(1)
    kernels.stepfuse_start(openblas.scipy_cblas_sgemm, threads := thread_count(), SIGNATURE)
    kernels.stepfuse_instructions.restype = ctypes.c_char_p
    log.info("CPU kernels", instructions=kernels.stepfuse_instructions().decode(), threads=threads)
    library = kernels
