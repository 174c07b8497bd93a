"""The CPU backend: the vector kernels in sgemm.c where they fit, and sampling in NumPy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import psutil

from stepfuse.runtime.backends.cpu import rows
from stepfuse.runtime.backends.cpu.linear import Panels, can_pack, pack_layers
from stepfuse.runtime.backends.portable.backend import Backend, Product
from stepfuse.runtime.sampling.arrays import OnHost

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class CpuBackend(Backend):
    arrays = OnHost()
    tolerance = 1e-3

    def default_dtype(self, stored_as_float16: bool) -> mx.Dtype:
        return mx.float32

    def product(self, layers: list[Any], dtype: mx.Dtype, gated: bool) -> Product | None:
        return Panels(layers, gated) if can_pack(layers[0], dtype) else None

    def speed_up(self, model: Any, dtype: mx.Dtype) -> list[Any]:
        return pack_layers(model, dtype)

    def activated(self, both: mx.array) -> mx.array:
        return rows.activated(both) if rows.fits(both, 32) else super().activated(both)

    def softmax(self, scores: mx.array) -> mx.array:
        return rows.softmax(scores) if rows.fits(scores, 16) else super().softmax(scores)

    def default_budget(self) -> int:
        free = int(psutil.virtual_memory().available)
        for name in _CONTAINER_LIMITS:
            if os.access(name, os.R_OK) and (limit := Path(name).read_text().strip()).isdecimal():
                free = min(free, int(limit) - psutil.Process().memory_info().rss)
        return free // 2

    @contextmanager
    def serving(self) -> Iterator[None]:
        yield
