"""Compiles the kernels in the .cu files here with NVRTC, and keeps the results on disk.

A file is cut at its `// == name` lines into a header and the kernels' bodies. Each body gets a
signature, and the constants that are written in capitals.
"""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from stepfuse.config.errors import ModelError
from stepfuse.config.paths import cache_folder
from stepfuse.runtime.backends.cuda.bindings import nvrtc

KEPT_KERNELS = 2048
"""A model uses a few dozen, and each takes 5 to 200 KB."""
ADDRESSED = [f"array{at}" for at in range(32)]

# Each kernel's file, inputs, outputs and scalars. A scalar is an int unless it is called `number`.
_KERNELS = {
    "store": ("attention", "queries keys values tables norm ints", "q", "place layer"),
    "attend": ("attention", "q sinks ints reach", "parts weight", "place layer"),
    "attend_long": ("attention", "q sinks ints reach", "parts weight", "place layer"),
    "merge": ("attention", "parts weight long_parts long_weight qkv others ints", "out", "place"),
    "attend_whole": ("encoder", "qkv tiles", "out", "count"),
    "addresses": ("segments", " ".join(ADDRESSED), "out", ""),
    "copy_out": ("segments", "addresses", "out", "size"),
    "copy_in": ("segments", "content addresses", "done", "size step"),
    "next_tokens": ("segments", "codes", "out", "count"),
    "choose": ("segments", "previous", "ints", "table rows most count width turn"),
    "join": ("layers", "a b", "out", ""),
    "take_columns": ("layers", "x columns", "out", ""),
    "add_norm": ("layers", "x delta weight delta_weight", "sum normed", ""),
    "gate": ("layers", "both", "out", ""),
    "map": ("layers", "a b", "out", "columns a_row a_column b_row b_column number"),
    "product": ("products", "x w scales biases bias tiles order", "out", "tokens K N"),
    "widen": ("products", "w scales biases ids", "out", "K N"),
    "route": ("experts", "choices", "shares tiles order chosen", "tokens"),
    "combine": ("experts", "y shares", "out", ""),
    "convolve": ("mixers", "x weight bias rows owners", "out", "layer stride"),
    "recur": ("mixers", "q k v decay beta rows", "out", "layer count"),
    "delta_inputs": (
        "mixers",
        "convolved projected log_rate dt_bias",
        "q k v decay beta",
        "stride",
    ),
    "gated_norm": ("mixers", "mixed projected weight", "out", "stride"),
    "sample": ("sample", "logits all_ints", "records", "place"),
}
_TYPES = {
    mx.bool_: "bool",
    mx.uint8: "unsigned char",
    mx.uint32: "unsigned",
    mx.int32: "int",
    mx.uint64: "unsigned long long",
    mx.int64: "long long",
    mx.bfloat16: "bfloat16",
    mx.float16: "float16",
    mx.float32: "float",
}


class Kernel(NamedTuple):
    """One variant of a kernel."""

    name: str
    types: tuple[mx.Dtype, ...]
    """Of its inputs, and then of its outputs."""
    threads: int
    constants: tuple[tuple[str, Any], ...]
    """Types, integers, booleans and floats."""


def source_of(kernel: Kernel) -> str:
    file, inputs, outputs, scalars = _KERNELS[kernel.name]
    header, *pieces = _pieces(file)
    body = pieces[pieces.index(kernel.name) + 1].replace("ARRAYS", ", ".join(ADDRESSED))
    parameters = [
        f"{'const ' * (name in inputs.split())}{_TYPES[dtype]}* {name}"
        for name, dtype in zip(f"{inputs} {outputs}".split(), kernel.types, strict=True)
    ]
    parameters += [f"{'float' if name == 'number' else 'int'} {name}" for name in scalars.split()]
    # A body that doesn't say when it awaits its inputs does so at once.
    start = "start_next_kernel();\n" + "await_inputs();\n" * ("await_inputs" not in body)
    # Without the bounds' 1, the compiler saves registers by making each load wait for the last.
    return (
        f'{header}extern "C" __global__ void __launch_bounds__({kernel.threads}, 1) '
        f"{symbol(kernel)}({', '.join(parameters)}) {{\n"
        f"{''.join(_constant(*pair) for pair in kernel.constants)}{start}{body}}}\n"
    )


