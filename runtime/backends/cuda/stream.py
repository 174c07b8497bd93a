"""A CUDA stream of our own beside MLX's, with the memory and the copies that go with it."""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

import mlx.core as mx
import numpy as np

from stepfuse.config.process import owns_process
from stepfuse.runtime.backends.cuda.bindings import api, driver
from stepfuse.runtime.backends.replay import DeviceArray
from stepfuse.runtime.cache import handover

# A forward with its samples takes four, so the host can be a round of drafts ahead of the GPU.
_STAGES, _LEAST_STAGE_BYTES = 48, 2**20


class _Allocation:
    """Its memory is freed when the last array that lies in it is gone."""


@dataclass
class _Stage:
    """Host memory that the GPU can copy from or to while the host goes on."""

    event: Any
    address: int = 0
    memory: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    unread: Callable[[], object] | None = None

    def allocate(self, size: int) -> None:
        self.free()
        self.address = int(driver("cuMemAllocHost", size))
        self.memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))

    def free(self) -> None:
        if len(self.memory):
            self.memory = np.zeros(0, np.uint8)
            driver("cuMemFreeHost", self.address)


class Stream:
    def __init__(self) -> None:
        """MLX must have run something on this thread, which makes its context the current one."""
        cuda, self._context = api(), driver("cuCtxGetCurrent")
        device, untimed = driver("cuCtxGetDevice"), cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._mlx_pool = driver("cuDeviceGetDefaultMemPool", device)
        self._pool = _new_pool(int(device))
        self.handle = driver("cuStreamCreate", cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._border = driver("cuEventCreate", untimed)
        self._stages = deque(_Stage(driver("cuEventCreate", untimed)) for _ in range(_STAGES))
        self._held: set[int] = set()
        self._dropped: deque[int] = deque()
        """The collector may drop an array on any thread, or in mid-capture, so freeing waits."""

    def empty(self, shape: tuple[int, ...], dtype: mx.Dtype) -> DeviceArray:
        self._free_dropped()
        size, owner = max(prod(shape) * dtype.size, 1), _Allocation()
        address = int(driver("cuMemAllocFromPoolAsync", size, self._pool, self.handle))
        self._held.add(address)
        weakref.finalize(owner, self._dropped.append, address)
        return DeviceArray(owner, address, shape, dtype)

    def copy(self, target: int, source: int, size: int) -> None:
        driver("cuMemcpyDtoDAsync", target, source, size, self.handle)

    def upload(self, target: int, parts: list[np.ndarray]) -> None:
        """Starts copying these int32s, one part after the other."""
        stage = self._next_stage(size := 4 * sum(map(len, parts)))
        np.concatenate(parts, out=stage.memory[:size].view(np.int32))
        driver("cuMemcpyHtoDAsync", target, stage.address, size, self.handle)
        driver("cuEventRecord", stage.event, self.handle)

    def download(self, array: DeviceArray) -> Callable[[], np.ndarray]:
        """Starts on an array's bytes. What it returns waits for them, and for nothing later."""
        stage = self._next_stage(array.nbytes)
        read: list[np.ndarray] = []
        driver("cuMemcpyDtoHAsync", stage.address, array.address, array.nbytes, self.handle)
        driver("cuEventRecord", stage.event, self.handle)

        def finish() -> np.ndarray:
            if not read:
                driver("cuEventSynchronize", stage.event)
                read.append(stage.memory[: array.nbytes].copy())
                stage.unread = None
            return read[0]

        stage.unread = finish
        return finish

    @contextmanager
    def in_order_with_mlx(self) -> Iterator[None]:
        """Keeps what is launched meanwhile in order with MLX's work on the KV.

        MLX doesn't show its stream, so only the whole context can be ordered without the host. That
        spoils any graph that another thread is capturing, as MLX does for its products.
        """
        if not owns_process():
            handover.take_from_mlx(self.wait)
            yield
            return
        driver("cuCtxRecordEvent", self._context, self._border)
        driver("cuStreamWaitEvent", self.handle, self._border, 0)
        try:
            yield
        finally:
            driver("cuEventRecord", self._border, self.handle)
            driver("cuCtxWaitEvent", self._context, self._border)

    def mlx_memory(self) -> tuple[int, int]:
        """Returns the bytes that MLX has allocated on the GPU alone, and those anywhere."""
        used = api().CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        on_device = int(driver("cuMemPoolGetAttribute", self._mlx_pool, used))
        return on_device, mx.get_active_memory() + mx.get_cache_memory()

    def wait(self) -> None:
        driver("cuStreamSynchronize", self.handle)

    def give_back_memory(self) -> None:
        self._free_dropped()
        self.wait()
        driver("cuMemPoolTrimTo", self._pool, 0)

    def close(self) -> None:
        """Frees all of its memory, even what some array still lies in."""
        handover.return_to_mlx()
        self._dropped = deque(self._held)
        self._free_dropped()
        self.wait()
        for stage in self._stages:
            driver("cuEventDestroy", stage.event)
            stage.free()
        driver("cuEventDestroy", self._border)
        driver("cuMemPoolDestroy", self._pool)
        driver("cuStreamDestroy", self.handle)

    def _free_dropped(self) -> None:
        while self._dropped:
            self._held.remove(address := self._dropped.popleft())
            driver("cuMemFreeAsync", address, self.handle)

    def _next_stage(self, size: int) -> _Stage:
        self._stages.rotate()
        stage = self._stages[0]
        if stage.unread:
            stage.unread()
        driver("cuEventSynchronize", stage.event)
        if size > len(stage.memory):
            stage.allocate(max(1 << size.bit_length(), _LEAST_STAGE_BYTES))
        return stage


def _new_pool(device: int) -> Any:
    cuda = api()
    properties = cuda.CUmemPoolProps()
    properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device
    pool = driver("cuMemPoolCreate", properties)
    # It keeps what is freed, since taking that from the system again at each step is slow.
    kept = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    driver("cuMemPoolSetAttribute", pool, kept, cuda.cuuint64_t(2**63))
    return pool
