"""Servers on several ranks, each a process of its own: how they start, idle, fail and end."""

import ctypes
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from stepfuse.runtime.distributed.launcher import free_ports
from stepfuse.runtime.distributed.local import loopback_hosts
from support.engines import ON_CUDA, needs_cuda
from support.processes import FLOAT32, STEPFUSE, served
from support.serving import serving, wait_until

TEXT = "/v1/completions"
ASK = {"prompt": "The river", "seed": 1, "ignore_eos": True, "max_tokens": 30}
ENDLESS = ASK | {"max_tokens": None, "stream": True}
TIMEOUT = 20 if ON_CUDA else 3  # a GPU may stop to build a kernel
QUICK = f"distributed.timeout_seconds={TIMEOUT}"


@pytest.fixture(scope="module")
def folder(tiny):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    return tiny(num_hidden_layers=3, hidden_size=96, intermediate_size=96, **heads)


@pytest.fixture(scope="module")
def alone(folder):
    """The text that one process gives for so many tokens."""
    with serving(folder) as server:
        yield lambda tokens: text_of(server.http.post(TEXT, json=ASK | {"max_tokens": tokens}))


def text_of(response):
    return response.json()["choices"][0]["text"]


def events(http, **headers):
    """Each event's id and data."""
    with http.stream("POST", TEXT, json=ENDLESS, headers=headers) as response:
        last = None
        for line in response.iter_lines():
            last = line[4:] if line.startswith("id: ") else last
            if line.startswith("data: "):
                yield last, json.loads(line[6:])


def have_ended(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(is_alive, processes))


def until_failure(http, stream, reason):
    """Returns the stream's events before its error."""
    began = time.monotonic()
    *had, (_, ending) = stream
    assert re.search(reason, ending["error"]["message"])
    assert time.monotonic() - began < 3 * TIMEOUT
    health = http.get("/health")
    assert (health.status_code, health.json()["reason"]) == (503, ending["error"]["message"])
    assert http.post(TEXT, json=ASK).status_code == 503
    return had


def test_a_stream_goes_on_unchanged_after_a_rank_dies_and_after_one_stalls(folder, alone, tmp_path):
    had, journal = [], f"checkpoints.dir='{tmp_path}'"
    for mode, ranks, fault, reason in [
        ("tensor", 3, signal.SIGKILL, "connection to .* was lost"),
        ("pipeline", 3, signal.SIGSTOP, f"stalled .* {TIMEOUT} seconds|connection to .* was lost"),
    ]:
        settings = f"distributed.mode={mode}", f"distributed.local_ranks={ranks}", QUICK, journal
        with served(folder, *settings) as (process, http):
            others = psutil.Process(process.pid).children()
            last = {"Last-Event-ID": had[-1][0]} if had else {}
            stream = events(http, **{"Idempotency-Key": "a"}, **last)
            had += [next(stream) for _ in range(20)]
            others[0].send_signal(fault)
            had += until_failure(http, stream, reason)
            assert (process.wait(30), len(others), have_ended(others)) == (1, ranks - 1, True)
    got = "".join(data["choices"][0]["text"] for _, data in had)
    assert len(got) > 40
    assert alone(4 * len(had) + 100).startswith(got)


def test_idle_ranks_sleep_past_the_timeout_and_none_outlives_rank_zero(folder, alone):
    with served(folder, "distributed.local_ranks=2", QUICK) as (process, http):
        ranks = [first := psutil.Process(process.pid), *first.children()]
        before = [sum(each.cpu_times()[:2]) for each in ranks]
        time.sleep(TIMEOUT + 0.5)
        used = [sum(each.cpu_times()[:2]) - old for each, old in zip(ranks, before, strict=True)]
        assert len(used) == 2
        assert max(used) < TIMEOUT / 10  # one that spun would have had all of it
        ranks[1].terminate()  # as a service manager does to all, while rank 0 is to drain
        assert text_of(http.post(TEXT, json=ASK)) == alone(30)
        next(stream := events(http))
        if sys.platform == "linux":  # not even one that is stopped
            ranks[1].suspend()
        process.kill()
        wait_until(lambda: have_ended(ranks))
        stream.close()


def test_mlx_launch_starts_the_ranks_and_all_end_well(folder, alone):
    launcher = Path(sys.executable).with_name("mlx.launch")
    if not launcher.exists():
        pytest.skip("needs mlx.launch")
    port = str(free_ports("127.0.0.1", 1)[0])
    command = [launcher, "--backend", "ring", "-n", "2", "--starting-port", port, "--", *STEPFUSE]
    options = {"program": command, "stdin": subprocess.PIPE}
    with served(folder, "distributed.mode=pipeline", **options) as (process, http):
        ranks = {
            each.environ()["MLX_RANK"]: each for each in psutil.Process(process.pid).children()
        }
        try:
            ranks["1"].terminate()  # it waits for rank 0 to drain
            assert text_of(http.post(TEXT, json=ASK)) == alone(30)
            described = http.get("/v1/capabilities").json()["distributed"]
            assert (described["backend"], sum(described["layers"])) == ("ring", 3)
        finally:
            ranks["0"].terminate()
        assert process.wait(30) == 0
        assert have_ended(ranks.values())


def by_hand(hosts, rank):
    return os.environ | {"MLX_HOSTFILE": str(hosts), "MLX_RANK": str(rank)}


