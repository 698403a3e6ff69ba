"""The cores and memory that this process may really use, its container's limits included."""

from __future__ import annotations

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = _CGROUP) -> int:
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(asked):
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _words(cgroup / "cpu.max") or [
        *_words(cgroup / "cpu/cpu.cfs_quota_us"),
        *_words(cgroup / "cpu/cpu.cfs_period_us"),
    ]
    if len(quota) == 2 and quota[0].isdigit():
        # Rounded down: a thread that is throttled in the middle of a kernel holds up all the others.
        cores = min(cores, int(quota[0]) // int(quota[1]))
    return max(cores, 1)


def available_memory(cgroup: Path = _CGROUP) -> int:
    """Bytes that can still be allocated. Cached files do not count as used."""
    free = _field(Path("/proc/meminfo"), "MemAvailable:") * 1024
    free = free or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for folder, limit_file, used_fields in (
        (cgroup, "memory.max", ("anon", "shmem")),
        (cgroup / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
    ):
        limit = next((int(word) for word in _words(folder / limit_file) if word.isdigit()), math.inf)
        free = int(min(free, limit - sum(_field(folder / "memory.stat", name) for name in used_fields)))
    return max(free, 0)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _field(path: Path, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0
