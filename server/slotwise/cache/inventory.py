"""What a cache folder holds, whichever models and servers have written to it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from slotwise.cache import records
from slotwise.cache.disk import FileLabel, paths


class StoredFile(NamedTuple):
    path: Path
    size: int
    modified: float
    model: str = ""  # empty if the file does not say
    tokens: int = 0


def stored(folder: Path) -> Iterator[StoredFile]:
    """Only the files that slotwise has written."""
    for path in paths(folder) if folder.exists() else ():
        with contextlib.suppress(FileNotFoundError), path.open("rb") as stream:  # just evicted
            status = path.stat()
            file = StoredFile(path, status.st_size, status.st_mtime)
            with contextlib.suppress(ValueError, msgspec.DecodeError):
                label = msgspec.json.decode(records.peek(stream), type=FileLabel)
                tokens = 0 if label.is_state else label.end - label.start
                file = file._replace(model=label.model, tokens=tokens)
            yield file
