"""The control groups that limit this process, in version 1 or 2 of Linux's layout."""

from collections.abc import Iterator
from pathlib import Path

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def folders(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """Of this process's own group and of each group above it, since the limits of all apply."""
    for line in read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 has one tree, and names none
            group = Path(path.lstrip("/"))
            yield from (root / controllers / ancestor for ancestor in (group, *group.parents))


def read(path: Path) -> str:
    """Empty if there is no such file, as under the other version or on another system."""
    try:
        return path.read_text()
    except OSError:
        return ""
