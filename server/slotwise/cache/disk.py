"""The disk tier: a file for each entry, read and written by threads.

A file names its model, its parent block and its own tokens, under a checksum, and is used only if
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
from slotwise.cache.tree import Blob, CacheEntry, KvBlock, PrefixTree, block_id
from slotwise.core.files import remove_leftovers, replacing

VERSION = 1
EXPIRY = 7 * 24 * 3600  # seconds
OVERHEAD = 8192  # bytes that a file may take beyond its blob

_NAME = re.compile(r"[0-9a-f]{32}-(cells|state)-\d+\.v\d+(\.\w+\.part)?")


class FileLabel(msgspec.Struct, frozen=True):
    identity: str
    parent: bytes
    start: int
    tokens: bytes
    end: int
    is_state: bool
    id: bytes = b""  # only of a block that has been cut, whose tokens no longer give it
    model: str = ""  # its file's name, for people to read

    @property
    def name(self) -> str:
        """It vouches for a label that has not been checked against its checksum."""
        digest = block_id(self.parent + self.id, self.start, pack(self.tokens)).hex()
        return f"{digest}-{'state' if self.is_state else 'cells'}-{self.end}.v{VERSION}"


@dataclass(eq=False, slots=True)
class CacheFile:
    path: Path
    size: int
    modified: float
    entry: CacheEntry | None = None  # None: another model's, which only counts against the budget
    identity: str = ""
    start: int = 0  # of its block

    @property
    def rank(self) -> tuple[float, int, bool]:
        return self.entry.rank if self.entry else (self.modified, -self.start, False)


class Disk:
    def __init__(self, folder: Path, identity: str, model: str = "") -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder = folder
        self._identity, self._model = identity, model
        self._removing: set[Path] = set()
        # Two threads, so that a request never waits for a queue of writes.
        self._reader = ThreadPoolExecutor(1, "cache-reader")
        self._writer = ThreadPoolExecutor(1, "cache-writer")

    def file(self, entry: CacheEntry) -> CacheFile:
        path = self.folder / self._label(entry).name
        return CacheFile(path, entry.size + OVERHEAD, entry.last_used, entry, self._identity)

    def write(self, file: CacheFile, entry: CacheEntry, blob: Blob) -> Future[None]:
        label, used = msgspec.json.encode(self._label(entry)), entry.last_used

        def work() -> None:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(file.path) as stream:
                records.write(stream, label, blob)
            os.utime(file.path, (used, used))

        return self._writer.submit(work)

    def read(self, file: CacheFile) -> Future[Blob]:
        def work() -> Blob:
            with file.path.open("rb") as stream:
                label, blob = records.read(stream)
            if not self._parse(label, file.path):
                raise records.Damaged("it belongs to another prompt or model")
            with contextlib.suppress(OSError):  # at once, since a crash would skip `stamp`
                os.utime(file.path)
            return blob

        return self._reader.submit(work)

    def stamp(self, file: CacheFile, used: float) -> None:
        file.modified = used
        self._writer.submit(os.utime, file.path, (used, used))

    def remove(self, file: CacheFile) -> None:
        self._removing.add(file.path)
        removal = self._writer.submit(file.path.unlink, missing_ok=True)
        removal.add_done_callback(lambda _: self._removing.discard(file.path))

    def barrier(self) -> Future[None]:
        """Done when all earlier writes and removals are."""
        return self._writer.submit(lambda: None)

    def close(self) -> None:
        self._writer.shutdown()
        self._reader.shutdown(cancel_futures=True)

    def scan(self, tree: PrefixTree) -> list[CacheFile]:
        """Put this model's files into the tree. Returns every file that slotwise has written."""
        remove_leftovers(self.folder)
        found = list(filter(None, map(self._examine, paths(self.folder))))
        files = [file for _, file in found]
        ours = [(label, file) for label, file in found if label]
        blocks: dict[bytes, KvBlock] = {}
        for label, file in sorted(ours, key=lambda pair: (pair[0].start, -pair[0].end)):
            parent = blocks.get(label.parent) if label.start else tree.root(label.parent)
            if parent is not None:
                block = tree.attach(parent, label.start, pack(label.tokens), label.id)
                blocks[block.id] = block
                file.entry = _adopt(block, label, file)
            if file.entry is None:
                file.modified = 0  # nothing leads to it, so it has expired
        for block in reversed(blocks.values()):  # children first: a prefix is as new as its uses
            newest = max((entry.last_used for entry in block.entries), default=0)
            for each in (block, block.parent):
                if each and each.cells:
                    each.cells.last_used = max(each.cells.last_used, newest)
        return files

    def survey(
        self, written: list[CacheFile], known: set[Path]
    ) -> tuple[list[CacheFile], list[CacheFile]]:
        """The files that are not known, and those of the written that have gone."""
        removing, gone = self._removing.copy(), []
        for file in written:
            try:
                modified = file.path.stat().st_mtime
            except OSError:
                gone.append(file)
                continue
            if not file.entry:
                file.modified = max(file.modified, min(modified, time.time()))
        with contextlib.suppress(OSError):
            found = map(self._examine, set(paths(self.folder)) - known - removing)
            return [file for _, file in filter(None, found)], gone
        return [], gone

    def _examine(self, path: Path) -> tuple[FileLabel | None, CacheFile] | None:
        """With its label, if that is this model's."""
        try:
            status = path.stat()
        except OSError:
            return None
        file = CacheFile(path, status.st_size, min(status.st_mtime, time.time()))
        with (
            contextlib.suppress(OSError, ValueError, msgspec.DecodeError),
            path.open("rb") as stream,
        ):
            text = records.peek(stream)
            label = msgspec.json.decode(text, type=FileLabel)
            file.identity, file.start = label.identity, label.start
            return self._parse(text, path), file
        return None, file

    def _label(self, entry: CacheEntry) -> FileLabel:
        block = entry.block
        assert block.parent is not None
        is_cut = block.id != block_id(block.parent.id, block.start, block.tokens)
        where = block.parent.id, block.start, block.tokens.tobytes(), entry.end
        own_id = block.id if is_cut else b""
        return FileLabel(self._identity, *where, entry.is_state, own_id, self._model)

    def _parse(self, text: bytes, path: Path) -> FileLabel | None:
        """The label, if it is this model's and belongs under this name."""
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            label = msgspec.json.decode(text, type=FileLabel)
            fits = 0 < label.end - label.start <= len(pack(label.tokens))
            if label.identity == self._identity and label.name == path.name and fits:
                return label
        return None


def paths(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _NAME.fullmatch(path.name)]


def _adopt(block: KvBlock, label: FileLabel, file: CacheFile) -> CacheEntry | None:
    if block.tokens.tobytes() != label.tokens or (block.cells and not label.is_state):
        return None  # another server stored the same prompt in other blocks
    entry = CacheEntry(block, label.end, label.is_state, file.size, file.modified, pinned=True)
    if label.is_state:
        block.states[label.end] = entry
    else:
        block.cells = entry
    return entry
