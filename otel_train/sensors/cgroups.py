"""A process may use the memory and cores of its container, of its job, or of the machine."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

LITTLE_BYTES = 500e6
"""With less free memory, a process that is killed was probably killed for that."""

_MEMORY_FILES = (
    ("memory.max", "memory.current", "(?:in)?active_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
)
"""For versions 2 and 1 of cgroups: the limit, the use, and the cache's lines in memory.stat."""


class Limits:
    """Slurm and Kubernetes set a limit on a group above the process's own, so all are read."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._memory: list[tuple[int, Path, str]] = []
        self._quota = float("inf")
        machine_bytes = psutil.virtual_memory().total
        for group in _groups(root):
            for limit, use, cache in _MEMORY_FILES:
                with contextlib.suppress(OSError, ValueError):
                    if (limit_bytes := int((group / limit).read_text())) < machine_bytes:
                        self._memory.append((limit_bytes, group / use, cache))
            for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                with contextlib.suppress(OSError, ValueError):
                    quota, period = " ".join((group / name).read_text() for name in names).split()
                    if int(quota) > 0:
                        self._quota = min(self._quota, int(quota) / int(period))

    def free_bytes(self) -> int:
        """Return the room under the nearest limit. Cached files give way, so they count as free."""
        free = [psutil.virtual_memory().available]
        for limit_bytes, use, cache in self._memory:
            with contextlib.suppress(OSError, ValueError):
                cached = re.findall(
                    rf"(?m)^{cache} (\d+)", use.with_name("memory.stat").read_text()
                )
                free.append(limit_bytes - int(use.read_text()) + sum(map(int, cached)))
        return max(0, min(free))

    def cores(self) -> float:
        pinned = os.sched_getaffinity(os.getpid()) if hasattr(os, "sched_getaffinity") else ()
        return min(len(pinned) or os.cpu_count() or 1, self._quota)


def _groups(root: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            own = Path(name.lstrip("/"))
            # A container sees its own group at the top, whatever that group's name is.
            yield from (root / "sys/fs/cgroup" / controllers / at for at in (own, *own.parents))
