"""The files around the program: those it ships, those it caches, and those people write."""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from slotwise.core.errors import StartupError
from slotwise.core.text import amount

LARGEST_TEXT = 16 * 2**20  # so that a model given in place of a config is not read whole
_TEMPORARY = ".slotwise-"  # no saved slot has a name that starts with a dot


def shipped(folder: str) -> Path:
    """`templates` or `configs`: inside the package when installed, else at the checkout's root."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parents[1] / folder


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slotwise"


def stamp(path: Path) -> tuple[int, ...] | None:
    """What changes when a file is replaced or written to."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def require_space(folder: Path, size: int) -> None:
    """Refuse before a long job, not near its end. The folder need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if size > (free := shutil.disk_usage(existing).free):
        raise StartupError(f"this needs {amount(size)} in {folder}, where {amount(free)} is free")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file for its owner alone, which takes its name only once it is complete."""
    descriptor, temporary = tempfile.mkstemp(".part", _TEMPORARY, path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            with contextlib.suppress(OSError):  # without locks, no leftover is removed either
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Those of `replacing` in a process that was killed."""
    for path in folder.glob(f"{_TEMPORARY}*.part"):
        with contextlib.suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a writer that lives holds this
            path.unlink()


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return text_of(file, str(path))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def text_of(file: BinaryIO, name: str) -> str:
    """A text file as any editor saves it, without its byte order mark and with plain newlines."""
    data = file.read(LARGEST_TEXT + 1)
    if len(data) > LARGEST_TEXT:
        raise StartupError(f"{name} is too large to be a text file")
    try:
        text = data.decode(json.detect_encoding(data))  # Windows PowerShell writes UTF-16
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{name}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
