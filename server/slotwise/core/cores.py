"""How many threads this process can keep busy, where they run, and how urgently."""

import contextlib
import functools
import logging
import math
import os
import subprocess
from collections.abc import Set
from pathlib import Path

import psutil

from slotwise.core.errors import StartupError

log = logging.getLogger(__name__)

_NICENESS = {-1: 5, 1: -5, 2: -10, 3: -20}  # for each --prio, as in llama-server


@functools.cache
def physical_cores() -> int:
    """ggml's threads wait for each other by spinning, so one too many is very slow."""
    return min(_cores_allowed(), _container_quota() or 512)


def fast_cores(cpus: Set[int], devices: Path = Path("/sys/devices")) -> int:
    """Without Intel's efficiency cores, since each operation waits for the slowest thread."""
    with contextlib.suppress(FileNotFoundError):
        spans = [it.split("-") for it in (devices / "cpu_core/cpus").read_text().split(",")]
        fast = {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
        cpus = cpus & fast or cpus
    folders = (devices / f"system/cpu/cpu{cpu}/topology" for cpu in cpus)
    return len({(folder / "thread_siblings_list").read_text() for folder in folders})


def place_threads(cpus: Set[int], priority: int) -> None:
    """For this thread and those that it starts, so call it before llama.cpp computes."""
    if cpus:
        try:
            os.sched_setaffinity(0, cpus)
        except AttributeError:
            log.warning("--cpu-mask and --cpu-range have no effect on this system")
        except OSError:
            allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))))
            raise StartupError(f"--cpu-mask and --cpu-range name none of CPUs {allowed}") from None
        physical_cores.cache_clear()  # a router's worker has counted them already, for its plan
    if priority:
        try:
            os.setpriority(os.PRIO_PROCESS, 0, _NICENESS[priority])
        except PermissionError:
            log.warning("--prio %d has no effect without CAP_SYS_NICE or `ulimit -e`", priority)


def _cores_allowed() -> int:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # not Linux
        return fast_cores(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # not Apple's silicon
        query = ["sysctl", "-n", "hw.perflevel0.physicalcpu"]
        return int(subprocess.run(query, capture_output=True, check=False).stdout)
    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _container_quota() -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        with contextlib.suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return math.ceil(quota / period)
    return None


def yield_to_other_threads() -> None:
    """From now on, the calling thread runs on idle cores alone: the model's threads work in step,
    so to interrupt one stalls them all.
    """
    with contextlib.suppress(AttributeError, OSError):  # not Linux
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
