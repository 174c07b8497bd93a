"""Makes MLX kernels from the .cu files here, and launches them.

A file is cut at its `// == name` lines into a header and the kernels' bodies. MLX adds each body's
signature, and the constants that are written in capitals.
"""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from stepfuse.runtime.backends.portable.activations import Activation

ACTIVATIONS: dict[Activation | None, int] = {None: 0, "silu": 1, "gelu": 2, "clamped": 3}
"""As common.cu numbers them."""

# Each kernel's file, inputs and outputs.
_KERNELS = {
    "store": ("attention", "queries keys values tables norm layer places setup", "q"),
    "attend": ("attention", "q sinks layer tiles page_tables positions reach setup", "out weight"),
    "merge": ("attention", "parts weight qkv setup", "out"),
    "attend_whole": ("encoder", "qkv tiles", "out"),
    "address": ("segments", "segment", "out"),
    "copy_out": ("segments", "addresses size", "out"),
    "copy_in": ("segments", "content addresses size", "done"),
    "add_norm": ("layers", "x delta weight delta_weight", "sum normed"),
    "gate": ("layers", "both", "out"),
    "product": ("products", "x w scales biases bias tiles order", "out"),
    "route": ("experts", "choices", "shares tiles order chosen"),
    "combine": ("experts", "y shares", "out"),
    "convolve": ("mixers", "x weight bias layer rows owners", "out"),
    "recur": ("mixers", "q k v decay beta layer rows", "out"),
    "delta_inputs": ("mixers", "convolved projected log_rate dt_bias", "q k v decay beta"),
    "gated_norm": ("mixers", "mixed projected weight", "out"),
    "sample": ("sample", "logits masks dials keys", "tokens"),
}

Output = tuple[tuple[int, ...], mx.Dtype]


def launch(
    name: str,
    inputs: list[mx.array],
    outputs: Sequence[Output],
    blocks: tuple[int, int],
    threads: int,
    **constants: Any,
) -> list[mx.array]:
    """`constants` are types, integers, booleans and floats."""
    floats = tuple((key, value) for key, value in constants.items() if isinstance(value, float))
    results: list[mx.array] = _kernel(name, floats)(
        inputs=inputs,
        template=[pair for pair in constants.items() if not isinstance(pair[1], float)],
        grid=(blocks[0] * threads, blocks[1], 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[shape for shape, _ in outputs],
        output_dtypes=[dtype for _, dtype in outputs],
    )
    return results


@cache
def _kernel(name: str, floats: tuple[tuple[str, float], ...]) -> Any:
    """MLX's template arguments can't carry floats, so they go into the source."""
    file, inputs, outputs = _KERNELS[name]
    header, *pieces = re.split(r"^// == (\w+)\n", _read("common") + _read(file), flags=re.MULTILINE)
    values = "".join(f"constexpr float {key} = {value!r};\n" for key, value in floats)
    body = values + pieces[pieces.index(name) + 1]
    return mx.fast.cuda_kernel(name, inputs.split(), outputs.split(), body, header)


def _read(file: str) -> str:
    return Path(__file__).with_name(f"{file}.cu").read_text()


def add_norm(
    x: mx.array, delta: mx.array, weight: mx.array, eps: float, delta_weight: mx.array | None
) -> tuple[mx.array, mx.array]:
    total, normed = launch(
        "add_norm",
        [x, delta, weight, weight if delta_weight is None else delta_weight],
        [(x.shape, x.dtype)] * 2,
        blocks=(len(x), 1),
        threads=512,
        T=x.dtype,
        N=x.shape[1],
        NORM_DELTA=delta_weight is not None,
        EPS=eps,
    )
    return total, normed


def gate(both: mx.array, activation: Activation) -> mx.array:
    size = both.shape[1] // 2
    outputs, blocks = [((len(both), size), both.dtype)], (len(both), -(-size // 1024))
    kind = ACTIVATIONS[activation]
    return launch("gate", [both], outputs, blocks, 128, T=both.dtype, N=size, ACTIVATION=kind)[0]
