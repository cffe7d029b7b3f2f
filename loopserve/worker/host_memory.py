"""How much of the host's memory this process can still take, in a container too."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# Where each version of cgroups has the limit and the use, and which entries of memory.stat are page cache.
_V2 = "sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")
_V1 = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def available_host_memory(root: Path = Path("/")) -> int:
    return min([int(psutil.virtual_memory().available), *_left_in_cgroups(root)])


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """For this process's cgroup and each above it that has a limit. The page cache counts as free."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, limit, used, cache = _V1 if controllers else _V2
            cgroup = Path(name.lstrip("/"))
            for folder in (root / mount / level for level in (cgroup, *cgroup.parents)):
                with suppress(OSError, ValueError):  # a container may not see this level, and "max" is no limit
                    left = int((folder / limit).read_text()) - int((folder / used).read_text())
                    yield max(0, left + _sum_of(folder / "memory.stat", cache))


def _sum_of(path: Path, names: tuple[str, ...]) -> int:
    lines = path.read_text().splitlines() if path.exists() else ()
    return sum(int(value) for name, value in map(str.split, lines) if name in names)
