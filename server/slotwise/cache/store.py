"""The RAM and disk tiers: what to keep in each, and when to write.

The oldest quarter of a full RAM tier is written ahead of its eviction, so the disk is waited for
only when it falls behind. An entry can only ever displace those that rank below it.
"""

import logging
import math
import time
from collections import deque
from concurrent.futures import Future, wait

from slotwise.cache.disk import EXPIRY, CacheFile, Disk
from slotwise.cache.lru import LruHeap
from slotwise.cache.shares import DiskShares
from slotwise.cache.tasks import Task, result
from slotwise.cache.tokens import Tokens
from slotwise.cache.tree import Blob, CacheEntry, KvBlock, PrefixTree, TreePath

log = logging.getLogger(__name__)

IN_TRANSIT = 256 * 2**20  # bytes on their way to disk, when there is no RAM tier
_SUPERSEDED = 512 * 2**20  # bytes; beyond that, their pages are better used for new checkpoints
_LONGEST_WAIT = 2  # seconds; it stalls the streams, but so would computing a lost prompt again
_RETRY = 60  # seconds without writing, after a write has failed
_SURVEY = 1  # seconds for which writes trust what is known of other workers' files


class OffloadStore:
    def __init__(self, tree: PrefixTree, ram: float, disk: Disk | None, disk_bytes: int) -> None:
        self.tree = tree
        self._keeps_ram, self._all_ram = ram > 0, ram
        self.ram_budget = ram or (IN_TRANSIT if disk else 0)
        self._disk, self._disk_budget = disk, disk_bytes
        self._ram: LruHeap[CacheEntry] = LruHeap()  # without those being written
        self._unwritten: LruHeap[CacheEntry] = LruHeap()
        self._superseded: dict[CacheEntry, None] = {}  # in RAM, the oldest first
        self._writing: deque[tuple[CacheEntry, Future[None]]] = deque()
        self._writing_bytes = 0
        self._files = DiskShares()
        self._file_of: dict[CacheEntry, CacheFile] = {}
        self._failed_at = self._paid_off_at = self._surveyed_at = -math.inf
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

    def share_ram(self, shares: int) -> None:
        """Keep to one of so many equal parts of the RAM budget. The excess goes to disk."""
        if self._keeps_ram:
            self.ram_budget = self._all_ram / shares
            self.make_room(0, math.inf)

    def make_room(self, size: int, used: float) -> bool:
        """Ask before making a blob, so that memory never exceeds the budget."""
        self.poll()
        if size > self.ram_budget:
            return False
        while self.ram_bytes + size > self.ram_budget:
            entry = self._ram.least()
            if entry and entry in self._file_of:
                self._unload(entry)
            elif (not entry or entry in self._unwritten) and self._wait_for_disk(entry):
                continue
            elif entry and entry.last_used < used:
                self._unload(entry)
            else:
                return False
        return True

    def reserve(self, size: int) -> None:
        """Free RAM for a blob that only passes through, as far as the disk can take the rest."""
        self.make_room(size, used=1.0)  # only superseded checkpoints are older

    def put(
        self,
        tokens: Tokens,
        salt: str,
        blob: Blob,
        used: float,
        *,
        is_state: bool,
        after: KvBlock | None = None,
    ) -> CacheEntry:
        """Keep the state at the end of these tokens, or the cells of their last block."""
        block, end = self.tree.insert(tokens, salt, after)[-1]
        return self.add(CacheEntry(block, end, is_state, sum(map(len, blob)), used, blob))

    def add(self, entry: CacheEntry) -> CacheEntry:
        """Keep an entry in RAM, in place of the one that its block had there."""
        block = entry.block
        if entry.is_state:
            replaced, block.states[entry.end] = block.states.get(entry.end), entry
        else:
            replaced, block.cells = block.cells, entry
        if replaced:
            self.drop(replaced)
        self._ram.add(entry)
        if self._disk:
            self._unwritten.add(entry)
            self.poll()
        return entry

    def fetch(self, entry: CacheEntry) -> Future[Blob]:
        if entry.read:
            return entry.read()
        if entry.blob is None and self._disk and entry in self._file_of:
            return self._disk.read(self._file_of[entry])
        future: Future[Blob] = Future()
        if entry.blob is None:
            future.set_exception(ValueError("it has just been evicted"))
        else:
            future.set_result(entry.blob)
        return future

    def read(self, entry: CacheEntry) -> Task[Blob | None]:
        """None if it has been evicted, or is damaged."""
        if entry.blob is None:
            self.reserve(entry.size)
        try:
            return (yield from result(self.fetch(entry)))
        except (OSError, ValueError):
            self.drop(entry)
            return None

    def touch(self, path: TreePath, used: float) -> None:
        for block, _ in path:
            if block.cells:
                block.cells.last_used = max(block.cells.last_used, used)

    def demote(self, entry: CacheEntry) -> None:
        """Make it the first to go, and not worth writing."""
        entry.last_used = 0.0
        self._unwritten.discard(entry)
        if file := self._file_of.get(entry):
            self._files.add(file)
        if entry in self._ram:
            self._ram.add(entry)
            self._superseded[entry] = None
        while len(self._superseded) * entry.size > _SUPERSEDED:
            self._unload(next(iter(self._superseded)))

    def renew(self, entry: CacheEntry, used: float) -> None:
        entry.last_used = used
        self._superseded.pop(entry, None)
        if self._disk and entry in self._ram and entry not in self._file_of:
            self._unwritten.add(entry)

    def drop(self, entry: CacheEntry) -> None:
        if file := self._file_of.get(entry):
            self._unfile(file)
        self._unload(entry)

    def poll(self) -> None:
        """Note the writes that have ended, and start those that eviction will soon need."""
        while self._writing and self._writing[0][1].done():
            self._written(*self._writing.popleft())
        most = 0.75 * self.ram_budget if self._keeps_ram else 0
        while self._unwritten.bytes > most and (entry := self._unwritten.least()):
            self._write(entry)

    def stamp(self) -> None:
        """Date each file by its last use in any tier, which is all that a restart knows of it."""
        for entry, file in self._file_of.items():
            if self._disk and entry.last_used > file.modified:
                self._disk.stamp(file, entry.last_used)

    def write_newest(self) -> bool:
        """Start writing one more entry, unless none is left."""
        self._make_disk_room()
        entry = max(self._unwritten, key=lambda entry: entry.rank, default=None)
        if entry:
            self._write(entry)
        return entry is not None

    def flush(self, deadline: float) -> None:
        """Write the newest first, until time.monotonic() reaches the deadline."""
        for entry in sorted(self._unwritten, key=lambda entry: entry.rank, reverse=True):
            if not self.wait(deadline):
                return
            if entry in self._unwritten:
                self._write(entry)
        self.wait(deadline)

    def wait(self, deadline: float) -> bool:
        wait([future for _, future in self._writing], deadline - time.monotonic())
        self.poll()
        return time.monotonic() < deadline

    def removed(self) -> Task[None]:
        """Until the files of all that was dropped are gone."""
        if self._disk:
            yield from result(self._disk.barrier())

    def check_integrity(self) -> None:
        writing = {entry for entry, _ in self._writing}
        entries = {entry for block in self.tree.blocks() for entry in block.entries}
        assert all(block.entries or block.children for block in self.tree.blocks())
        assert entries == {it for it in entries if it.blob is not None} | self._file_of.keys()
        assert set(self._ram) == {it for it in entries if it.blob is not None} - writing
        assert set(self._unwritten) <= set(self._ram)
        assert self._ram.bytes == sum(entry.size for entry in self._ram)
        assert self.ram_bytes <= self.ram_budget and self.disk_bytes <= self._disk_budget

    def close(self) -> None:
        if self._disk:
            self._disk.close()

    def _wait_for_disk(self, next_up: CacheEntry | None) -> bool:
        """Get one write further. Each second of waiting is paid off by one without."""
        started = time.monotonic()
        patience = _LONGEST_WAIT - max(0, self._paid_off_at - started)
        if patience <= 0.001 or not (self._writing or next_up):
            return False
        if self._writing:
            wait([self._writing[0][1]], patience)
            self._paid_off_at = max(self._paid_off_at, started) + 2 * (time.monotonic() - started)
            self.poll()
        elif next_up:
            self._write(next_up)
        return True

    def _write(self, entry: CacheEntry) -> None:
        assert self._disk is not None and entry.blob is not None
        self._unwritten.discard(entry)
        self._survey(self._disk)
        file = self._disk.file(entry)
        if time.monotonic() - self._failed_at > _RETRY and self._make_disk_room(file):
            self._file(file)
            self._ram.discard(entry)
            self._writing.append((entry, self._disk.write(file, entry, entry.blob)))
            self._writing_bytes += entry.size
        elif not self._keeps_ram:
            self._unload(entry)

    def _written(self, entry: CacheEntry, future: Future[None]) -> None:
        self._writing_bytes -= entry.size
        if (error := future.exception()) and (file := self._file_of.get(entry)):
            self._unfile(file)
            if self._failed_at == -math.inf:
                log.warning("cannot write the prompt cache in %s: %s", file.path.parent, error)
            self._failed_at = time.monotonic()
        if entry.blob is not None and self._keeps_ram:
            self._ram.add(entry)
        else:
            self._unload(entry)

    def _make_disk_room(self, newcomer: CacheFile | None = None) -> bool:
        size = newcomer.size if newcomer else 0
        if size > self._disk_budget:
            return False
        while (file := self._files.oldest()) and file.rank[0] <= time.time() - EXPIRY:
            self._unfile(file)
        while self._files.bytes + size > self._disk_budget:
            if not (file := self._files.victim(newcomer)):
                return False
            self._unfile(file)
        return True

    def _survey(self, disk: Disk) -> None:
        """Catch up with the files that other workers have written, used or evicted."""
        if time.monotonic() - self._surveyed_at < _SURVEY:
            return
        unfinished = {entry for entry, _ in self._writing}
        known = [file for file in self._files if file.entry not in unfinished]
        added, gone = disk.survey(known, {file.path for file in self._files})
        for file in gone:
            self._unfile(file)
            if file.entry and file.entry in self._ram and not file.entry.is_superseded:
                self._unwritten.add(file.entry)
        for file in added:
            self._file(file)
        self._surveyed_at = time.monotonic()

    def _file(self, file: CacheFile) -> None:
        self._files.add(file)
        if file.entry:
            self._file_of[file.entry] = file

    def _unfile(self, file: CacheFile) -> None:
        assert self._disk is not None
        self._files.discard(file)
        self._disk.remove(file)
        if file.entry:
            del self._file_of[file.entry]
            self._forget_if_gone(file.entry)

    def _unload(self, entry: CacheEntry) -> None:
        self._ram.discard(entry)
        self._unwritten.discard(entry)
        self._superseded.pop(entry, None)
        entry.blob = None
        self._forget_if_gone(entry)

    def _forget_if_gone(self, entry: CacheEntry) -> None:
        block = entry.block
        if entry.blob is None and entry not in self._file_of and entry in block.entries:
            if entry.is_state:
                del block.states[entry.end]
            else:
                block.cells = None
            self.tree.prune(block)
