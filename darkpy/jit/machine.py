"""How many cores this process may use, and how much cache each has."""

import contextlib
import functools
import math
import os
from pathlib import Path


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


@functools.cache
def usable_cores() -> int:
    """The cores in the affinity mask, less whatever a container's quota withholds."""
    cores = len(allowed_cores())
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup 2, 1
        with contextlib.suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


@functools.cache
def cache_floats() -> int:
    """The float32 values that fit in one core's level-2 cache; 1 MiB where the system won't say."""
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return min(max(int(size.strip().removesuffix("K")), 256), 2048) * 256
    except OSError, ValueError:
        return 1 << 18
