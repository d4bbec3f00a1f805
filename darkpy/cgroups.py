"""The limits that Linux's control groups, of version 1 or 2, put on this process.

A container or a systemd unit is such a group. The tightest limit may be on any group above it.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")
NO_LIMIT = 1 << 62  # version 1 writes nearly 2**63 where version 2 writes "max"

# Version 2 first. Read one after the other, a version's files give the quota and then its period.
QUOTA_FILES = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
# The limit, the use, and the prefix of the lines in memory.stat that count the groups below too.
# Past memory.high a process is not killed, but slowed almost to a stop.
MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def cpu_quota() -> float | None:
    """How many cores' worth of time the process may use, if that is limited."""
    quotas = []
    for group in _groups("cpu"):
        for files in QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                text = " ".join((group / name).read_text("ascii") for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas, default=None)


def memory_left() -> int | None:
    """How many more bytes the process may take, if that is limited."""
    return min((left for _, left in _memory_limits()), default=None)


def memory_limit() -> int | None:
    return min((limit for limit, _ in _memory_limits()), default=None)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit in bytes, with what is left of it."""
    for group in _groups("memory"):
        for limit_file, use_file, prefix in MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                limit = int((group / limit_file).read_text("ascii"))
                if limit < NO_LIMIT:
                    used = int((group / use_file).read_text("ascii"))
                    yield limit, max(0, limit - used + _cached_files(group, prefix))


def _cached_files(group: Path, prefix: str) -> int:
    """These bytes count as used, but the system drops them to make room."""
    statistics = (group / "memory.stat").read_text("ascii")
    return sum(map(int, re.findall(rf"(?m)^{prefix}(?:in)?active_file (\d+)$", statistics)))


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, as far as they are mounted."""
    try:
        memberships = os.fsdecode((PROCESS / "cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode((PROCESS / "mountinfo").read_bytes()).splitlines()
    except OSError:  # not Linux
        return
    own_group = {}  # by the type of file system; see cgroups(7)
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own_group["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for mount in mounts:  # see proc_pid_mountinfo(5)
        place, _, file_system = mount.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind in own_group and (kind == "cgroup2" or controller in options.split(",")):
            top_group, folder = map(_unescaped, place.split(" ")[3:5])
            for level in own_group[kind], *own_group[kind].parents:
                if level.is_relative_to(top_group):
                    yield Path(folder, level.relative_to(top_group))


def _unescaped(field: str) -> str:
    """In mountinfo, spaces and backslashes are written in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
