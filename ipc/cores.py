"""How many cores this process may really use: in a container, often far fewer than the machine has."""

import os
from collections.abc import Iterator
from pathlib import Path

from tailrace.ipc import cgroups


def usable_cores(cgroup_root: Path = cgroups.ROOT, membership: Path = cgroups.MEMBERSHIP) -> int:
    """The lesser of the affinity mask and every CPU quota above us. A part of a core counts for nothing."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *_quotas(cgroup_root, membership)]))


def _quotas(root: Path, membership: Path) -> Iterator[int]:
    for folder in cgroups.folders("cpu", root, membership):
        version_1 = cgroups.read(folder / "cpu.cfs_quota_us") + cgroups.read(folder / "cpu.cfs_period_us")
        match (cgroups.read(folder / "cpu.max") or version_1).split():
            case [quota, period] if quota.isdigit():  # no limit is spelled "max" or "-1"
                yield int(quota) // int(period)
