"""Makes MLX kernels from the .cu files here, and launches those of layers.cu.

A file is cut at its `// == name` lines into a header and the kernels' bodies. MLX adds each body's
signature, and the constants that are written in capitals.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

# Each kernel's file, inputs and outputs.
_KERNELS = {
    "store": ("attention", "qkv tables norm layer places setup", "q"),
    "attend": ("attention", "q layer tiles page_tables positions setup", "out weight"),
    "merge": ("attention", "parts weight setup", "out"),
    "address": ("segments", "segment", "out"),
    "copy_out": ("segments", "addresses size", "out"),
    "copy_in": ("segments", "content addresses size", "done"),
    "add_norm": ("layers", "x delta weight", "sum normed"),
    "gate": ("layers", "both", "out"),
    "product": ("layers", "x w scales biases", "out"),
    "sample": ("sample", "logits masks dials keys", "tokens"),
}


@cache
def kernel(name: str, **constants: float) -> Any:
    """`constants` are the floating-point ones, which MLX's template arguments can't carry."""
    file, inputs, outputs = _KERNELS[name]
    header, *pieces = re.split(r"^// == (\w+)\n", _read("common") + _read(file), flags=re.MULTILINE)
    body = pieces[pieces.index(name) + 1]
    values = "".join(f"constexpr float {key} = {value!r};\n" for key, value in constants.items())
    return mx.fast.cuda_kernel(name, inputs.split(), outputs.split(), values + body, header)


def _read(file: str) -> str:
    return Path(__file__).with_name(f"{file}.cu").read_text()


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
