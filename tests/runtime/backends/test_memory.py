"""Each device's free memory, KV budget and threads, from answers that stand in for the system's."""

import resource
from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest

from stepfuse.runtime.backends import cgroups
from stepfuse.runtime.backends.cpu import cores
from stepfuse.runtime.backends.cpu.backend import CpuBackend
from stepfuse.runtime.backends.cuda.backend import CudaBackend
from stepfuse.runtime.backends.devices import DEVICES
from stepfuse.runtime.backends.portable.backend import Backend

GIB = 2**30
VERSION_1 = {"own": "4:cpu,cpuacct:/docker/a", "cpu/cpu.cfs_period_us": 100000}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """64 GiB with 20 available, 4 of swap and no limits. The result adds cgroups."""
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=20 * GIB)
    )
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=4 * GIB))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    monkeypatch.setattr(cgroups, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_CGROUP_ROOT", tmp_path)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


def test_a_model_may_need_swap_but_the_budget_never_does(machine):
    backend = CpuBackend(DEVICES["cpu"])
    assert (backend.free_memory().size, backend.default_budget()) == (24 * GIB, 10 * GIB)


def version_2(group, limit):
    stat = f"anon {GIB}\nactive_file {2 * GIB}\ninactive_file {3 * GIB}"
    files = {"max": limit, "current": 6 * GIB, "stat": stat}
    return {f"{group}memory.{name}": content for name, content in files.items()}


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"own": "0::/"} | version_2("", 8 * GIB), "memory.max"),
        ({"own": "0::/outside/its/view"} | version_2("", 8 * GIB), "memory.max"),
        (
            {"own": "0::/a.slice/b.service"}
            | version_2("a.slice/", 8 * GIB)
            | version_2("a.slice/b.service/", "max"),
            "a.slice/memory.max",
        ),
        (
            {
                "own": "5:cpu:/other\n4:memory:/job\n0::/",
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 8 * GIB,
                "memory/job/memory.usage_in_bytes": 6 * GIB,
                "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {5 * GIB}",
            },
            "job/memory.limit_in_bytes",
        ),
    ],
    ids=["container", "container without a namespace", "systemd slice", "version 1"],
)
def test_a_cgroup_leaves_its_limit_less_what_it_cannot_drop(machine, files, limit):
    machine(files)
    backend = CpuBackend(DEVICES["cpu"])
    assert (backend.free_memory().size, backend.default_budget()) == (7 * GIB, 3.5 * GIB)
    assert backend.free_memory().remedy.endswith(limit)


def test_a_limit_on_the_address_space_counts(machine, monkeypatch):
    limits = {resource.RLIMIT_AS: psutil.Process().memory_info().vms + 4 * GIB}
    monkeypatch.setattr(
        resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY),) * 2
    )
    free = CpuBackend(DEVICES["cpu"]).free_memory()
    assert 3 * GIB < free.size < 3.5 * GIB, "threads that are yet to start need addresses too"
    assert "ulimit -v" in free.remedy
    assert CpuBackend(DEVICES["cpu"]).default_budget() == pytest.approx(2 * GIB, rel=0.05)


def test_metal_goes_by_the_working_set_whatever_macos_calls_available(machine, monkeypatch):
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 48 * GIB})
    monkeypatch.setattr(mx, "get_active_memory", lambda: 18 * GIB)
    backend = Backend(DEVICES["metal"])
    assert (backend.free_memory().size, backend.default_budget()) == (30 * GIB, 15 * GIB)


@pytest.mark.parametrize(("total", "free"), [(80, 6), (64, 20)], ids=["discrete", "unified"])
def test_cuda_goes_by_the_gpus_free_memory(machine, monkeypatch, total, free):
    monkeypatch.setattr(
        mx, "device_info", lambda: {"total_memory": total * GIB, "free_memory": 5 * GIB}
    )
    monkeypatch.setattr(mx, "get_cache_memory", lambda: GIB)
    assert CudaBackend(DEVICES["cuda"]).free_memory().size == free * GIB


@pytest.mark.skipif(not hasattr(psutil.Process, "cpu_affinity"), reason="for Linux CPUs")
@pytest.mark.parametrize(
    ("files", "asked", "threads"),
    [
        ({}, "", 5),
        ({"own": "0::/", "cpu.max": "max 100000"}, "", 5),
        ({"own": "0::/", "cpu.max": "150000 100000"}, "", 2),
        ({"own": "0::/a/b", "a/cpu.max": "5000 100000", "a/b/cpu.max": "400000 100000"}, "", 1),
        (VERSION_1 | {"cpu/cpu.cfs_quota_us": 300000}, "", 3),
        (VERSION_1 | {"cpu/cpu.cfs_quota_us": -1}, "", 5),
        ({"own": "0::/", "cpu.max": "150000 100000"}, "7", 7),
    ],
)
def test_threads_follow_the_allowed_cores_and_the_quota(
    machine, monkeypatch, tmp_path, files, asked, threads
):
    """It may run on both hardware threads of three cores, and on one each of two more."""
    siblings = "cpu{}/topology/thread_siblings_list"
    machine(files | {siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)})
    monkeypatch.setattr(cores, "_CPUS", tmp_path)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [0, 1, 2, 3, 8, 9, 10, 12])
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert cores.thread_count() == threads
