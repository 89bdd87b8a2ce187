"""A GBNF grammar, followed by llama.cpp's own sampler.

llama.cpp aborts when it is told to accept what the grammar forbids, so that is checked here first.
"""

import contextlib
import ctypes
import platform
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Self

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from slotwise.backend import library
from slotwise.backend.sampler import CANDIDATE
from slotwise.backend.vocabulary import Vocabulary

_LONGEST_ERROR = 200
_capturing = threading.Lock()


class Gbnf:
    def __init__(self, vocabulary: Vocabulary, sampler: "llama_cpp.llama_sampler_p") -> None:
        self._vocabulary = vocabulary
        self._sampler = sampler
        weakref.finalize(self, llama_cpp.llama_sampler_free, sampler).atexit = False

    @classmethod
    def parse(cls, vocabulary: Vocabulary, text: str, root: str) -> Self:
        """Raises ValueError, with llama.cpp's reason."""
        if "\0" in text or not text:
            raise ValueError("it is empty, or holds a NUL character")
        source = text.encode(errors="replace")
        with _capturing, _c_stderr() as printed, library.listening() as log:
            sampler = llama_cpp.llama_sampler_init_grammar(
                vocabulary.pointer, source, root.encode()
            )
        if not sampler:
            line = printed.value.decode(errors="replace").partition("\n")[0]
            raise ValueError(line.partition("error parsing grammar: ")[2] or log.cause)
        return cls(vocabulary, sampler)

    def copy(self) -> "Gbnf":
        return Gbnf(self._vocabulary, llama_cpp.llama_sampler_clone(self._sampler))

    def allows(self, token: int) -> bool:
        self._vocabulary.check((token,))
        return bool(self._allowed(np.array([token]))[0])

    def allowed(self) -> NDArray[np.bool_]:
        """For every token. This takes tens of milliseconds, so ask `allows` first."""
        return self._allowed(np.arange(self._vocabulary.size))

    def accept(self, token: int) -> bool:
        if allowed := self.allows(token):
            llama_cpp.llama_sampler_accept(self._sampler, token)
        return allowed

    def forced(self) -> list[int]:
        return []  # only a pass over the whole vocabulary could tell

    def _allowed(self, tokens: NDArray[np.int64]) -> NDArray[np.bool_]:
        candidates = np.zeros(len(tokens), CANDIDATE)
        candidates["id"] = tokens
        data = candidates.ctypes.data_as(llama_cpp.llama_token_data_p)
        array = llama_cpp.llama_token_data_array(data, len(tokens), -1, False)
        llama_cpp.llama_sampler_apply(self._sampler, ctypes.pointer(array))
        allowed: NDArray[np.bool_] = candidates["logit"] == 0
        return allowed


@contextlib.contextmanager
def _c_stderr() -> Iterator["ctypes.Array[ctypes.c_char]"]:
    """The grammar parser bypasses the log: it prints its reason, and the client's whole text.

    Only C's stream is swapped, so other threads go on logging. Not every C library allows that.
    """
    printed = ctypes.create_string_buffer(_LONGEST_ERROR + 1)
    if sys.platform != "darwin" and platform.libc_ver()[0] != "glibc":
        yield printed
        return
    libc = ctypes.CDLL(None)
    libc.fmemopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p.in_dll(libc, "__stderrp" if sys.platform == "darwin" else "stderr")
    original, memory = stream.value, libc.fmemopen(printed, ctypes.c_size_t(_LONGEST_ERROR), b"w")
    stream.value = memory or original
    try:
        yield printed
    finally:
        stream.value = original
        if memory:
            libc.fclose(ctypes.c_void_p(memory))
