"""The memory that a plan has to fit into."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from slotwise.backend import devices
from slotwise.backend.devices import Device
from slotwise.core.settings import ModelSettings

RAM = "RAM"
CGROUP_FILES = [  # v2, v1: the limit, and the line of memory.stat that cannot be reclaimed
    ("memory.max", "anon"),
    ("memory/memory.limit_in_bytes", "total_rss"),
]


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Device, ...]  # all of them, with the memory that was free before any planning
    ram_free: int
    ram_total: int

    @classmethod
    def here(cls, settings: ModelSettings, reserved: int = 0) -> "Machine":
        """`reserved` is RAM that looks free, but holds the mapped weights of other models."""
        free, total = system_memory()
        return cls(tuple(devices.accelerators(settings.rpc)), max(free - reserved, 0), total)

    @property
    def is_imagined(self) -> bool:
        return any(not gpu.handle for gpu in self.gpus)

    def gpus_for(self, settings: ModelSettings) -> tuple[Device, ...]:
        return tuple(devices.choose_from(self.gpus, settings))

    @property
    def ram_places(self) -> list[str]:
        """The places that draw on RAM. Apple's GPUs do, though llama.cpp calls them discrete."""
        return [RAM, *(gpu.name for gpu in self.gpus if gpu.integrated or gpu.backend == "MTL")]


def imagined_gpus(sizes: Sequence[int], *, integrated: bool = False) -> tuple[Device, ...]:
    return tuple(
        Device(f"GPU{i}", "as given", "", size, size, integrated) for i, size in enumerate(sizes)
    )


def system_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> tuple[int, int]:
    """Free and total RAM, within a container's limit. llama.cpp calls all of it free."""
    memory = psutil.virtual_memory()
    for name, held in CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit = int((cgroup / name).read_text())
            lines = (cgroup / name).with_name("memory.stat").read_text().splitlines()
            used = int(dict(map(str.split, lines))[held])
            return min(memory.available, max(limit - used, 0)), min(memory.total, limit)
    return memory.available, memory.total
