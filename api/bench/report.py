"""Reduces timings to figures, and prints them side by side."""

from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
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
    prompt_tokens_per_second: float
    first_token_ms: float
    gap_p50_ms: float | None
    gap_p99_ms: float | None
    gap_max_ms: float | None
    tokens_per_step: float | None
    peak_memory_mb: float | None


def figures(
    load: str, target: str, jobs: list[Job], rounds: list[list[Timing]], pid: int | None
) -> Figures:
    seconds = [max(t.ended for t in one) - min(t.sent for t in one) for one in rounds]
    tokens = [sum(t.tokens for t in one) for one in rounds]
    timings = [timing for one in rounds for timing in one]
    gaps = [1e3 * (late - early) for t in timings for early, late in pairwise(t.pieces)]
    p50, p99, most = np.percentile(gaps, [50, 99, 100]).tolist() if gaps else (None,) * 3
    steps = sum(t.steps for t in timings)
    return Figures(
        load,
        target,
        median(count / time for count, time in zip(tokens, seconds, strict=True)),
        sum(job.prompt_tokens for job in jobs) / median(seconds),
        1e3 * median((t.pieces or [t.ended])[0] - t.sent for t in timings),
        p50,
        p99,
        most,
        sum(tokens) / steps if steps else None,
        _peak_memory(pid),
    )


def show(rows: list[Figures]) -> None:
    """One load's figures. Each ratio is the first target's throughput over that row's."""
    table = Table("target", title=rows[0].load, title_justify="left", box=box.SIMPLE_HEAD)
    headings = ("tokens/s", "prompt/s", "first ms", "gap p50", "gap p99", "gap max", "per step")
    for heading in (*headings, "peak MB", "ratio"):
        table.add_column(heading, justify="right")
    for row in rows:
        values = [getattr(row, name) for name in Figures.__struct_fields__[2:]]
        cells = ("" if v is None else f"{v:.0f}" if v >= 1000 else f"{v:.4g}" for v in values)
        ratio = (
            rows[0].tokens_per_second / row.tokens_per_second if row.tokens_per_second else np.inf
        )
        table.add_row(row.target, *cells, f"{ratio:.2f}x")
    console = Console(markup=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def _peak_memory(pid: int | None) -> float | None:
    """A process's highest resident memory so far, where the system tells it."""
    status = Path(f"/proc/{pid}/status")
    lines = status.read_text().splitlines() if pid and status.exists() else []
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), None)
