"""Runs the parity tests and the benchmark, and prints a report whatever becomes of them.

python -m support.verify MODEL [ARGUMENTS OF THE BENCHMARK]
"""

import os
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from support import machine
from support.verify_report import INTERRUPTED, OURS, PEERS, Run, report

ROOT = Path(__file__).parents[2]
# With a worker, a crash in MLX fails one test by name, and the others still run.
PYTEST = [sys.executable, "-m", "pytest", "--quiet", "--numprocesses=1"]
BENCH = [sys.executable, "-m", "stepfuse", "bench"]
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECONDS_TO_END = 20


class Family(NamedTuple):
    name: str
    reference: str
    """What its tests compare with."""
    tests: list[str]
    keywords: str = ""
    """For pytest's -k."""


_DECODERS = [
    "tests/runtime/models/test_parity.py",
    "tests/runtime/models/test_architectures.py::test_batched_logprobs_equal_the_stock_models",
]
_NOT_DENSE = {
    "sliding window": "sliding_window or gemma2 or gemma3 or gemma4 or cohere2",
    "hybrid/recurrent": "hybrid or mamba or qwen3_5 or falcon_h1 or kimi or jamba or recurrent",
    "experts": "experts or qwen3_moe or mixtral or llama4",
    "latent attention": "latent or deepseek",
    "sinks": "sinks or gpt_oss",
}
FAMILIES = [
    Family("dense", "mlx-lm", _DECODERS, f"not ({' or '.join(_NOT_DENSE.values())})"),
    *(Family(name, "mlx-lm", _DECODERS, keywords) for name, keywords in _NOT_DENSE.items()),
    Family("vision", "mlx-vlm", ["tests/actors/inputs/test_images.py"], "equals_mlx_vlm"),
    Family(
        "embedders",
        "sentence-transformers",
        ["tests/actors/retrieval/test_agreement.py"],
        "tiny_models or real_models",
    ),
    Family(
        "denoisers",
        "mlx-vlm, a plain call",
        ["tests/actors/test_denoising.py"],
        "equals_mlx_vlm or time_of_revealing or whole_gap",
    ),
    Family(
        "draft heads",
        "other libraries",
        ["tests/runtime/engine/test_heads.py"],
        "equal_the_references",
    ),
    Family("real weights", "mlx-lm", ["tests/api/test_real_model.py"], "not reported_faults"),
    Family(
        "attention/sampler",
        "float64",
        ["tests/runtime/backends/test_attention.py", "tests/runtime/sampling/test_sampler.py"],
    ),
    Family("composition matrix", "a plain solo run", ["tests/test_matrix.py"]),
]


def verify(arguments, scratch):
    """Returns the report."""
    commands = {}
    files = {family[:2]: scratch / f"{at}.xml" for at, family in enumerate(FAMILIES)}
    for family, file in zip(FAMILIES, files.values(), strict=True):
        commands[file] = [*PYTEST, *family.tests, "-k", family.keywords, f"--junit-xml={file}"]
    figures = scratch / "figures.json"
    # Its own loads are 1 client and 8. Echo would feast on the repetitive replies to random words.
    options = ["--preset=auto", "--set=composition.echo=false", f"--json={figures}"]
    commands[figures] = [*BENCH, *options, *(f"--target={t}" for t in (OURS, *PEERS)), *arguments]

    described, statuses, stopped = {}, {}, None
    try:
        described = machine.describe()
        for file, command in commands.items():
            statuses[file] = INTERRUPTED
            statuses[file] = _run(command)
    except KeyboardInterrupt:
        stopped = "interrupted"
    except Exception as error:
        traceback.print_exc()
        stopped = f"stopped by {type(error).__name__}"
    runs = {key: Run(file, statuses.get(file)) for key, file in files.items()}
    benchmark = Run(figures, statuses.get(figures))
    return report(described, runs, benchmark, " ".join(arguments), stopped)


def _run(command):
    """Returns the exit status, and leaves none of the command's workers or servers behind."""
    # An interruption inside `Popen` would lose the process, so signals wait until it has returned.
    came = []
    _on_signals(lambda number, _: came.append(number))
    try:
        options = {"cwd": ROOT, "stdin": subprocess.DEVNULL, "start_new_session": True}
        process = subprocess.Popen(command, **options)
    except Exception:
        _on_signals(signal.default_int_handler)
        raise
    try:
        _on_signals(signal.default_int_handler)
        if came:
            raise KeyboardInterrupt
        return process.wait()
    except KeyboardInterrupt:
        _signal_all(process, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_END)  # pytest writes what it has so far
        raise
    finally:
        _signal_all(process, signal.SIGKILL)
        process.wait()


def _signal_all(process, number):
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for zombies
        os.killpg(process.pid, number)


def _on_signals(handler):
    for number in SIGNALS:
        signal.signal(number, handler)


def main(arguments):
    _on_signals(signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        lines, passed = verify(arguments, Path(scratch))
        print("", *lines, sep="\n", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
