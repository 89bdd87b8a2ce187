"""The functions of ggml that llama-cpp-python does not bind.

They are looked up through libllama. The wheel holds several copies of libggml, each with its own
registry of devices, and only the one that libllama links to counts.
"""

from ctypes import POINTER, Structure, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from llama_cpp.llama_cpp import _lib

FOLDER = Path(_lib._name).parent
CPU, GPU, INTEGRATED_GPU = range(3)  # ggml_backend_dev_type


class Properties(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("type", c_int),
        ("id", c_char_p),
        ("capabilities", c_bool * 5),
    )


def bind(name: str, result: Any, *arguments: Any) -> Any:
    function = _lib[f"ggml_{name}"]
    function.restype, function.argtypes = result, arguments
    return function


load_modules = bind("backend_load_all_from_path", None, c_char_p)
set_abort_callback = bind("set_abort_callback", c_void_p, c_void_p)
register = bind("backend_register", None, c_void_p)

backend_count = bind("backend_reg_count", c_size_t)
backend = bind("backend_reg_get", c_void_p, c_size_t)
backend_by_name = bind("backend_reg_by_name", c_void_p, c_char_p)
backend_name = bind("backend_reg_name", c_char_p, c_void_p)
backend_function = bind("backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)

device_count = bind("backend_dev_count", c_size_t)
device = bind("backend_dev_get", c_void_p, c_size_t)
device_backend = bind("backend_dev_backend_reg", c_void_p, c_void_p)
device_properties = bind("backend_dev_get_props", None, c_void_p, POINTER(Properties))
device_buffer = bind("backend_dev_buffer_type", c_void_p, c_void_p)

buffer_name = bind("backend_buft_name", c_char_p, c_void_p)
row_size = bind("row_size", c_size_t, c_int, c_int64)
