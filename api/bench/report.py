"""Reduces timings to figures, and prints them side by side."""

from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from msgspec import Struct
from rich import box
from rich.console import Console
from rich.table import Table

from stepfuse.api.bench.loads import Job
from stepfuse.api.bench.targets import Timing


class Figures(Struct):
    load: str
    target: str
    tokens_per_second: float
    """Generated tokens over the time from first request to last token: the median round's."""
    requests_per_second: float
    decode_tokens_per_second: float | None
    """One request's, after its first token: the median request's."""
    prompt_tokens_per_second: float | None
    first_token_ms: float
    gap_p50_ms: float | None
    gap_p99_ms: float | None
    gap_max_ms: float | None
    tokens_per_step: float | None
    cpu_us_per_token: float | None
    """The CPU time of all the server's threads and ranks, for each token: the median round's."""
    peak_memory_mb: float | None
    start_seconds: float | None
    """From starting the server to its first token."""
    requests: list[tuple[int, int, float]]
    """Each one's tokens, steps and seconds."""
    inputs_per_second: float | None = None
    """Of a load that embeds. Its `tokens_per_second` are those of the inputs."""
    resident_mb: list[float] = []
    """The server's memory after each round and its pause. Of several ranks, the largest's."""
    accepted_length: float | None = None
    """If anything was proposed: the tokens that a step gave, but for forced ones."""
    acceptance: float | None = None
    """The share of all proposals that was accepted."""
    kl: float | None = None
    kv_bytes_per_token: float | None = None


_HEADINGS = {
    "tokens_per_second": "tokens/s",
    "requests_per_second": "requests/s",
    "inputs_per_second": "inputs/s",
    "decode_tokens_per_second": "decode/s",
    "prompt_tokens_per_second": "prompt/s",
    "first_token_ms": "first ms",
    "gap_p50_ms": "gap p50",
    "gap_p99_ms": "gap p99",
    "gap_max_ms": "gap max",
    "tokens_per_step": "per step",
    "accepted_length": "accepted length",
    "acceptance": "acceptance",
    "cpu_us_per_token": "CPU µs",
    "peak_memory_mb": "peak MB",
    "start_seconds": "start s",
    "kl": "KL",
    "kv_bytes_per_token": "KV bytes",
}


def figures(
    load: str, target: str, jobs: list[Job], rounds: list[list[Timing]], pid: int | None
) -> Figures:
    seconds = [max(t.ended for t in one) - min(t.sent for t in one) for one in rounds]
    tokens = [sum(t.tokens for t in one) for one in rounds]
    timings = [timing for one in rounds for timing in one]
    gaps = [1e3 * (late - early) for t in timings for early, late in pairwise(t.pieces)]
    gaps = [1e3 * gap for t in timings for gap in t.background_gaps] or gaps
    p50, p99, most = np.percentile(gaps, [50, 99, 100]).tolist() if gaps else (None,) * 3
    steps = sum(t.steps for t in timings)
    proposed, accepted = sum(t.proposed for t in timings), sum(t.accepted for t in timings)
    decoding = [(t.tokens - 1) / (t.ended - t.pieces[0]) for t in timings if len(t.pieces) > 1]
    starts = [(t.pieces or [t.ended])[0] - t.launched for t in timings if t.launched]
    cpu = [one[0].cpu_seconds / n for one, n in zip(rounds, tokens, strict=True) if pid and n]
    return Figures(
        load,
        target,
        median(count / time for count, time in zip(tokens, seconds, strict=True)),
        len(rounds[0]) / median(seconds),
        median(decoding) if decoding else None,
        sum(job.prompt_tokens for job in jobs) / median(seconds) or None,
        1e3 * median((t.pieces or [t.ended])[0] - t.sent for t in timings if t.ended),
        p50,
        p99,
        most,
        sum(tokens) / steps if steps else None,
        1e6 * median(cpu) if cpu else None,
        _peak_memory(pid),
        median(starts) if starts else None,
        [(t.tokens, t.steps, t.ended - t.sent) for t in timings],
        sum(len(job.fields.get("input", ())) for job in jobs) / median(seconds) or None,
        [one[0].resident_mb for one in rounds if one[0].resident_mb],
        1 + accepted / steps if proposed else None,
        accepted / proposed if proposed else None,
    )


def show(rows: list[Figures]) -> None:
    """One load's figures.

    `ratio` is the first target's throughput over that row's. `speed` is the median of the same
    ratio for single requests, and `steps` of how many times more steps that row took for a token.
    """
    table = Table("target", title=rows[0].load, title_justify="left", box=box.SIMPLE_HEAD)
    names = [name for name in _HEADINGS if any(getattr(row, name) is not None for row in rows)]
    for heading in (*map(_HEADINGS.__getitem__, names), "ratio", "speed", "steps"):
        table.add_column(heading, justify="right")
    for row in rows:
        values = [getattr(row, name) for name in names]
        cells = ("" if v is None else f"{v:.0f}" if v >= 1000 else f"{v:.4g}" for v in values)
        pairs = [
            (a, b) for a, b in zip(rows[0].requests, row.requests, strict=True) if a[0] and b[0]
        ]
        ratios = [
            [rows[0].tokens_per_second / row.tokens_per_second] if row.tokens_per_second else [],
            [a[0] / a[2] / (b[0] / b[2]) for a, b in pairs],
            [a[0] / a[1] / (b[0] / b[1]) for a, b in pairs if a[1] and b[1]],
        ]
        table.add_row(
            row.target, *cells, *(f"{median(each):.2f}x" if each else "" for each in ratios)
        )
    console = Console(markup=False, emoji=False)
    console.width = console.width if console.is_terminal else 240
    console.print(table)


def cpu_seconds(pid: int | None) -> float:
    return float(sum(sum(each.cpu_times()[:2]) for each in processes_of(pid)))


def resident_mb(pid: int | None) -> float | None:
    return max((float(each.memory_info().rss / 2**20) for each in processes_of(pid)), default=None)


def _peak_memory(pid: int | None) -> float | None:
    """The highest resident memory of any rank so far, where the system tells it."""
    files = [Path(f"/proc/{each.pid}/status") for each in processes_of(pid)]
    lines = [line for file in files if file.exists() for line in file.read_text().splitlines()]
    peaks = (int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM"))
    return max(peaks, default=None)


def processes_of(pid: int | None) -> list[psutil.Process]:
    """Returns a server's process, and those that it has started."""
    return [psutil.Process(pid), *psutil.Process(pid).children()] if pid else []
