"""The disk tier: a file for each item, read and written by threads.

A file names its model, its parent chunk and its own tokens, under a checksum, and is used only if
all of that is what the reader expects. So a folder can be shared, damaged or emptied at any time.
"""

import contextlib
import os
import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec

from slotwise.cache import records
from slotwise.cache.tokens import pack
from slotwise.cache.tree import Blob, Chunk, Item, Tree, chunk_id

VERSION = 1
EXPIRY = 7 * 24 * 3600  # seconds
OVERHEAD = 8192  # bytes that a file may take beyond its blob

_NAME = re.compile(r"[0-9a-f]{32}-(cells|state)-\d+\.v\d+(\.\w+\.part)?")


class Label(msgspec.Struct, frozen=True):
    identity: str
    parent: bytes
    start: int
    tokens: bytes
    end: int
    is_state: bool


@dataclass(eq=False, slots=True)
class File:
    path: Path
    size: int
    modified: float
    item: Item | None = None  # None: another model's, which only counts against the budget

    @property
    def rank(self) -> tuple[float, int, bool]:
        return self.item.rank if self.item else (self.modified, 0, False)


class Disk:
    def __init__(self, folder: Path, identity: str) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder = folder
        self._identity = identity
        # Two threads, so that a request never waits for a queue of writes.
        self._reader = ThreadPoolExecutor(1, "cache-reader")
        self._writer = ThreadPoolExecutor(1, "cache-writer")

    def file(self, item: Item) -> File:
        name = f"{item.chunk.id.hex()}-{'state' if item.is_state else 'cells'}-{item.end}"
        return File(self.folder / f"{name}.v{VERSION}", item.size + OVERHEAD, item.used, item)

    def write(self, file: File, item: Item, blob: Blob) -> Future[None]:
        label, used = self._label(item), item.used

        def work() -> None:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with records.replacing(file.path) as stream:
                records.write(stream, label, blob)
            os.utime(file.path, (used, used))

        return self._writer.submit(work)

    def read(self, file: File, item: Item) -> Future[Blob]:
        expected = self._label(item)

        def work() -> Blob:
            with file.path.open("rb") as stream:
                label, blob = records.read(stream)
            if label != expected:
                raise records.Damaged("it belongs to another prompt or model")
            with contextlib.suppress(OSError):  # at once, since a crash would skip `stamp`
                os.utime(file.path)
            return blob

        return self._reader.submit(work)

    def stamp(self, file: File, used: float) -> None:
        file.modified = used
        self._writer.submit(os.utime, file.path, (used, used))

    def remove(self, file: File) -> None:
        self._writer.submit(file.path.unlink, missing_ok=True)

    def close(self) -> None:
        self._writer.shutdown()
        self._reader.shutdown(cancel_futures=True)

    def scan(self, tree: Tree) -> list[File]:
        """Put this model's files into the tree. Returns every file that slotwise has written."""
        files, ours = [], []
        for path in filter(lambda path: _NAME.fullmatch(path.name), self.folder.iterdir()):
            with contextlib.suppress(OSError):
                status = path.stat()
                files.append(file := File(path, status.st_size, min(status.st_mtime, time.time())))
                with (
                    path.open("rb") as stream,
                    contextlib.suppress(ValueError, msgspec.DecodeError),
                ):
                    label = msgspec.json.decode(records.peek(stream), type=Label)
                    if label.identity == self._identity and _is_sound(label, path):
                        ours.append((label, file))
        chunks: dict[bytes, Chunk] = {}
        for label, file in sorted(ours, key=lambda pair: (pair[0].start, -pair[0].end)):
            parent = chunks.get(label.parent) if label.start else tree.root(label.parent)
            if parent is not None:
                chunk = tree.attach(parent, label.start, pack(label.tokens))
                chunks[chunk.id] = chunk
                file.item = _adopt(chunk, label, file)
            if file.item is None:
                file.modified = 0  # nothing leads to it, so it has expired
        for chunk in reversed(chunks.values()):  # children first: a prefix is as new as its uses
            newest = max((item.used for item in chunk.items), default=0)
            for each in (chunk, chunk.parent):
                if each and each.cells:
                    each.cells.used = max(each.cells.used, newest)
        return files

    def _label(self, item: Item) -> bytes:
        chunk = item.chunk
        assert chunk.parent is not None
        where = chunk.parent.id, chunk.start, chunk.tokens.tobytes(), item.end
        return msgspec.json.encode(Label(self._identity, *where, item.is_state))


def _is_sound(label: Label, path: Path) -> bool:
    """The label has not been checked against its checksum, but the name vouches for it."""
    tokens = pack(label.tokens)
    kind = "state" if label.is_state else "cells"
    name = f"{chunk_id(label.parent, label.start, tokens).hex()}-{kind}-{label.end}.v{VERSION}"
    return path.name == name and label.start < label.end <= label.start + len(tokens)


def _adopt(chunk: Chunk, label: Label, file: File) -> Item | None:
    if chunk.tokens.tobytes() != label.tokens or (chunk.cells and not label.is_state):
        return None  # another server stored the same prompt in other chunks
    item = Item(chunk, label.end, label.is_state, file.size, file.modified, lasting=True)
    if label.is_state:
        chunk.states[label.end] = item
    else:
        chunk.cells = item
    return item
