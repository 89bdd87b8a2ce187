"""How many threads this process can keep busy."""

import contextlib
import functools
import math
import os
from pathlib import Path

import psutil


@functools.cache
def physical_cores() -> int:
    """ggml's threads wait for each other by spinning, so one too many is very slow."""
    return min(_cores_allowed(), _container_quota() or 512)


def _cores_allowed() -> int:
    try:
        folders = (Path(f"/sys/devices/system/cpu/cpu{cpu}") for cpu in os.sched_getaffinity(0))
        return len({(cpu / "topology/thread_siblings_list").read_text() for cpu in folders})
    except (AttributeError, OSError):  # not Linux
        return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _container_quota() -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        with contextlib.suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return math.ceil(quota / period)
    return None
