"""Copies sequences from the pool to RAM, and evicts them.

A sequence is copied bit by bit, while nobody waits or once it is next to be evicted. So by the time
its room is needed, clearing it usually costs nothing.
"""

import math
import time

from slotwise.cache import defrag
from slotwise.cache.checkpoints import NEAR
from slotwise.cache.memory import KvMemory
from slotwise.cache.pool import KvPool, KvSequence
from slotwise.cache.store import OffloadStore
from slotwise.cache.tasks import Task
from slotwise.cache.tree import states_on
from slotwise.core.image_tokens import edge

_NEARLY_FULL = 0.75
_EVICTING = 0.1  # seconds of a step that may go to evictions that can wait


class Offloader:
    def __init__(
        self, memory: KvMemory, pool: KvPool, store: OffloadStore, stride: int, defragments: bool
    ) -> None:
        """`stride`: the most cells to copy at a time. `defragments`: idle cells slow attention."""
        self._memory, self._pool, self._store, self._stride = memory, pool, store, stride
        self.defragments = defragments
        self.state_size = 0  # bytes in the newest checkpoint

    def make_room(self, cells: int) -> bool:
        """Evict idle sequences until so many cells are free, if that can be done."""
        pool = self._pool
        if pool.used + cells <= pool.capacity:
            return True
        if pool.active + cells > pool.capacity:
            return False
        for seq in pool.idle():
            if pool.used + cells > pool.capacity:
                self.evict(seq)
        return True

    def write_back(self) -> bool:
        """Do a little of the copying to RAM that is due. Returns whether anything was done."""
        self._store.poll()
        if self.defragments:
            self._pool.note_reach()
            if self._evict_leaving(_EVICTING):
                return True
        if self._store.is_writing:  # more would evict what has yet to be written
            return False
        for seq in self._due():
            if self._pool.active and not self._memory.has_buffers():  # streams would wait for them
                return False
            if self._offload_block(seq):
                return True
            seq.n_offloaded = seq.n_computed
        return False

    def save_slowly(self) -> Task[None]:
        """Put everything on disk, the newest first, one entry at a time."""
        for seq in self._pool.idle():
            self._checkpoint_end(seq)
            yield True
        self._store.stamp()
        while self._store.write_newest():
            yield True

    def save_all(self, deadline: float) -> None:
        """Put everything on disk, the newest first, until time.monotonic() reaches the deadline."""
        for seq in reversed(self._pool.idle()):
            while self._store.wait(deadline) and self._offload_block(seq):
                pass
            if self._store.wait(deadline):
                self.evict(seq)
        self._store.stamp()
        self._store.flush(deadline)

    def checkpoint(self, seq: KvSequence, pinned: bool, used: float) -> None:
        tokens = seq.tokens[: seq.n_computed]
        path = self._store.tree.find(tokens, seq.salt)
        self._store.touch(path, used)
        if entry := next((it for it in states_on(path) if it.end == len(tokens)), None):
            entry.pinned |= pinned
            self._store.renew(entry, max(used, entry.last_used))
        elif self._store.make_room(self._memory.state_size(seq.id), used):
            state = self._memory.state(seq.id)
            entry = self._store.put(tokens, seq.salt, state, used, is_state=True)
            entry.pinned, self.state_size = pinned, entry.size

    def clear(self, seq: KvSequence) -> None:
        self._memory.clear(seq.id)
        self._pool.clear(seq)

    def evict(self, seq: KvSequence) -> None:
        if seq.n_computed:
            self._copy_out(seq)
            self.clear(seq)

    def evict_after(self, seq: KvSequence, length: int) -> None:
        self._copy_out(seq)
        self._memory.truncate(seq.id, length)
        self._pool.truncate(seq, length)

    def choose_leaving(self) -> None:
        chosen = defrag.in_the_way(self._pool, time.time())
        for seq in self._pool.sequences:
            seq.leaving = seq in chosen

    def defragment(self) -> None:
        """Before a sequence places its first new cell. Time is limited only if others run."""
        self.choose_leaving()
        alone = sum(each.locked for each in self._pool.sequences) == 1
        self._evict_leaving(math.inf if alone else _EVICTING)

    def _copy_out(self, seq: KvSequence) -> None:
        while self._offload_block(seq):
            pass
        self._checkpoint_end(seq)

    def _evict_leaving(self, seconds: float) -> bool:
        """Nothing needs their room, so one whose copy was refused or displaced simply stays."""
        leaving = [seq for seq in self._pool.sequences if seq.leaving]
        deadline = time.perf_counter() + seconds
        for seq in leaving:
            while self._offload_block(seq):
                if time.perf_counter() >= deadline:
                    return True
            self._checkpoint_end(seq)
        for seq in leaving:
            seq.leaving = False
            if self._has_copy(seq):
                self.clear(seq)
        return bool(leaving)

    def _due(self) -> list[KvSequence]:
        """Those to copy now. While others run, only those that may soon have to leave at once."""
        pool = self._pool
        nearly_full = _NEARLY_FULL * pool.capacity
        idle, active = pool.idle(), pool.active
        if active and pool.used < nearly_full:  # only the want of a sequence id can evict one
            idle = idle[:1]
        due = [seq for seq in idle if seq.n_computed > seq.n_offloaded]
        due = [seq for seq in due if seq not in pool.expected()]
        for seq in pool.sequences if active > nearly_full else ():  # they may be preempted
            growing = seq.locked and not seq.loading and seq.n_computed < active
            if growing and seq.n_computed - seq.n_offloaded >= self._stride:
                due.append(seq)
        return due

    def _has_copy(self, seq: KvSequence) -> bool:
        ends = (entry.end for entry in states_on(self._store.tree.find(seq.tokens, seq.salt)))
        needs_state = self._memory.stateful and seq.n_computed >= NEAR
        return not self._first_gap(seq) and (not needs_state or seq.n_computed in ends)

    def _checkpoint_end(self, seq: KvSequence) -> None:
        in_tile = edge(seq.tokens, seq.n_computed) < seq.n_computed
        if (
            self._memory.stateful
            and self._store.ram_budget
            and seq.n_computed >= NEAR
            and not in_tile
        ):
            self.checkpoint(seq, False, seq.last_used)

    def _offload_block(self, seq: KvSequence) -> bool:
        """Copy the first block that the store lacks. False if none is left or none fits."""
        if not (self._store.ram_budget and (gap := self._first_gap(seq))):
            return False
        start, end = gap
        if not self._store.make_room(self._memory.cells_size(seq.id, start, end), seq.last_used):
            return False
        if self._first_gap(seq) == gap:  # making room may have pruned the path
            tokens, blob = seq.tokens[:end], self._memory.cells(seq.id, start, end)
            self._store.put(tokens, seq.salt, blob, seq.last_used, is_state=False, after=seq.cursor)
        return self._first_gap(seq) != gap

    def _first_gap(self, seq: KvSequence) -> tuple[int, int] | None:
        """Blocks are evicted from the end, so those before a stored cursor are stored too."""
        if seq.cursor and not seq.cursor.cells:
            seq.cursor = None
        start = seq.cursor.end if seq.cursor else 0
        path = self._store.tree.find(seq.tokens[: seq.n_computed], seq.salt, seq.cursor)
        self._store.touch(path, seq.last_used)
        for block, end in path:
            if block.cells is None or block.cells.end < end:
                return block.start, end
            if end == block.end:
                seq.cursor = block
            start = end
        end = min(start + self._stride, seq.n_computed)
        return (start, end) if end - start >= (self._stride if seq.locked else 1) else None