def symbol(kernel: Kernel) -> str:
    return f"stepfuse_{kernel.name}"


@cache
def compiled(kernel: Kernel, architecture: str) -> bytes:
    """Returns its machine code. Several threads may compile at once."""
    source = source_of(kernel)
    recipe = repr((source, architecture, nvrtc("nvrtcVersion")))
    name = f"{kernel.name}-{hashlib.sha256(recipe.encode()).hexdigest()[:24]}"
    with suppress(OSError, RuntimeError):  # it is absent, or there is no home folder
        file = cache_folder() / "cuda" / name
        digest, code = (stored := file.read_bytes())[:32], stored[32:]
        if hashlib.sha256(code).digest() == digest:
            with suppress(OSError):
                os.utime(file)
            return code
    code = _compile(source, kernel.name, architecture)
    with suppress(
        OSError, RuntimeError
    ):  # the cache is read-only, or another process is pruning it
        _store(cache_folder() / "cuda" / name, hashlib.sha256(code).digest() + code)
    return code


@cache
def this_architecture() -> str:
    info = mx.device_info()
    number = f"{info['compute_capability_major']}{info['compute_capability_minor']}"
    return f"sm_{number}{'a' * (number == '90')}"


def keep_mlx_kernels() -> None:
    """MLX keeps its own under /tmp, where they don't last, and whatever GPU they were built for."""
    with suppress(RuntimeError):
        folder = cache_folder() / f"mlx-{mx.__version__}-{this_architecture()}"  # type: ignore[attr-defined]
        os.environ.setdefault("MLX_PTX_CACHE_DIR", str(folder))


def _compile(source: str, name: str, architecture: str) -> bytes:
    program = nvrtc("nvrtcCreateProgram", source.encode(), f"{name}.cu".encode(), 0, [], [])
    options = [
        b"--std=c++20",
        b"--device-as-default-execution-space",
        f"--gpu-architecture={architecture}".encode(),
    ]
    try:
        nvrtc("nvrtcCompileProgram", program, len(options), options)
        return _fetch("nvrtcGetCUBIN", program)
    except RuntimeError as error:
        text = _fetch("nvrtcGetProgramLog", program)
        reason = text.decode(errors="replace").strip("\0\n ") or error
        raise ModelError(f"the {name} kernel can't be built for {architecture}: {reason}") from None
    finally:
        nvrtc("nvrtcDestroyProgram", program)


def _fetch(function: str, program: Any) -> bytes:
    nvrtc(function, program, content := bytearray(nvrtc(f"{function}Size", program)))
    return bytes(content)


def _store(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as scratch:
        scratch.write(content)
    Path(scratch.name).replace(file)
    if len(files := list(file.parent.iterdir())) > KEPT_KERNELS:
        for unused in sorted(files, key=lambda each: -each.stat().st_mtime)[KEPT_KERNELS:]:
            unused.unlink()


def _constant(name: str, value: Any) -> str:
    if isinstance(value, mx.Dtype):
        return f"using {name} = {_TYPES[value]};\n"
    kind = "float" if isinstance(value, float) else "bool" if isinstance(value, bool) else "int"
    return f"constexpr {kind} {name} = {str(value).lower()};\n"


@cache
def _pieces(file: str) -> list[str]:
    texts = (Path(__file__).with_name(f"{name}.cu").read_text() for name in ("ptx", "common", file))
    return re.split(r"^// == (\w+)\n", "".join(texts), flags=re.MULTILINE)
