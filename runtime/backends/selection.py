"""Chooses the backend for the device that MLX runs on."""

from stepfuse.runtime.backends import startup
from stepfuse.runtime.backends.cpu.backend import CpuBackend
from stepfuse.runtime.backends.cuda.backend import CudaBackend
from stepfuse.runtime.backends.portable.backend import Backend


def current_backend() -> Backend:
    device = startup.start()
    kinds: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend, "metal": Backend}
    return kinds[device.kind](device)
