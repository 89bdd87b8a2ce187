"""llama.cpp's choice of a type for each tensor, and ggml's conversions of rows between types."""

import ctypes
import os
import re
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from slotwise.backend import ggml, library
from slotwise.core.errors import StartupError

Floats = NDArray[np.float32]

F32, F16 = 0, 1
_TYPE_COUNT = 44  # the bindings' own constant is out of date
_UNWRITABLE = {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64"}
# Of the whole file. Most mix several tensor types.
FILE_TYPES: dict[str, int] = {
    name.split("_", 3)[3]: getattr(llama_cpp, name)
    for name in dir(llama_cpp)
    if re.match("LLAMA_FTYPE_(ALL|MOSTLY)_(?!NVFP4)", name)
}
FILE_TYPES |= {name: FILE_TYPES[f"{name}_M"] for name in ("Q3_K", "Q4_K", "Q5_K")}


class _Traits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("quantized", c_bool),
        ("to_float", CFUNCTYPE(None, c_char_p, c_void_p, c_int64)),
    )


_traits = ggml.bind("get_type_traits", POINTER(_Traits), c_int)
_validate = ggml.bind("validate_row_data", c_bool, c_int, c_char_p, c_size_t)
_needs_imatrix = ggml.bind("quantize_requires_imatrix", c_bool, c_int)
_quantize = ggml.bind(
    "quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p
)


class TensorType(NamedTuple):
    id: int
    name: str
    block: int  # weights
    block_bytes: int
    quantized: bool

    @property
    def needs_imatrix(self) -> bool:
        return bool(_needs_imatrix(self.id))

    def size(self, weights: int) -> int:
        return weights // self.block * self.block_bytes


def _type(id: int) -> TensorType:
    traits = _traits(id).contents
    name = (traits.name or b"").decode().upper()
    return TensorType(id, name, traits.block, traits.block_bytes, traits.quantized)


TYPES = {kind.id: kind for kind in map(_type, range(_TYPE_COUNT)) if kind.block}
WRITABLE = {kind.name: kind for kind in TYPES.values() if kind.name not in _UNWRITABLE}


class Recipe(NamedTuple):
    file_type: int
    tensor_types: tuple[tuple[str, TensorType], ...] = ()  # the first pattern that matches wins
    output_type: TensorType | None = None
    embedding_type: TensorType | None = None
    leave_output: bool = False
    pure: bool = False
    has_imatrix: bool = False


def choose_types(path: Path, recipe: Recipe) -> dict[str, TensorType]:
    """By tensor name, in the order of llama-quantize's file. No weight is read."""
    params = llama_cpp.llama_model_quantize_default_params()
    params.dry_run, params.ftype, params.pure = True, recipe.file_type, recipe.pure
    params.quantize_output_tensor = not recipe.leave_output
    if recipe.output_type:
        params.output_tensor_type = recipe.output_type.id
    if recipe.embedding_type:
        params.token_embedding_type = recipe.embedding_type.id
    if recipe.has_imatrix:  # the choice depends only on there being one
        params.imatrix = (llama_cpp.llama_model_imatrix_data * 1)()
    override = llama_cpp.llama_model_tensor_override
    overrides = [override(os.fsencode(pattern), kind.id) for pattern, kind in recipe.tensor_types]
    params.tt_overrides = (override * (len(overrides) + 1))(*overrides)
    with library.listening() as transcript:
        if llama_cpp.llama_model_quantize(os.fsencode(path), b"", params):
            raise StartupError(f"cannot quantize: {transcript.cause}")
    line = r"^\[ *\d+/ *\d+\] (.+?) +- \[.*\], type = +(\w+), size = [^(\n]*(?:\((\w+)\))?$"
    named = {kind.name: kind for kind in TYPES.values()}
    found = re.findall(line, "".join(transcript.lines), re.MULTILINE)
    return {name: named[(new or old).upper()] for name, old, new in found}


def dequantize(data: bytes, kind: TensorType) -> Floats:
    _check_values(data, kind)
    if kind.id == F32:
        return np.frombuffer(data, np.float32)
    if not (to_float := _traits(kind.id).contents.to_float):
        raise ValueError(f"its type {kind.name} cannot be converted")
    weights = np.empty(len(data) // kind.block_bytes * kind.block, np.float32)
    to_float(data, weights.ctypes.data, len(weights))
    return weights


def quantize(rows: Floats, kind: TensorType, importance: Floats | None) -> bytes:
    """`importance` has a weight for each column."""
    count, width = rows.shape
    fits = len(importance) == width if importance is not None else not kind.needs_imatrix
    if width % kind.block or not fits or kind.name not in WRITABLE:
        raise ValueError(f"its rows cannot be stored as {kind.name}")
    out = ctypes.create_string_buffer(kind.size(rows.size))
    columns = None if importance is None else importance.ctypes.data
    _quantize(kind.id, rows.ctypes.data, out, 0, count, width, columns)
    _check_values(data := out.raw, kind)
    return data


def _check_values(data: bytes, kind: TensorType) -> None:
    if not _validate(kind.id, data, len(data)):
        raise ValueError(f"as {kind.name} it has values that are NaN or infinite")
