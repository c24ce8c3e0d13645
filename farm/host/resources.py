"""The cores and the memory that this process may use, which a container may limit."""

import os
from pathlib import Path


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    quota = _cgroup_limit("cpu.max")
    return max(1, min(cores, round(quota[0] / quota[1]))) if quota else cores


def usable_memory() -> int:
    import psutil

    return min([psutil.virtual_memory().available, *_cgroup_limit("memory.max")])


def _cgroup_limit(name: str) -> list[int]:
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):  # no container, or the limit is "max"
        return []
