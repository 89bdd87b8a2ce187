"""The devices that llama.cpp can compute on, and which of them a model gets."""

from collections.abc import Sequence
from dataclasses import dataclass

from slotwise.backend import ggml, library, rpc
from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    backend: str
    free: int  # bytes, when it was listed
    total: int
    integrated: bool = False  # its memory is the machine's RAM
    bus_id: str | None = None
    buffer: str = ""  # the name of its memory in llama.cpp's log
    handle: int = 0  # none for a device that is only planned for

    def __str__(self) -> str:
        memory = f"{self.total >> 20} MiB, {self.free >> 20} MiB free"
        shared = ", shared with the CPU" if self.integrated else ""
        return f"{self.name}: {self.description} ({memory}{shared})"


def backends() -> list[str]:
    """What this build can drive, whether or not it found a device for it."""
    library.start()
    return [ggml.backend_name(ggml.backend(i)).decode() for i in range(ggml.backend_count())]


def cpu() -> Device:
    return _of_type(ggml.CPU)[0]


def accelerators(endpoints: Sequence[str] = ()) -> list[Device]:
    """Every GPU, with those of the RPC workers at `endpoints`."""
    for endpoint in endpoints:
        rpc.connect(endpoint)
    return _of_type(ggml.GPU, ggml.INTEGRATED_GPU)


def choose(settings: ModelSettings) -> list[Device]:
    """The devices that hold layers, in the order of the layers. Empty means the CPU alone."""
    return choose_from(accelerators(settings.rpc), settings)


def choose_from(found: Sequence[Device], settings: ModelSettings) -> list[Device]:
    if settings.device == ("none",):
        return []
    chosen = named(settings.device, found) if settings.device else preferred(found)
    if settings.split_mode != "none" or not chosen:
        return chosen
    if settings.main_gpu >= len(chosen):
        raise StartupError(f"--main-gpu {settings.main_gpu} is not among {len(chosen)} device(s)")
    return [chosen[settings.main_gpu]]


def for_projector(found: Sequence[Device], settings: ModelSettings) -> Device | None:
    """None means the CPU."""
    if not settings.mmproj_offload or settings.mmproj_device == "none":
        return None
    if settings.mmproj_device:
        return named([settings.mmproj_device], found)[0]
    return next((gpu for gpu in choose_from(found, settings) if gpu.backend != "RPC"), None)


def named(names: Sequence[str], found: Sequence[Device]) -> list[Device]:
    by_name = {device.name.lower(): device for device in found}
    for name in names:
        if name.lower() not in by_name:
            known = ", ".join([*(device.name for device in found), "none"])
            raise StartupError(f"there is no device {name}; choose from {known}")
    return [by_name[name] for name in dict.fromkeys(map(str.lower, names))]


def preferred(found: Sequence[Device]) -> list[Device]:
    """llama.cpp's own choice: each card once, and integrated GPUs only if there is no other."""
    remote = [device for device in found if device.backend == "RPC"]
    cards: dict[str, Device] = {}
    for device in found:
        if device not in remote and not device.integrated:
            cards.setdefault(device.bus_id or device.name, device)
    integrated = [device for device in found if device.integrated]
    fallback = [device for device in integrated if device.backend == integrated[0].backend]
    return [*remote, *(cards.values() or fallback)]


def _of_type(*types: int) -> list[Device]:
    library.start()
    found = []
    for handle in map(ggml.device, range(ggml.device_count())):
        ggml.device_properties(handle, properties := ggml.Properties())
        if properties.type in types:
            device = Device(
                name=properties.name.decode(),
                description=properties.description.decode(errors="replace").strip(),
                backend=ggml.backend_name(ggml.device_backend(handle)).decode(),
                free=properties.free,
                total=properties.total,
                integrated=properties.type == ggml.INTEGRATED_GPU,
                bus_id=properties.id and properties.id.decode(),
                buffer=ggml.buffer_name(ggml.device_buffer(handle)).decode(),
                handle=handle,
            )
            found.append(device)
    return found
