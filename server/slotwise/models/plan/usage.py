"""How much memory some settings take, by purpose and place, and whether that fits."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from slotwise.backend.devices import Device
from slotwise.backend.model import load_mode
from slotwise.core.settings import ModelSettings
from slotwise.models.plan.machine import RAM, Machine


@dataclass(frozen=True)
class MemoryUsage:
    settings: ModelSettings
    machine: Machine
    gpus: tuple[Device, ...]  # those in use
    parts: dict[str, Counter[str]]  # bytes by purpose and place
    offloaded: list[int]  # bytes of each layer that is on a GPU
    checkpoint: int  # bytes of one, in the prompt cache

    @property
    def n_ctx(self) -> int:
        return self.settings.ctx_size or 0

    @cached_property
    def total(self) -> Counter[str]:
        return sum(self.parts.values(), Counter())

    @property
    def projector(self) -> Counter[str]:
        return self.parts.get("projector", Counter())

    @property
    def all_gpus(self) -> list[Device]:
        """With the projector's, which need hold no layer."""
        others = (gpu for gpu in self.machine.gpus if gpu not in self.gpus)
        return [*self.gpus, *(gpu for gpu in others if self.projector[gpu.name])]

    @property
    def on_gpus(self) -> int:
        return sum(self.total[gpu.name] for gpu in self.gpus)

    def room(self, gpu: Device) -> int:
        """Its free memory, less the margin for the driver and for other programs."""
        margins = self.settings.fit_target or (0,)
        return gpu.free - (margins[min(self.gpus.index(gpu), len(margins) - 1)] << 20)

    @property
    def tight(self) -> list[Device]:
        """The GPUs on which less than the margin stays free."""
        return [gpu for gpu in self.gpus if gpu.total and self.total[gpu.name] > self.room(gpu)]

    @property
    def in_ram(self) -> int:
        return sum(self.total[where] for where in self.machine.ram_places)

    @property
    def working_ram(self) -> int:
        return self.in_ram - sum(self.parts["weights"][where] for where in self.machine.ram_places)

    @property
    def pageable(self) -> int:
        """Mapped weights need not all be in RAM: they are read again when needed, slowly."""
        return self.parts["weights"][RAM] if load_mode(self.settings) in ("auto", "mmap") else 0

    @property
    def spare_ram(self) -> int:
        free = self.machine.ram_free
        return max(free - self.in_ram + self.pageable - min(self.pageable, free * 3 // 4), 0)

    @property
    def shortage(self) -> list[tuple[str, int, int]]:
        """The places that cannot hold their part, with what it takes and what they have."""
        needs = [(gpu.name, self.total[gpu.name], gpu.free) for gpu in self.all_gpus if gpu.total]
        needs.append((RAM, self.in_ram - self.pageable, self.machine.ram_total))
        return [(where, need, have) for where, need, have in needs if need > have]
