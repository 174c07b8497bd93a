"""The report of `just verify`, with small programs in place of pytest and the benchmark."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import machine, verify
from support.verify_report import INTERRUPTED, Run, report

PASS = '<testcase classname="a" name="test_right"/>'
FAIL = '<testcase classname="a" name="test_wrong[x]"><failure message="secret"/></testcase>'
ERROR = '<testcase classname="a" name="test_right"><error message="in teardown"/></testcase>'
SKIP = '<testcase classname="a" name="test_elsewhere"><skipped/></testcase>'
RATES = {"http": 300, "mlx-lm": 100, "batch-generator": 200}


def junit(cases):
    return f"<testsuites><testsuite>{cases}</testsuite></testsuites>"


def figures(rates=RATES):
    rows = [
        {"load": f"clients={clients}", "target": target, "tokens_per_second": rate}
        for clients in (1, 8)
        for target, rate in (rates | {"http": rates["http"] * clients}).items()
    ]
    return json.dumps(rows)


def squeezed(lines):
    return [" ".join(line.split()) for line in lines]


@pytest.fixture
def reported(tmp_path):
    def run(name, text, status):
        if text is not None:
            (tmp_path / name).write_text(text)
        return Run(tmp_path / name, status)

    def make(tests=None, bench=None, arguments="model"):
        families = {("dense", "mlx-lm"): run("tests", *tests or (junit(PASS + SKIP), 0))}
        lines, passed = report({}, families, run("bench", *bench or (figures(), 0)), arguments)
        assert ("stepfuse verify: PASSED" in lines) == passed
        return squeezed(lines), passed

    return make


def test_a_good_run_has_counts_and_ratios(reported):
    lines, passed = reported()
    assert passed
    assert "dense mlx-lm 1 0 1 passed" in lines
    assert lines[-3:-1] == [
        "clients=1 3.00x mlx_lm.server, 1.50x BatchGenerator (ours: 300 tokens/s)",
        "clients=8 24.00x mlx_lm.server, 12.00x BatchGenerator (ours: 2400 tokens/s)",
    ]


@pytest.mark.parametrize(
    ("text", "status", "row"),
    [
        (junit(PASS + FAIL), 1, "1 1 0 FAILED"),
        (junit(PASS + ERROR), 1, "0 1 0 FAILED"),
        (junit(SKIP), 0, "0 0 1 NO TEST RAN"),
        (junit(""), 5, "0 0 0 NO TEST RAN"),
        (None, 0, "0 0 0 NO TEST RAN"),
        (junit(PASS), 3, "1 0 0 FAILED (exit status 3)"),
        (junit(PASS)[:-9], -11, "0 0 0 CRASHED (signal 11)"),
        (junit(PASS + "<testcase/>"), INTERRUPTED, "1 0 0 INTERRUPTED"),
        (None, None, "0 0 0 NOT RUN"),
    ],
)
def test_a_family_that_did_not_pass_fails_the_report(reported, text, status, row):
    lines, passed = reported(tests=(text, status))
    assert not passed
    assert {f"dense mlx-lm {row}", "stepfuse verify: FAILED (not passed: dense)"} <= {*lines}


def test_the_first_failures_are_named(reported):
    lines, _ = reported(tests=(junit("".join(FAIL.replace("x", n) for n in "12345")), 1))
    assert [line for line in lines if "test_" in line] == [
        *("test_wrong[1]", "test_wrong[2]", "test_wrong[3] and 2 more")
    ]


@pytest.mark.parametrize(
    ("text", "status", "said"),
    [
        (figures(), 1, "FAILED (exit status 1)"),
        (figures()[:-9], -9, "CRASHED (signal 9)"),
        (None, INTERRUPTED, "INTERRUPTED"),
        (None, 0, "FIGURES ARE MISSING"),
        (figures(RATES | {"mlx-lm": 0}), 0, "FIGURES ARE MISSING"),
    ],
)
def test_a_benchmark_that_did_not_finish_fails_the_report(reported, text, status, said):
    lines, passed = reported(bench=(text, status))
    assert (passed, lines[-2]) == (False, f"benchmark: {said}")


def test_it_names_no_user_host_or_path(reported, monkeypatch):
    monkeypatch.setenv("HOME", "/Users/Ada King")
    monkeypatch.setattr("getpass.getuser", lambda: "lovelace")
    monkeypatch.setattr("socket.gethostname", lambda: "Studio.local")
    private = "/Users/Ada King/models,/Volumes/secret,pytest-of-lovelace,studio"
    lines, _ = reported(tests=(junit(FAIL.replace("x", private)), 1), arguments=f"a/b {private}")
    public = "<path>,<path>,pytest-of-<name>,<name>"
    assert f"test_wrong[{public}]" in lines
    assert lines[-4].endswith(f": a/b {public}")
    assert "secret" not in str(lines)


@pytest.fixture
def run_with(monkeypatch, capsys):
    """Runs the recipe with a family for each line of Python, which ends that family's process."""

    def program(text):
        file = "next(a for a in sys.argv if a.startswith(('--junit', '--json'))).split('=', 1)[1]"
        start = f"import os, sys, time; open({file}, 'w').write({text!r}); "
        return [sys.executable, "-Sc", start + "exec(sys.argv[1])"]

    def run(*endings):
        families = [verify.Family(f"f{at}", "x", [each]) for at, each in enumerate(endings)]
        monkeypatch.setattr(verify, "FAMILIES", families)
        monkeypatch.setattr(verify, "PYTEST", program(junit(PASS)))
        monkeypatch.setattr(verify, "BENCH", [*program(figures()), "pass"])
        monkeypatch.setattr(machine, "describe", dict)
        return verify.main([]), squeezed(capsys.readouterr().out.splitlines())

    handlers = {number: signal.getsignal(number) for number in verify.SIGNALS}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_the_exit_status_is_zero_when_all_pass(run_with):
    assert run_with("pass")[0] == 0


