"""--override-kv in the form that llama.cpp's loader takes."""

import ctypes
from collections.abc import Iterable

import llama_cpp

from slotwise.core.errors import StartupError

KvOverride = tuple[str, bool | int | float | str]

_LONGEST = 127  # bytes in a key or a string, before its terminator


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
