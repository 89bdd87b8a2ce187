"""Loading llama.cpp, and listening to its log.

Its calls report failure as a null pointer, so the cause is only ever found in the log.
"""

import contextlib
import ctypes
import functools
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import llama_cpp

from slotwise.backend import ggml

log = logging.getLogger("slotwise.llama")

_ERROR, _CONTINUED = 4, 5  # ggml_log_level
TQ3_TYPES = {44: "TQ3_1S", 46: "TQ3_4S"}
IK_TYPES = range(133, 159)
# How llama.cpp says that it has fallen back on a slower way.
_SLOWER = re.compile(
    "Flash Attention not supported|without pipeline parallelism|used with mmap enabled"
    "|MoE cache (is disabled|budget)|(?i:failed to allocate).* pinned memory|to buffered I/O"
    "|falling back to internal AllReduce|using generic all-reduce|converting K and V to f16"
)


class Transcript:
    """What llama.cpp logged during some calls."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.errors: list[str] = []

    @property
    def cause(self) -> str:
        """The first error names the cause; those after it only pass it up."""
        return _explain(self.errors[0].strip()) if self.errors else "llama.cpp gave no reason"

    def mentions(self, phrase: str) -> bool:
        return any(phrase in line for line in self.lines)

    def warn_of_slowness(self) -> None:
        for line in dict.fromkeys(filter(_SLOWER.search, self.lines)):
            _warn(line)


def _warn(line: str) -> None:
    log.warning("llama.cpp: %s", line.strip())


_warn_once = functools.lru_cache(_warn)
_listening: list[Transcript] = []


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(level: int, data: bytes, _: object) -> None:
    text = data.decode(errors="replace")
    for transcript in _listening:
        transcript.lines.append(text)
        if level == _ERROR:
            transcript.errors.append(text)
    if not _listening and _SLOWER.search(text):  # a kernel says so only when it first runs
        _warn_once(text)
    elif level != _CONTINUED and text.strip():
        unheard = level == _ERROR and not _listening
        log.log(logging.ERROR if unheard else logging.DEBUG, "%s", text.rstrip())


_last_words: list[Callable[[str], None]] = [functools.partial(log.critical, "%s")]


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # type: ignore[untyped-decorator]
def _on_abort(message: bytes) -> None:
    _last_words[-1](f"llama.cpp gave up: {_explain(message.decode(errors='replace'))}")


def tell_of_aborts(listener: Callable[[str], None]) -> None:
    """In place of the log. A failed assertion ends the process as soon as it has been told."""
    _last_words.append(listener)


@functools.cache
def quiet() -> None:
    """Take over the log. Enough for reading a vocabulary, and it opens no device."""
    take_log(llama_cpp.llama_log_set)


def take_log(set_callback: Callable[..., None]) -> None:
    set_callback(_on_log, ctypes.c_void_p())


def module_folders() -> list[Path]:
    """Where backends that were built as modules are looked for."""
    extra = os.environ.get("SLOTWISE_BACKEND_PATH", "").split(os.pathsep)
    return [*(Path(folder) for folder in extra if folder), ggml.FOLDER / "backends", ggml.FOLDER]


@functools.cache
def start() -> None:
    """Make the devices ready."""
    # On an uncaught exception ggml would run gdb, which delays the restart and buries the cause.
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    ggml.set_abort_callback(_on_abort)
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


def _explain(error: str) -> str:
    """llama.cpp's error, reworded where the user can do something about it."""
    if match := re.search(r"tensor '(.*)' has invalid ggml type (-?\d+)", error):
        return (
            f"its tensor {match[1]} has type {match[2]} ({_origin(int(match[2]))}), which this "
            "llama.cpp cannot read; choose another quantization, or set LLAMA_CPP_LIB_PATH to the "
            "folder of a libllama that can"
        )
    if "layer input tensor is null" in error:
        return "it does not expose this model's layers, which EAGLE3 and DFlash read; drop -md"
    if re.search(r"out of memory|failed to allocate|OutOf\w+Memory", error, re.IGNORECASE):
        return f"{error}; raise --fit-target, or see `slotwise plan` for what fits"
    return error


def _origin(ggml_type: int) -> str:
    if ggml_type in TQ3_TYPES:
        return f"{TQ3_TYPES[ggml_type]} in the fork llama.cpp-tq3"
    if ggml_type in IK_TYPES:
        return "from the fork ik_llama.cpp"
    return "from a fork, or a later version"


def release_heap() -> None:
    """Give the pages that native code has freed back to the system. Only glibc needs asking."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
