"""How many cores this process may use, and how much cache each has."""

import ctypes
import functools
import math
import os
import struct
import sys
from pathlib import Path

from darkpy import cgroups

ASSUMED_CACHE = 1 << 20  # bytes, where the system does not say
SMALLEST_CACHE, LARGEST_CACHE = 1 << 18, 1 << 21  # larger ones are shared between cores


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.process_cpu_count() or 1))


@functools.cache
def usable_cores() -> int:
    """The cores in the affinity mask, less what a container or a service manager withholds."""
    cores = len(allowed_cores())
    if sys.platform == "darwin":  # every step would wait for the efficiency cores
        cores = min(cores, _sysctl("hw.perflevel0.logicalcpu") or cores)
    return min(cores, math.ceil(cgroups.cpu_quota() or cores))


@functools.cache
def cache_floats() -> int:
    """The float32 values that fit in one core's level-2 cache."""
    return min(max(level2_bytes() or ASSUMED_CACHE, SMALLEST_CACHE), LARGEST_CACHE) // 4


if sys.platform == "win32":

    def level2_bytes() -> int | None:
        # A SYSTEM_LOGICAL_PROCESSOR_INFORMATION, as its relationship, cache level and cache size.
        record, relation_cache = struct.Struct("8x i 4x B 3x I 8x"), 2
        records = ctypes.create_string_buffer(1024 * record.size)  # for 64 processors at most
        length = ctypes.c_ulong(len(records))
        if not ctypes.windll.kernel32.GetLogicalProcessorInformation(records, ctypes.byref(length)):
            return None
        rows = record.iter_unpack(records.raw[: length.value])
        sizes = (size for kind, level, size in rows if kind == relation_cache and level == 2)
        return next(sizes, None)

elif sys.platform == "darwin":

    def _sysctl(name: str) -> int | None:
        value, length = ctypes.c_uint64(), ctypes.c_size_t(8)  # a 32-bit value fills its low half
        arguments = ctypes.byref(value), ctypes.byref(length), None, ctypes.c_size_t(0)
        return None if ctypes.CDLL(None).sysctlbyname(name.encode(), *arguments) else value.value

    def level2_bytes() -> int | None:
        shared, cores = (_sysctl(f"hw.perflevel0.{key}") for key in ("l2cachesize", "cpusperl2"))
        return shared // cores if shared and cores else _sysctl("hw.l2cachesize")

else:

    def level2_bytes() -> int | None:
        try:
            size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text("ascii")
            return int(size.strip().removesuffix("K")) << 10
        except OSError, ValueError:
            return None
