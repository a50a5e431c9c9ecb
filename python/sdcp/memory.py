"""How much memory this process can still take, within its control groups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# By version: the files of the limit and the use, and the line of cache that can be dropped.
_V2 = "memory.max", "memory.current", "inactive_file"
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


def free_host_bytes(root: Path = Path("/")) -> int:
    """What the machine has free, or less if this process's group or one above it allows less."""
    return max(0, min([psutil.virtual_memory().available, *_rooms(root)]))


def _rooms(root: Path) -> Iterator[int]:
    lines = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        limit, use, cached = _V1 if controllers else _V2
        # A container may see its own group at the mount, whatever path it is told of.
        own = Path(group.lstrip("/"))
        for folder in (mount / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # no such group, or "max"
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield room + int(stats.get(cached, 0))
