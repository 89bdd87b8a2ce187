"""A GBNF grammar, followed by llama.cpp's own sampler.

llama.cpp aborts when it is told to accept what the grammar forbids, so that is checked here first.
Its time and memory have no bound, so this belongs in a sandbox.
"""

import contextlib
import ctypes
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Self

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from slotwise.backend import library
from slotwise.backend.sampler import CANDIDATE
from slotwise.backend.vocabulary import Vocabulary

_LONGEST_ERROR = 200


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
        with tempfile.TemporaryFile() as printed, _stderr_to(printed), library.listening() as log:
            sampler = llama_cpp.llama_sampler_init_grammar(
                vocabulary.pointer, source, root.encode()
            )
            said = os.pread(printed.fileno(), _LONGEST_ERROR, 0)
        if not sampler:
            line = said.decode(errors="replace").partition("\n")[0]
            raise ValueError(line.partition("error parsing grammar: ")[2] or log.cause)
        return cls(vocabulary, sampler)

    def copy(self) -> "Gbnf":
        return Gbnf(self._vocabulary, llama_cpp.llama_sampler_clone(self._sampler))

    def allows(self, token: int) -> bool:
        self._vocabulary.check((token,))
        return bool(self.allowed(np.array([token]))[0])

    def accept(self, token: int) -> bool:
        if allowed := self.allows(token):
            llama_cpp.llama_sampler_accept(self._sampler, token)
        return allowed

    def allowed(self, tokens: NDArray[np.int64]) -> NDArray[np.bool_]:
        """For a whole vocabulary this takes tens of milliseconds, so ask `allows` first."""
        candidates = np.zeros(len(tokens), CANDIDATE)
        candidates["id"] = tokens
        data = candidates.ctypes.data_as(llama_cpp.llama_token_data_p)
        array = llama_cpp.llama_token_data_array(data, len(tokens), -1, False)
        llama_cpp.llama_sampler_apply(self._sampler, ctypes.pointer(array))
        allowed: NDArray[np.bool_] = candidates["logit"] == 0
        return allowed


@contextlib.contextmanager
def _stderr_to(file: IO[bytes]) -> Iterator[None]:
    """The grammar parser bypasses the log: it prints its reason, and the client's whole text."""
    original = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
