"""The C heap, which keeps what llama.cpp's tokenizer has freed."""

import ctypes


def release() -> None:
    """Give free pages back to the system. Only glibc needs asking."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
