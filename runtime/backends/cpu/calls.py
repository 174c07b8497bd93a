"""Runs a job in C as a step of MLX's graph, by making it look like a matrix product."""

import struct
from collections.abc import Sequence
from enum import IntEnum, auto

import mlx.core as mx
import numpy as np

from stepfuse.runtime.backends.cpu import blas


class Job(IntEnum):
    """As kernels/jobs.h numbers them."""

    PRODUCT = 0
    LOOK_UP = auto()
    EXPERTS = auto()
    ATTEND = auto()
    LAYERS = auto()
    ADD_NORM = auto()
    ACTIVATE = auto()
    SOFTMAX = auto()
    CONVOLVE = auto()
    RECUR = auto()
    ZEROS = auto()
    LINEAR = auto()
    LAYER_NORM = auto()
    AFTER_ATTENTION = auto()
    ATTEND_WHOLE = auto()
    HALF_LAYER = auto()


class Tables:
    """Collects a job's tables, which are arrays of any 32-bit type."""

    def __init__(self, *tables: mx.array) -> None:
        self.parts: list[mx.array] = []
        self._size = 0
        for table in tables:
            self.add(table)

    def add(self, table: mx.array | None) -> int:
        """Returns its offset in words, or -1 for none."""
        if table is None:
            return -1
        self.parts.append(table.flatten().view(mx.int32))
        self._size += table.size
        return self._size - table.size


def words(*values: float) -> bytes:
    """Integers and floats, as 32-bit members of a C structure."""
    kinds = "".join("f" if isinstance(value, float) else "i" for value in values)
    return struct.pack(f"={kinds}", *values)


def addresses(*values: int) -> bytes:
    return struct.pack(f"={len(values)}Q", *values)


def address_of(array: mx.array | np.ndarray | None) -> int:
    """The caller keeps the array for as long as a kernel may read it."""
    return 0 if array is None else int(np.asarray(array).ctypes.data)


def operand(memory: mx.array, shape: Sequence[int], offset: int = 0) -> mx.array:
    """MLX only hands this view's address to cblas_sgemm. No other operation may read it."""
    return mx.as_strided(memory, shape, (1, shape[0]), offset)


def multiply(x: mx.array, operand: mx.array, addend: mx.array | None = None) -> mx.array:
    """Every job starts here. `x` must not be a transposed view: MLX passes that on as it lies.

    The job finds the `addend` where its result goes.
    """
    return x @ operand if addend is None else mx.addmm(addend, x, operand)


def call(
    job: Job,
    arguments: bytes,
    x: mx.array,
    width: int,
    tables: Tables | None = None,
    addend: mx.array | None = None,
) -> mx.array:
    """Returns `[len(x), width]` in float32. Each row of `x` has at least two elements."""
    header = mx.array(
        np.frombuffer(blas.SIGNATURE + words(job) + arguments.ljust(44, b"\0"), np.int32)
    )
    memory = mx.concatenate([header, *(tables.parts if tables else ())]).view(mx.float32)
    rows = mx.contiguous(x.astype(mx.float32))
    return multiply(rows, operand(memory, (x.shape[1], width)), addend)
