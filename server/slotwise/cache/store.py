"""The RAM and disk tiers: what to keep in each, and when to write.

Nothing here waits for the disk, except at shutdown. Instead, the oldest quarter of a full RAM tier
is written ahead of its eviction. An item can only ever displace those that rank below it.
"""

import logging
import math
import time
from collections import deque
from concurrent.futures import Future, wait

from slotwise.cache.disk import EXPIRY, Disk, File
from slotwise.cache.shelf import Shelf
from slotwise.cache.tree import Blob, Chunk, Item, Path, Tree

log = logging.getLogger(__name__)

IN_TRANSIT = 256 * 2**20  # bytes on their way to disk, when there is no RAM tier
_RETRY = 60  # seconds without writing, after a write has failed


class Store:
    def __init__(self, tree: Tree, ram: float, disk: Disk | None, disk_bytes: int) -> None:
        self.tree = tree
        self._keeps_ram = ram > 0
        self.ram_budget = ram or (IN_TRANSIT if disk else 0)
        self._disk, self._disk_budget = disk, disk_bytes
        self._ram: Shelf[Item] = Shelf()  # without those being written
        self._unwritten: Shelf[Item] = Shelf()
        self._writing: deque[tuple[Item, Future[None]]] = deque()
        self._writing_bytes = 0
        self._files: Shelf[File] = Shelf()
        self._file_of: dict[Item, File] = {}
        self._failed_at = -math.inf
        for file in disk.scan(tree) if disk else ():
            self._file(file)
        self._make_disk_room()

    @property
    def ram_bytes(self) -> int:
        return self._ram.bytes + self._writing_bytes

    @property
    def disk_bytes(self) -> int:
        return self._files.bytes

    @property
    def is_writing(self) -> bool:
        return bool(self._writing)

    def make_room(self, size: int, used: float) -> bool:
        """Ask before making a blob, so that memory never exceeds the budget."""
        self.tend()
        if size + self._writing_bytes > self.ram_budget:
            return False
        while self.ram_bytes + size > self.ram_budget:
            item = self._ram.least()
            if item is None or (item.used >= used and item not in self._file_of):
                return False
            self._unload(item)
        return True

    def put(self, chunk: Chunk, end: int, blob: Blob, used: float, *, is_state: bool) -> Item:
        item = Item(chunk, end, is_state, sum(map(len, blob)), used, blob)
        if is_state:
            replaced, chunk.states[end] = chunk.states.get(end), item
        else:
            replaced, chunk.cells = chunk.cells, item
        if replaced:
            self.drop(replaced)
        self._ram.add(item)
        if self._disk:
            self._unwritten.add(item)
            self.tend()
        return item

    def fetch(self, item: Item) -> Future[Blob]:
        if item.blob is None and self._disk and item in self._file_of:
            return self._disk.read(self._file_of[item], item)
        future: Future[Blob] = Future()
        if item.blob is None:
            future.set_exception(ValueError("it has just been evicted"))
        else:
            future.set_result(item.blob)
        return future

    def touch(self, path: Path, used: float) -> None:
        for chunk, _ in path:
            if chunk.cells:
                chunk.cells.used = max(chunk.cells.used, used)

    def demote(self, item: Item) -> None:
        """Make it the first to go, and not worth writing."""
        item.used = 0.0
        self._unwritten.discard(item)
        if item in self._ram:
            self._ram.add(item)
        if file := self._file_of.get(item):
            self._files.add(file)

    def renew(self, item: Item, used: float) -> None:
        item.used = used
        if self._disk and item in self._ram and item not in self._file_of:
            self._unwritten.add(item)

    def drop(self, item: Item) -> None:
        if file := self._file_of.get(item):
            self._unfile(file)
        self._unload(item)

    def tend(self) -> None:
        """Note the writes that have ended, and start those that eviction will soon need."""
        while self._writing and self._writing[0][1].done():
            self._written(*self._writing.popleft())
        most = 0.75 * self.ram_budget if self._keeps_ram else 0
        while self._unwritten.bytes > most and (item := self._unwritten.least()):
            self._write(item)

    def stamp(self) -> None:
        """Date each file by its last use in any tier, which is all that a restart knows of it."""
        for item, file in self._file_of.items():
            if self._disk and item.used > file.modified:
                self._disk.stamp(file, item.used)

    def write_newest(self) -> bool:
        """Start writing one more item, unless none is left."""
        self._make_disk_room()
        item = max(self._unwritten, key=lambda item: item.rank, default=None)
        if item:
            self._write(item)
        return item is not None

    def flush(self, deadline: float) -> None:
        """Write the newest first, until time.monotonic() reaches the deadline."""
        for item in sorted(self._unwritten, key=lambda item: item.rank, reverse=True):
            if not self.wait(deadline):
                return
            if item in self._unwritten:
                self._write(item)
        self.wait(deadline)

    def wait(self, deadline: float) -> bool:
        wait([future for _, future in self._writing], deadline - time.monotonic())
        self.tend()
        return time.monotonic() < deadline

    def close(self) -> None:
        if self._disk:
            self._disk.close()

    def _write(self, item: Item) -> None:
        assert self._disk is not None and item.blob is not None
        self._unwritten.discard(item)
        file = self._disk.file(item)
        if time.monotonic() - self._failed_at > _RETRY and self._make_disk_room(file):
            self._file(file)
            self._ram.discard(item)
            self._writing.append((item, self._disk.write(file, item, item.blob)))
            self._writing_bytes += item.size
        elif not self._keeps_ram:
            self._unload(item)

    def _written(self, item: Item, future: Future[None]) -> None:
        self._writing_bytes -= item.size
        if (error := future.exception()) and (file := self._file_of.get(item)):
            self._unfile(file)
            if self._failed_at == -math.inf:
                log.warning("cannot write the prompt cache in %s: %s", file.path.parent, error)
            self._failed_at = time.monotonic()
        if item.blob is not None and self._keeps_ram:
            self._ram.add(item)
        else:
            self._unload(item)

    def _make_disk_room(self, newcomer: File | None = None) -> bool:
        size = newcomer.size if newcomer else 0
        if size > self._disk_budget:
            return False
        while file := self._files.least():
            if self._files.bytes + size <= self._disk_budget:
                if file.rank[0] > time.time() - EXPIRY:
                    break
            elif newcomer and file.rank >= newcomer.rank:
                return False
            self._unfile(file)
        return True

    def _file(self, file: File) -> None:
        self._files.add(file)
        if file.item:
            self._file_of[file.item] = file

    def _unfile(self, file: File) -> None:
        assert self._disk is not None
        self._files.discard(file)
        self._disk.remove(file)
        if file.item:
            del self._file_of[file.item]
            self._forget_if_gone(file.item)

    def _unload(self, item: Item) -> None:
        self._ram.discard(item)
        self._unwritten.discard(item)
        item.blob = None
        self._forget_if_gone(item)

    def _forget_if_gone(self, item: Item) -> None:
        chunk = item.chunk
        if item.blob is None and item not in self._file_of and item in chunk.items:
            if item.is_state:
                del chunk.states[item.end]
            else:
                chunk.cells = None
            self.tree.prune(chunk)
