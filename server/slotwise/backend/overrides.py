"""The flags that override a model's metadata and its tensors' places, as llama.cpp takes them."""

import ctypes
from collections.abc import Iterable, Sequence

import llama_cpp

from slotwise.backend import ggml
from slotwise.backend.devices import Device, cpu
from slotwise.core.errors import StartupError
from slotwise.core.settings import ModelSettings
from slotwise.core.settings.engine import Placement

KvOverride = tuple[str, bool | int | float | str]

_LONGEST = 127  # bytes in a key or a string, before its terminator
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
DENSE_FFN = r"\.ffn_(up|down|gate)\."


def kv_overrides(
    overrides: Iterable[KvOverride],
) -> "ctypes.Array[llama_cpp.llama_model_kv_override]":
    """The value for `llama_model_params.kv_overrides`, which keeps it alive once assigned."""
    latest = dict(overrides)  # llama.cpp would let the first of two win
    array = (llama_cpp.llama_model_kv_override * (len(latest) + 1))()  # an empty key ends it
    for entry, (key, value) in zip(array, latest.items(), strict=False):
        entry.key = _fitted(key, key)
        match value:
            case bool():
                entry.tag, entry.value.val_bool = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_BOOL, value
            case int():
                if not -(2**63) <= value < 2**63:
                    raise StartupError(f"--override-kv {key}: {value} does not fit in 64 bits")
                entry.tag, entry.value.val_i64 = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT, value
            case float():
                entry.tag, entry.value.val_f64 = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_FLOAT, value
            case str():
                entry.tag = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_STR
                entry.value.val_str = _fitted(key, value)
    return array


def as_metadata(overrides: Iterable[KvOverride]) -> dict[str, str]:
    """The overrides, spelled as llama.cpp spells the values in a file."""
    return {
        key: str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in overrides
    }


def _fitted(key: str, text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    if len(data) > _LONGEST:
        raise StartupError(f"--override-kv {key}: keys and strings hold {_LONGEST} bytes at most")
    return data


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


def tensor_overrides(
    wanted: Sequence[Placement], gpus: Sequence[Device]
) -> ctypes.Array[_TensorOverride]:
    usable = [cpu(), *gpus]
    entries = [
        _TensorOverride(pattern.encode(), ggml.device_buffer(owner(buffer, usable).handle))
        for pattern, buffer in wanted
    ]
    return (_TensorOverride * (len(entries) + 1))(*entries)
