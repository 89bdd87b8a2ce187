"""Which tensors leave the device of their layer."""

import ctypes
from collections.abc import Sequence

from slotwise.backend import ggml
from slotwise.backend.devices import Device, cpu
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.core.settings.loading import Placement

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
DENSE_FFN = r"\.ffn_(up|down|gate)\."


def placements(settings: Settings) -> list[Placement]:
    """What the flags come to. The first match wins, so explicit patterns lead."""
    patterns = [EXPERTS] if settings.cpu_moe else []
    patterns += [rf"blk\.{layer}{EXPERTS}" for layer in range(settings.n_cpu_moe)]
    patterns += [rf"blk\.{layer}{DENSE_FFN}" for layer in range(settings.n_cpu_ffn)]
    return [*settings.override_tensor, *(Placement(pattern, "CPU") for pattern in patterns)]


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer", ctypes.c_void_p))


def override_array(wanted: Sequence[Placement], gpus: Sequence[Device]) -> ctypes.Array[_Override]:
    """A buffer may go by its device's name. One of a device that is not in use would abort."""
    buffers = {device.name: ggml.device_buffer(device.handle) for device in [cpu(), *gpus]}
    known = ", ".join(buffers)
    buffers |= {ggml.buffer_name(buffer).decode(): buffer for buffer in buffers.values()}
    for _, name in wanted:
        if name not in buffers:
            raise StartupError(f"--override-tensor: {name} is not in use; choose from {known}")
    entries = [_Override(pattern.encode(), buffers[name]) for pattern, name in wanted]
    return (_Override * (len(entries) + 1))(*entries)
