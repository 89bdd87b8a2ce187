"""Loading llama.cpp, and listening to its log.

Its calls report failure as a null pointer, so the cause is only ever found in the log.
"""

import contextlib
import ctypes
import functools
import logging
from collections.abc import Iterator

import llama_cpp

log = logging.getLogger("slotwise.llama")

_ERROR, _CONTINUED = 4, 5  # ggml_log_level


class Transcript:
    """What llama.cpp logged during some calls."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.errors: list[str] = []

    @property
    def cause(self) -> str:
        """The first error names the cause; those after it only pass it up."""
        return self.errors[0].strip() if self.errors else "llama.cpp gave no reason"

    def mentions(self, phrase: str) -> bool:
        return any(phrase in line for line in self.lines)


_listening: list[Transcript] = []


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(level: int, data: bytes, _: object) -> None:
    text = data.decode(errors="replace")
    for transcript in _listening:
        transcript.lines.append(text)
        if level == _ERROR:
            transcript.errors.append(text)
    if level != _CONTINUED and text.strip():
        log.log(logging.ERROR if level == _ERROR and not _listening else logging.DEBUG, text.rstrip())


@functools.cache
def quiet() -> None:
    """Take over the log. Enough for reading a vocabulary, and it opens no device."""
    llama_cpp.llama_log_set(_on_log, ctypes.c_void_p())


@functools.cache
def start() -> None:
    """Make the devices ready."""
    quiet()
    llama_cpp.llama_backend_init()


@contextlib.contextmanager
def listening() -> Iterator[Transcript]:
    quiet()
    transcript = Transcript()
    _listening.append(transcript)
    try:
        yield transcript
    finally:
        _listening.remove(transcript)