def test_it_goes_on_after_a_crash(run_with):
    status, lines = run_with("os.kill(os.getpid(), 9)", "pass")
    assert status == 1
    assert {"f0 x 1 0 0 CRASHED (signal 9)", "f1 x 1 0 0 passed"} <= {*lines}
    assert lines[-2].startswith("clients=8 24.00x")


@pytest.mark.parametrize("number", verify.SIGNALS)
def test_a_signal_ends_the_running_command_and_the_report_is_printed(run_with, number):
    before = psutil.Process().children()
    status, lines = run_with("pass", f"os.kill({os.getpid()}, {number}); time.sleep(60)", "pass")
    assert (status, psutil.Process().children()) == (1, before)
    rows = {"f0 x 1 0 0 passed", "f1 x 1 0 0 INTERRUPTED", "f2 x 0 0 0 NOT RUN"}
    assert {*rows, "benchmark: NOT RUN", "stepfuse verify: FAILED (interrupted)"} <= {*lines}


def test_a_signal_while_a_command_starts_leaves_no_process_behind(run_with, monkeypatch):
    started, start = [], subprocess.Popen

    def start_and_signal(*arguments, **options):
        started.append(start(*arguments, **options))
        signal.raise_signal(signal.SIGTERM)
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start_and_signal)
    status, lines = run_with("time.sleep(60)", "pass")
    assert (status, [each.poll() is None for each in started]) == (1, [False])
    assert "stepfuse verify: FAILED (interrupted)" in lines


def test_the_machine_is_described_even_if_mlx_does_not_start(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    described = machine.describe()
    assert described["Backend"] == "unknown: MLX didn't start"
    assert "not installed" not in described["Software"]


def test_the_tests_that_families_name_exist():
    for family in verify.FAMILIES:
        for file, _, function in (test.partition("::") for test in family.tests):
            assert f"def {function}" in Path(verify.ROOT, file).read_text()
