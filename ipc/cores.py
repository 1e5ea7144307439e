"""How many cores this process may really use: in a container, often far fewer than the machine has."""

import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(cgroup_root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The lesser of the affinity mask and every CPU quota above us. A part of a core counts for nothing."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *_quotas(cgroup_root, membership)]))


def _quotas(root: Path, membership: Path) -> Iterator[int]:
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / controllers / ancestor
            version_1 = _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
            match (_read(folder / "cpu.max") or version_1).split():
                case [quota, period] if quota.isdigit():  # no limit is spelled "max" or "-1"
                    yield int(quota) // int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
