"""Makes MLX kernels from the bodies in kernels.cu, and launches those that need no KV."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

_SIGNATURES = {
    "store": ("qkv tables norm keys values places setup", "q"),
    "attend": ("q keys values tiles page_tables positions setup", "out weight"),
    "merge": ("parts weight setup", "out"),
    "add_norm": ("x delta weight", "sum normed"),
    "gate": ("both", "out"),
}


@cache
def kernel(name: str, **constants: float) -> Any:
    """`constants` are the floating-point ones, which MLX's template arguments can't carry."""
    _, *pieces = re.split(r"^// == (\w+)\n", _source(), flags=re.MULTILINE)
    bodies = dict(zip(pieces[::2], pieces[1::2], strict=True))
    values = "".join(f"constexpr float {key} = {value!r};\n" for key, value in constants.items())
    inputs, outputs = _SIGNATURES[name]
    return mx.fast.cuda_kernel(
        name, inputs.split(), outputs.split(), values + bodies[name], bodies["header"]
    )


@cache
def _source() -> str:
    return Path(__file__).with_name("kernels.cu").read_text()


def add_norm(
    x: mx.array, delta: mx.array, weight: mx.array, eps: float
) -> tuple[mx.array, mx.array]:
    total, normed = kernel("add_norm", EPS=eps)(
        inputs=[x, delta, weight],
        template=[("T", x.dtype), ("N", x.shape[1])],
        grid=(512 * len(x), 1, 1),
        threadgroup=(512, 1, 1),
        output_shapes=[x.shape, x.shape],
        output_dtypes=[x.dtype, x.dtype],
    )
    return total, normed


def gate(both: mx.array) -> mx.array:
    size = both.shape[1] // 2
    out: mx.array = kernel("gate")(
        inputs=[both],
        template=[("T", both.dtype), ("N", size)],
        grid=(size // 8, len(both), 1),
        threadgroup=(128, 1, 1),
        output_shapes=[(len(both), size)],
        output_dtypes=[both.dtype],
    )[0]
    return out
