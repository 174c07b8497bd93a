"""Starts MLX. Everything else that imports MLX is imported after `start`."""

import os
import resource
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from unittest import mock

from stepfuse.config.errors import ModelError
from stepfuse.config.log import log
from stepfuse.runtime.backends.cpu import blas, cores
from stepfuse.runtime.backends.devices import DEVICES, Device

CUDA_REMEDY = "uv sync --extra cuda --no-install-package mlx-cpu --reinstall-package mlx-cuda-13"


@cache
def start() -> Device:
    if sys.platform == "linux" and not _has_cuda_build():
        try:
            blas.install()
        except blas.BlasUnavailable as reason:
            log.warning(f"matrix products will be 10 to 50 times slower: {reason}")
        if Path("/proc/driver/nvidia/version").exists():
            log.warning(f"this machine has an NVIDIA GPU, but MLX's CPU build; run: {CUDA_REMEDY}")
    # Otherwise MLX's CUDA build raises once a cache of plans has missed some hundreds of times,
    # which any server's varied lengths will make it do.
    os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
    try:
        import mlx.core as mx
    except ImportError as error:
        raise ModelError(f"MLX can't be loaded: {error}") from error
    if mx.default_device() == mx.cpu:
        return DEVICES["cpu"]
    return DEVICES["metal" if mx.metal.is_available() else "cuda"]


def share_cores(rank: int, ranks: int) -> None:
    """Call it before `start`, in each of several ranks on one machine."""
    if sys.platform == "linux" and not _has_cuda_build():
        cores.take_share(rank, ranks)


def import_mlx_lm() -> None:
    """Importing mlx_lm cuts the process's hard limit on open files to 4,096. Don't let it."""
    start()
    with mock.patch.object(resource, "setrlimit"):
        import mlx_lm  # noqa: F401


def _has_cuda_build() -> bool:
    """Both builds install one library file, so the file says which is in place."""
    for name in ("mlx-cuda-13", "mlx-cuda-12"):
        try:
            files = metadata.files(name) or []
        except metadata.PackageNotFoundError:
            continue
        library = next((file for file in files if file.name == "libmlx.so"), None)
        path = Path(str(library.locate())) if library else None
        if path and path.exists() and path.stat().st_size > 100 * 2**20:
            return True
    return False
