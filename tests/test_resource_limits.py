"""CPU and memory limits, read from mock /proc and cgroup files."""

import os
import threading
from types import SimpleNamespace

import psutil
import pytest

import bayesimp as bi
from bayesimp import resource_limits
from bayesimp.memory_check import require_memory
from bayesimp.numerics.threads import map_in_threads
from bayesimp.resource_limits import get_cpu_count, get_memory_limit

GIB = 1 << 30
HOST_LIMITS = 64, 512 * GIB
V1_UNLIMITED = 9223372036854771712


@pytest.fixture(autouse=True)
def mock_host(tmp_path, monkeypatch):
    monkeypatch.setattr(resource_limits, "PROC_SELF", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: HOST_LIMITS[0])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=HOST_LIMITS[1]))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def write_cgroups(tmp_path):
    """`mounts` lists (root, directory, filesystem, options), and `files` are by relative path."""

    def write(membership, mounts, files):
        lines = ["22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"]
        for root, directory, filesystem, options in mounts:
            mount_point = str(tmp_path / directory).replace("\\", r"\134").replace(" ", r"\040")
            lines.append(f"30 22 0:26 {root} {mount_point} rw shared:4 - {filesystem} cg {options}")
        for name, content in {"cgroup": membership, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


def get_limits():
    return get_cpu_count(), get_memory_limit()


def test_without_cgroups_the_limits_are_the_hosts():
    assert get_limits() == HOST_LIMITS


@pytest.mark.parametrize(
    ("cpu_max", "memory_max", "expected"),
    [
        ("250000 100000", 2 * GIB, (3, 2 * GIB)),
        ("10000 100000", "max", (1, HOST_LIMITS[1])),
        ("max 100000", "max", HOST_LIMITS),
        ("12800000 100000", 1024 * GIB, HOST_LIMITS),
        ("", "", HOST_LIMITS),
    ],
)
def test_cgroup_v2_container(write_cgroups, cpu_max, memory_max, expected):
    files = {"v 2/cpu.max": cpu_max, "v 2/memory.max": memory_max}
    write_cgroups("0::/", [("/", "v 2", "cgroup2", "rw")], files)
    assert get_limits() == expected


def test_cgroup_v2_takes_the_smallest_limit_of_all_ancestors(write_cgroups):
    files = {
        "v2/job/memory.max": 4 * GIB,
        "v2/job/cpu.max": "800000 100000",
        "v2/job/step/memory.max": 6 * GIB,
        "v2/job/step/cpu.max": "200000 100000",
        "v2/job/step/task/memory.max": "max",
        "v2/other_job/memory.max": GIB,
    }
    write_cgroups("0::/job/step/task", [("/", "v2", "cgroup2", "rw")], files)
    assert get_limits() == (2, 4 * GIB)


def test_cgroup_v1_nested_beside_an_empty_v2_hierarchy(write_cgroups):
    mounts = [
        ("/", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ("/", "memory", "cgroup", "rw,memory"),
        ("/", "unified", "cgroup2", "rw"),
    ]
    files = {
        "cpu/a/cpu.cfs_quota_us": 150000,
        "cpu/a/cpu.cfs_period_us": 50000,
        "cpu/a/b/cpu.cfs_quota_us": -1,
        "cpu/a/b/cpu.cfs_period_us": 100000,
        "memory/c/memory.limit_in_bytes": 3 * GIB,
        "memory/c/d/memory.limit_in_bytes": V1_UNLIMITED,
    }
    write_cgroups("5:cpu,cpuacct:/a/b\n4:memory:/c/d\n3:cpuset:/e\n0::/", mounts, files)
    assert get_limits() == (3, 3 * GIB)


def test_cgroup_v1_container_whose_mount_hides_the_limited_ancestor(write_cgroups):
    files = {
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {GIB}",
    }
    write_cgroups("4:memory:/pod/abc", [("/pod/abc", "memory", "cgroup", "rw,memory")], files)
    assert get_memory_limit() == GIB


@pytest.mark.parametrize(("cgroup", "root"), [("/mine", "/other"), ("/../mine", "/")])
def test_the_mount_of_another_cgroup_is_ignored(write_cgroups, cgroup, root):
    write_cgroups(f"0::{cgroup}", [(root, "v2", "cgroup2", "rw")], {"v2/memory.max": GIB})
    assert get_limits() == HOST_LIMITS


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CPUS_PER_TASK": "4", "CPUS_ON_NODE": "8", "MEM_PER_NODE": "2048"}, (4, 2 * GIB)),
        ({"CPUS_ON_NODE": "8", "MEM_PER_CPU": "1024"}, (8, 8 * GIB)),
        ({"CPUS_PER_TASK": "128", "MEM_PER_NODE": "0"}, HOST_LIMITS),
        ({"CPUS_PER_TASK": "", "MEM_PER_CPU": "1024"}, HOST_LIMITS),
    ],
)
def test_slurm_allocation(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert get_limits() == expected


def test_the_memory_guard_reports_the_limit(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "400")
    require_memory(50e6, "The job", "Reduce it.")
    with pytest.raises(bi.ModelError, match=r"about 1\.2 GB .* has 419 MB\. Reduce it\."):
        require_memory(150e6, "The job", "Reduce it.")


def test_the_thread_pool_has_one_thread_for_each_cpu(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    barrier = threading.Barrier(3, timeout=60)

    def get_thread_id(_):
        barrier.wait()
        return threading.get_ident()

    assert len(set(map_in_threads(get_thread_id, range(30)))) == 3
