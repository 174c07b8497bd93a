"""Makes the report of `just verify` from pytest's JUnit files and the benchmark's JSON."""

import getpass
import json
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

INTERRUPTED = "interrupted"
OURS = "http"
PEERS = {"mlx-lm": "mlx_lm.server", "batch-generator": "BatchGenerator"}
"""By their names as targets of the benchmark."""
_NO_TESTS_COLLECTED = 5
_MOST_NAMED = 3


class Run(NamedTuple):
    """What one command left behind."""

    file: Path
    status: int | str | None = None
    """Its exit status, INTERRUPTED, or None if it never began."""


class Section(NamedTuple):
    lines: list[str]
    passed: bool


def report(machine, families, benchmark, bench_arguments, stopped=None):
    """`families` has a Run for each pair of a name and a reference. `stopped` says what ended
    the whole run early."""
    results = {name: _family(name, reference, run) for (name, reference), run in families.items()}
    speed = _speed(benchmark)
    missed = [
        name for name, section in (results | {"benchmark": speed}).items() if not section.passed
    ]
    problem = stopped or (missed and f"not passed: {', '.join(missed)}")
    verdict = f"FAILED ({problem})" if problem else "PASSED"
    lines = [
        "```text",
        f"stepfuse verify: {verdict}",
        *(f"{heading:<10}{text}" for heading, text in machine.items()),
        "",
        _row("Parity", "with", "pass", "fail", "skip", ""),
        *(line for section in results.values() for line in section.lines),
        "",
        f"Throughput over HTTP, as a multiple of each peer's: {anonymous(bench_arguments)}",
        *speed.lines,
        "```",
    ]
    return Section(lines, not problem)


def anonymous(text):
    """Takes paths, the user's name and the host's name out of a text that we didn't write."""
    host = socket.gethostname()
    names = [host, host.partition(".")[0]]
    with suppress(OSError, KeyError):  # a container's user may have no name
        names.append(getpass.getuser())
    if (home := Path.home()).name:
        text = text.replace(str(home), "~")
    text = re.sub(r"(?<![\w.])[~/][^\s,'\]]+", "<path>", text)
    for name in filter(None, names):
        text = re.sub(rf"(?i)(?<![a-z\d]){re.escape(name)}(?![a-z\d])", "<name>", text)
    return text


def _row(name, reference, passed, failed, skipped, verdict):
    return f"{name:<20}{reference:<23}{passed:>4}{failed:>6}{skipped:>6}  {verdict}".rstrip()


def _family(name, reference, run):
    passed, failed, skipped = _outcomes(run.file)
    if run.status in (None, INTERRUPTED):
        verdict = _ending(run.status)
    elif failed:
        verdict = "FAILED"
    elif run.status not in (0, _NO_TESTS_COLLECTED):
        verdict = _ending(run.status)
    else:
        verdict = "passed" if passed else "NO TEST RAN"
    lines = [_row(name, reference, len(passed), len(failed), len(skipped), verdict)]
    lines += [f"    {anonymous(test)}" for test in failed[:_MOST_NAMED]]
    if failed[_MOST_NAMED:]:
        lines[-1] += f" and {len(failed) - _MOST_NAMED} more"
    return Section(lines, verdict == "passed")


def _outcomes(file):
    """Returns the names of the tests that passed, failed and were skipped."""
    try:
        cases = list(ElementTree.parse(file).iter("testcase"))
    except (OSError, ElementTree.ParseError):
        cases = []
    tags = {}
    for case in cases:  # a test that also fails in its teardown is there twice
        if name := case.get("name"):  # one that was interrupted has none
            tags.setdefault((case.get("classname"), name), set()).update(c.tag for c in case)
    passed, failed, skipped = [], [], []
    for (_, name), own in tags.items():
        kind = failed if own & {"failure", "error"} else skipped if "skipped" in own else passed
        kind.append(name)
    return passed, failed, skipped


def _speed(run):
    try:
        figures = json.loads(run.file.read_text())
    except (OSError, ValueError):
        figures = []
    loads = {}
    for each in figures:
        loads.setdefault(each["load"], {})[each["target"]] = each["tokens_per_second"]
    lines, whole = [], bool(loads)
    for load, rates in loads.items():
        ours = rates.get(OURS)
        ratios = {name: ours / rates[p] for p, name in PEERS.items() if ours and rates.get(p)}
        whole &= len(ratios) == len(PEERS)
        cells = (f"{ratios[n]:.2f}x {n}" if n in ratios else f"no {n}" for n in PEERS.values())
        lines.append(f"{anonymous(load):<22} {', '.join(cells)} (ours: {ours or 0:.0f} tokens/s)")
    if run.status != 0:
        lines.append(f"benchmark: {_ending(run.status)}")
    elif not whole:
        lines.append("benchmark: FIGURES ARE MISSING")
    return Section(lines, run.status == 0 and whole)


def _ending(status):
    if status in (None, INTERRUPTED):
        return "INTERRUPTED" if status else "NOT RUN"
    return f"CRASHED (signal {-status})" if status < 0 else f"FAILED (exit status {status})"
