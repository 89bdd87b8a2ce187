"""Loading llama.cpp, and listening to its log.

Its calls report failure as a null pointer, so the cause is only ever found in the log.
"""

import contextlib
import ctypes
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import llama_cpp

from slotwise.backend import ggml
from slotwise.backend.hints import explain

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
        return explain(self.errors[0].strip()) if self.errors else "llama.cpp gave no reason"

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
        unheard = level == _ERROR and not _listening
        log.log(logging.ERROR if unheard else logging.DEBUG, "%s", text.rstrip())


@functools.cache
def quiet() -> None:
    """Take over the log. Enough for reading a vocabulary, and it opens no device."""
    llama_cpp.llama_log_set(_on_log, ctypes.c_void_p())


def module_folders() -> list[Path]:
    """Where backends that were built as modules are looked for."""
    extra = os.environ.get("SLOTWISE_BACKEND_PATH", "").split(os.pathsep)
    return [*(Path(folder) for folder in extra if folder), ggml.FOLDER / "backends", ggml.FOLDER]


@functools.cache
def start() -> None:
    """Make the devices ready."""
    # On a failed assertion ggml would run gdb, which delays the restart and buries the cause.
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    quiet()
    for folder in module_folders():
        ggml.load_modules(bytes(folder))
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
