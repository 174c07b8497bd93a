"""Launches our kernels: through MLX on its arrays, or into the trace of their inputs."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from stepfuse.runtime.backends.cuda import compiler
from stepfuse.runtime.backends.cuda.compiler import ADDRESSED, Kernel
from stepfuse.runtime.backends.cuda.tracing import Launch, Output, Traced
from stepfuse.runtime.backends.portable.activations import Activation

ACTIVATIONS: dict[Activation | None, int] = {None: 0, "silu": 1, "gelu": 2, "clamped": 3}
"""As common.cu numbers them."""


def launch(
    name: str,
    inputs: list[mx.array],
    outputs: Sequence[Output],
    blocks: tuple[int, int],
    threads: int,
    scalars: Sequence[int] = (),
    shared_bytes: int = 0,
    **constants: Any,
) -> list[mx.array]:
    """Each set of `constants` is compiled apart. They are types, integers, booleans and floats."""
    types = (*(x.dtype for x in inputs), *(dtype for _, dtype in outputs))
    kernel = Kernel(name, types, threads, tuple(constants.items()))
    call = Launch(kernel, blocks, scalars, shared_bytes)
    for x in inputs:
        if isinstance(x, Traced):
            return x.trace.record(call, inputs, outputs)
    return _through_mlx(call, inputs, outputs)


def matmul(x: mx.array, weight: mx.array, bias: mx.array | None) -> mx.array:
    """Returns `x @ weight.T + bias`, from cuBLAS."""
    if not isinstance(x, Traced):
        return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)
    if x.dtype != weight.dtype:
        raise TypeError(f"no kernel multiplies {x.dtype} by {weight.dtype}")
    (y,) = x.trace.record(None, [x, weight], [((len(x), len(weight)), x.dtype)])
    return y if bias is None else y + bias


def addresses_of(arrays: Sequence[mx.array]) -> list[int]:
    """Waits for them. Each must be contiguous, and moves if the host reads it."""
    count, found = len(ADDRESSED), []
    call = Launch(Kernel("addresses", (*[mx.uint8] * count, mx.uint64), 1, ()), (1, 1))
    for first in range(0, len(arrays), count):
        some = list(arrays[first : first + count])
        found += _through_mlx(call, (some * count)[:count], [((count,), mx.uint64)])
    addresses: Any = mx.concatenate(found).tolist() if found else []
    return list(addresses[: len(arrays)])


def add_norm(
    x: mx.array,
    delta: mx.array | None,
    weight: mx.array,
    eps: float,
    delta_weight: mx.array | None = None,
) -> tuple[mx.array, mx.array]:
    total, normed = launch(
        "add_norm",
        [
            x,
            x if delta is None else delta,
            weight,
            weight if delta_weight is None else delta_weight,
        ],
        [(x.shape, x.dtype)] * 2,
        blocks=(len(x), 1),
        threads=512,
        T=x.dtype,
        N=x.shape[1],
        ADD=delta is not None,
        NORM_DELTA=delta_weight is not None,
        EPS=float(eps),
    )
    return total, normed


def gate(both: mx.array, activation: Activation) -> mx.array:
    size = both.shape[1] // 2
    outputs, blocks = [((len(both), size), both.dtype)], (len(both), -(-size // 1024))
    kind = ACTIVATIONS[activation]
    return launch("gate", [both], outputs, blocks, 128, T=both.dtype, N=size, ACTIVATION=kind)[0]


def join(a: mx.array, b: mx.array) -> mx.array:
    width = a.shape[1] + b.shape[1]
    outputs, blocks = [((len(a), width), a.dtype)], (len(a), -(-width // 256))
    return launch("join", [a, b], outputs, blocks, 256, A=a.shape[1], B=b.shape[1])[0]


def take_columns(x: mx.array, columns: mx.array, filler: float) -> mx.array:
    outputs, blocks = [((len(x), len(columns)), x.dtype)], (len(x), -(-len(columns) // 256))
    constants = {"T": x.dtype, "M": x.shape[1], "N": len(columns), "FILLER": float(filler)}
    return launch("take_columns", [x, columns], outputs, blocks, 256, (), 0, **constants)[0]


def _through_mlx(call: Launch, inputs: list[mx.array], outputs: Sequence[Output]) -> list[mx.array]:
    kernel = call.kernel
    results: list[mx.array] = mx.fast.precompiled_cuda_kernel(
        name=compiler.symbol(kernel),
        compiled_source=compiler.compiled(kernel, compiler.this_architecture()),
        inputs=inputs,
        output_shapes=[shape for shape, _ in outputs],
        output_dtypes=[dtype for _, dtype in outputs],
        scalars=list(call.scalars),
        grid=(call.blocks[0] * kernel.threads, call.blocks[1], 1),
        threadgroup=(kernel.threads, 1, 1),
        shared_memory=call.shared_bytes,
        ensure_row_contiguous=True,
    )
    return results
