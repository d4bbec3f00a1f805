"""Threads and the memory check, in control groups laid out as systemd and Docker lay them out."""

import os
import sys

import pytest

from darkpy import cgroups, limits
from darkpy.errors import LimitError
from darkpy.jit import machine

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="control groups are Linux's")
MIB = 1 << 20


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)

    def write(membership, mounts, files):
        """`mounts` are (the group at the top, its folder, the type, the options)."""
        lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
        for top, folder, kind, options in mounts:
            place = str(tmp_path / folder).replace(" ", r"\040")
            lines.append(f"30 22 0:26 {top} {place} rw,nosuid shared:4 - {kind} {kind} {options}")
        for name, text in {"cgroup": membership, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def cores():
    return machine.usable_cores.__wrapped__()


def test_a_service_gets_the_tightest_limits_of_its_unit_and_its_slice(lay_out):
    slice_, unit = "the groups/system.slice", "the groups/system.slice/camera.service"
    lay_out(
        "0::/system.slice/camera.service",
        [("/", "the groups", "cgroup2", "rw,nsdelegate")],
        {
            f"{slice_}/cpu.max": "800000 100000",
            f"{unit}/cpu.max": "250000 100000",
            f"{slice_}/other.service/cpu.max": "100000 100000",
            f"{unit}/memory.max": "max",
            f"{slice_}/memory.max": 300 * MIB,
            f"{slice_}/memory.current": 280 * MIB,
            f"{slice_}/memory.stat": f"anon 1\nactive_file {30 * MIB}\ninactive_file {50 * MIB}",
        },
    )
    assert cores() == 3
    limits.require_memory(100 * MIB, "use less")
    with pytest.raises(LimitError, match=r"101\.0 MiB of memory and 100\.0 MiB is available"):
        limits.require_memory(101 * MIB, "use less")


def test_a_version_1_container_sees_its_own_group_at_the_top(lay_out):
    lay_out(
        "5:cpuset:/other\n4:memory:/docker/a1\n3:cpu,cpuacct:/docker/a1\n0::/",
        [
            ("/docker/a1", "cpu", "cgroup", "rw,cpu,cpuacct"),
            ("/docker/a1", "m", "cgroup", "memory"),
        ],
        {
            "cpu/cpu.cfs_quota_us": 50000,
            "cpu/cpu.cfs_period_us": 100000,
            "m/memory.limit_in_bytes": 256 * MIB,
            "m/memory.usage_in_bytes": 200 * MIB,
            "m/memory.stat": f"inactive_file 7\ntotal_inactive_file {44 * MIB}",
        },
    )
    assert (cores(), cgroups.memory_left()) == (1, 100 * MIB)


def test_groups_without_limits_leave_the_whole_machine(lay_out):
    assert (cores(), cgroups.memory_left()) == (64, None)  # no such files, as on macOS
    lay_out(
        "2:cpu,memory:/\n0::/",
        [("/", "one", "cgroup", "rw,cpu,memory"), ("/", "two", "cgroup2", "rw")],
        {
            "one/cpu.cfs_quota_us": -1,
            "one/cpu.cfs_period_us": 100000,
            "one/memory.limit_in_bytes": 9223372036854771712,
            "two/cpu.max": "max 100000",
            "two/memory.max": "max",
        },
    )
    assert (cores(), cgroups.memory_left()) == (64, None)