@contextmanager
def started(command, environment):
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("what", ["model.quantize", "model's weights"])
def test_ranks_that_differ_do_not_start(folder, tmp_path, what):
    (hosts := tmp_path / "hosts.json").write_text(json.dumps(loopback_hosts(2)))
    other = [shutil.copytree(folder, tmp_path / "copy")]
    if what == "model.quantize":
        other.append("--quantize=4")
    else:
        weights = other[0] / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    command = [*STEPFUSE, "serve", "--port=0", "--set=distributed.mode=pipeline"]
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(started([*command, *own], by_hand(hosts, rank)))
            for rank, own in enumerate([[folder], other])
        ]
        for process in ranks:
            assert f"rank 1 and rank 0 differ in their {what}" in process.communicate(timeout=60)[1]
            assert process.returncode == 1


@needs_cuda
def test_nccl_does_the_sums_and_a_lost_rank_is_noticed(tiny):
    """NCCL lets two ranks share a GPU only if it takes them to be on two machines."""
    port, settings = str(free_ports("127.0.0.1", 1)[0]), ["distributed.mode=tensor", QUICK]
    common = os.environ | {"NCCL_HOST_IP": "127.0.0.1", "NCCL_PORT": port, "MLX_WORLD_SIZE": "2"}
    common |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    first, second = (common | {"MLX_RANK": rank, "NCCL_HOSTID": rank} for rank in "01")
    command = [*STEPFUSE, "serve", tiny(), *(f"--set={each}" for each in (*settings, FLOAT32))]
    with started(command, second) as other, served(tiny(), *settings, env=first) as (process, http):
        assert http.get("/v1/capabilities").json()["distributed"]["backend"] == "nccl"
        with serving(tiny()) as plain:
            assert text_of(http.post(TEXT, json=ASK)) == text_of(plain.http.post(TEXT, json=ASK))
        next(stream := events(http))
        other.kill()
        until_failure(http, stream, "lost")
        assert process.wait(30) == 1


@pytest.mark.parametrize("ending", ["signal", "time"])
def test_a_rank_does_not_wait_for_the_others_for_ever(folder, tmp_path, ending):
    (hosts := tmp_path / "hosts.json").write_text(json.dumps(loopback_hosts(2)))
    command = [*STEPFUSE, "serve", folder, "--port=0", "--set=distributed.mode=pipeline"]
    command += ["--set=distributed.start_seconds=1"] * (ending == "time")
    with started(command, by_hand(hosts, 0)) as process:
        assert any("waiting for the other ranks" in line for line in process.stderr)
        if ending == "signal":
            listening = psutil.Process(process.pid).net_connections
            wait_until(lambda: any(each.status == "LISTEN" for each in listening()))
            process.send_signal(signal.SIGINT)
        assert process.wait(30) == (1 if ending == "time" else -signal.SIGINT)


EMBEDDED = """
import sys, psutil, stepfuse
settings = {"model": {"id": sys.argv[1]}, "distributed": {"local_ranks": 2, "mode": "tensor"}}
with stepfuse.SyncRuntime.open(settings) as runtime:
    try:
        with runtime.stream(stepfuse.Request(prompt="The river", ignore_eos=True)) as events:
            next(events)
            psutil.Process().children()[0].kill()
            list(events)
    except stepfuse.UnavailableError as error:
        print(error)
try:
    stepfuse.SyncRuntime.open(settings).__enter__()
except stepfuse.StepfuseError as error:
    print(error)
"""


def test_an_application_gets_errors_and_can_exit(tiny):
    command = [sys.executable, "-c", EMBEDDED, tiny()]
    said = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False).stdout
    assert re.fullmatch("the connection to .* was lost\n.*start another process\n", said)


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


NET = "198.18.0"  # a range that is kept for tests


@pytest.fixture
def two_hosts():
    """Two network namespaces with a virtual cable between them, and no way out."""
    names = [f"stepfuse-{secrets.token_hex(4)}" for _ in range(2)]
    with ExitStack() as stack:
        for name in names:
            try:
                ip("netns", "add", name)
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("needs root and iproute2, for network namespaces")
            stack.callback(ip, "netns", "delete", name)
        peer = ["peer", "name", "cable", "netns", names[1]]
        ip("-n", names[0], "link", "add", "name", "cable", "type", "veth", *peer)
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"{NET}.{number}/30", "dev", "cable")
            ip("-n", name, "link", "set", "dev", "cable", "up")
            ip("-n", name, "link", "set", "dev", "lo", "up")
        yield names


@contextmanager
def on_host(name):
    """Meanwhile, this thread's new sockets and processes are in that namespace."""

    def enter(file):
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0

    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{name}") as away:
        enter(away)
        try:
            yield
        finally:
            enter(home)


def test_both_sides_of_a_cut_link_end(tiny, tmp_path, two_hosts):
    (near, far), settings = two_hosts, ["distributed.mode=tensor", QUICK]
    hosts = tmp_path / "hosts.json"
    hosts.write_text(json.dumps([[f"{NET}.1:32323"], [f"{NET}.2:32323"]]))
    sets = [f"--set={each}" for each in (*settings, FLOAT32)]
    command = ["ip", "netns", "exec", far, *STEPFUSE, "serve", tiny(), *sets]
    with (
        on_host(near),
        started(command, by_hand(hosts, 1)) as other,
        served(tiny(), *settings, env=by_hand(hosts, 0)) as (process, http),
    ):
        next(stream := events(http))
        next(beside := events(http))
        ip("-n", far, "link", "set", "dev", "cable", "down")
        until_failure(http, stream, "stalled or can't be reached")
        assert "error" in list(beside)[-1][1]
        assert (process.wait(30), other.wait(30)) == (1, 1)
        assert "stalled or can't be reached" in other.stderr.read()
