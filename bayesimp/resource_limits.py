"""The CPUs and memory that this process may use, under cgroups, CPU affinity and Slurm.

joblib and Dask read only the root of the cgroup mount. That misses the limits of a Slurm job or a
systemd unit, which are set on the process's own cgroup or on one of its ancestors.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

PROC_SELF = Path("/proc/self")
MEBIBYTE = 1 << 20


def get_cpu_count() -> int:
    """Return how many CPUs the process can keep busy, with a fractional quota rounded up."""
    counts: list[float | None] = [os.process_cpu_count() or 1, _get_slurm_cpu_count()]
    for directory in _find_cgroup_directories("cpu"):
        fields = _read_text(directory / "cpu.max").split() or [
            _read_text(directory / "cpu.cfs_quota_us"),
            _read_text(directory / "cpu.cfs_period_us"),
        ]
        quota, period = _parse_limit(fields[0]), _parse_limit(fields[-1])
        if quota and period:
            counts.append(quota / period)
    return math.ceil(min(filter(None, counts)))


def get_memory_limit() -> int:
    """Return the smallest hard limit on the process's memory, in bytes."""
    limits = [psutil.virtual_memory().total, _get_slurm_memory_limit()]
    for directory in _find_cgroup_directories("memory"):
        limits.append(_parse_limit(_read_text(directory / "memory.max")))
        limits.append(_parse_limit(_read_text(directory / "memory.limit_in_bytes")))
        # In cgroup v1, this also covers the ancestors that a container's mount hides.
        statistics = _read_text(directory / "memory.stat")
        limits += map(int, re.findall(r"^hierarchical_memory_limit (\d+)", statistics, re.M))
    return min(filter(None, limits))


def _get_slurm_cpu_count() -> int | None:
    return _read_variable("SLURM_CPUS_PER_TASK") or _read_variable("SLURM_CPUS_ON_NODE")


def _get_slurm_memory_limit() -> int | None:
    """Return the job's allocation on this node, which its tasks share."""
    if per_node := _read_variable("SLURM_MEM_PER_NODE"):
        return per_node * MEBIBYTE
    per_cpu = _read_variable("SLURM_MEM_PER_CPU")
    cpu_count = _read_variable("SLURM_CPUS_ON_NODE")
    return per_cpu * cpu_count * MEBIBYTE if per_cpu and cpu_count else None


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the process's cgroup and its mounted ancestors, in cgroup v2 and v1's `controller`."""
    cgroup_paths = {}
    for controllers, path in re.findall(
        r"^\d+:([^:]*):(.*)", _read_text(PROC_SELF / "cgroup"), re.M
    ):
        if not controllers:
            cgroup_paths["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            cgroup_paths["cgroup"] = PurePosixPath(path)
    for line in _read_text(PROC_SELF / "mountinfo").splitlines():
        if " - cgroup" not in line:
            continue
        fields = line.split(" ")
        filesystem, options = fields[-3], fields[-1].split(",")
        if filesystem not in cgroup_paths or (filesystem == "cgroup" and controller not in options):
            continue
        mount_root, mount_point = map(_unescape_mount_field, fields[3:5])
        cgroup_path = cgroup_paths[filesystem]
        if cgroup_path.is_relative_to(mount_root) and ".." not in cgroup_path.parts:
            relative_path = cgroup_path.relative_to(mount_root)
            for path in (relative_path, *relative_path.parents):
                yield Path(mount_point, path)


def _unescape_mount_field(field: str) -> str:
    """Decode the octal escapes in which mountinfo writes spaces and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_variable(name: str) -> int | None:
    return _parse_limit(os.environ.get(name, ""))


def _parse_limit(text: str) -> int | None:
    """Return a positive integer, or None for "max", -1, 0 and "", which all mean no limit."""
    return (int(text) or None) if text.strip().isdecimal() else None


def _read_text(path: Path) -> str:
    """Return "" for a file that is absent or unreadable, as all are outside Linux."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
