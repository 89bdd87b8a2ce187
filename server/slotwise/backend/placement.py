"""Which tensors leave the device of their layer."""

import ctypes
from collections.abc import Sequence

from slotwise.backend import ggml
from slotwise.backend.devices import Device, cpu
from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings
from slotwise.core.settings.loading import Placement

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
DENSE_FFN = r"\.ffn_(up|down|gate)\."


def placements(settings: ModelSettings) -> list[Placement]:
    """What the flags come to. The first match wins, so explicit patterns lead."""
    patterns = [EXPERTS] if settings.cpu_moe else []
    for count, tensors in [(settings.n_cpu_moe, EXPERTS), (settings.n_cpu_ffn, DENSE_FFN)]:
        if count:
            patterns.append(rf"blk\.({'|'.join(map(str, range(count)))}){tensors}")
    return [*settings.override_tensor, *(Placement(pattern, "CPU") for pattern in patterns)]


def owner(buffer: str, usable: Sequence[Device]) -> Device:
    """A buffer may go by its device's name. That of a device which is not in use would abort."""
    for device in usable:
        if buffer in (device.name, device.buffer):
            return device
    known = ", ".join(device.name for device in usable)
    raise StartupError(f"--override-tensor: {buffer} is not in use; choose from {known}")


class _TensorOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer", ctypes.c_void_p))


def override_array(
    wanted: Sequence[Placement], gpus: Sequence[Device]
) -> ctypes.Array[_TensorOverride]:
    usable = [cpu(), *gpus]
    entries = [
        _TensorOverride(pattern.encode(), ggml.device_buffer(owner(buffer, usable).handle))
        for pattern, buffer in wanted
    ]
    return (_TensorOverride * (len(entries) + 1))(*entries)
