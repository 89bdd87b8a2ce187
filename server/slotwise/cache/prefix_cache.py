"""The prefix cache over all tiers: match, acquire, load, checkpoint, release. It evicts by itself.

A sequence is copied to RAM bit by bit, while nobody waits or once it is next to be evicted. So by
the time its room is needed, clearing it usually costs nothing.
"""

import logging
import math
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Protocol

from slotwise.cache import match, thinning
from slotwise.cache.checkpoints import NEAR, Checkpoints, covered
from slotwise.cache.conversation import Conversation
from slotwise.cache.match import Match
from slotwise.cache.pool import KvPool, KvSequence
from slotwise.cache.reads import Reads
from slotwise.cache.slot_file import SlotPart
from slotwise.cache.store import OffloadStore
from slotwise.cache.tasks import Task, result
from slotwise.cache.tokens import Tokens, common
from slotwise.cache.tree import Blob, CacheEntry, KvBlock, PrefixTree, ReadBlob, states_on
from slotwise.core.image_tokens import edge
from slotwise.core.stats import Stats, Tier

log = logging.getLogger(__name__)

TOOL_SECONDS = 0.2  # most of an agent's tools take less, and swapping it out and in takes more
_NEARLY_FULL = 0.75
_READ_AHEAD = 2  # blocks, so that the disk works while the model does
_EVICTING = 0.1  # seconds of a step that may go to evictions that can wait


class KvMemory(Protocol):
    """What moves the cells and states. `backend.memory` explains the two."""

    stateful: bool

    def assign(self, seq_id: int, tokens: Tokens) -> None:
        """What the sequence holds or will hold, from which the place of each cell follows."""

    def clear(self, seq_id: int) -> None: ...
    def share(self, source: int, seq_id: int, length: int) -> None: ...
    def cells(self, seq_id: int, start: int, end: int) -> Blob: ...
    def cells_size(self, seq_id: int, start: int, end: int) -> int: ...
    def add_cells(self, seq_id: int, blob: Blob, start: int, end: int) -> None: ...
    def state(self, seq_id: int) -> Blob: ...
    def state_size(self, seq_id: int) -> int: ...
    def set_state(self, seq_id: int, blob: Blob) -> None: ...
    def is_empty(self, seq_id: int) -> bool: ...


class PrefixCache:
    def __init__(
        self, memory: KvMemory, pool: KvPool, store: OffloadStore, stride: int, thins_out: bool
    ) -> None:
        """`stride`: the most cells to copy at a time. `thins_out`: idle cells slow attention."""
        self.stateful, self.capacity = memory.stateful, pool.capacity
        self._memory, self._pool, self._store, self._stride = memory, pool, store, stride
        self._thins_out = thins_out
        self.state_size = 0  # bytes in the newest checkpoint
        self._trees = [store.tree]  # and those of mounted files
        self._reads = Reads(store)

    @property
    def is_writing(self) -> bool:
        return self._store.is_writing

    def match(self, tokens: Tokens, salt: str, most: int) -> Match:
        paths = (tree.find(tokens, salt) for tree in self._trees)
        matches = (match.find(tokens, salt, most, self._pool, it, self.stateful) for it in paths)
        return max(matches, key=lambda found: found.length)

    def available(self, found: Match) -> int:
        """The cells that a request with this match could have without taking a running one's."""
        shared = min(found.shared, self._pool.active_share(found.source)) if found.source else 0
        return self.capacity - self._pool.active + shared

    def expects(self, tokens: Tokens, salt: str) -> bool:
        """Whether this prompt is an agent that is back from a tool."""
        peers = (seq for seq in self._pool.expected() if seq.salt == salt)
        return any(2 * common(seq.tokens, tokens) > seq.n_computed for seq in peers)

    def would_displace(self, found: Match, cells: int) -> bool:
        """Whether a sequence with so many cells to come would evict an agent that is expected."""
        expected = self._pool.expected()
        if len(expected) == len(self._pool.idle()):
            return True
        kept = sum(seq.n_computed for seq in expected)
        return kept > 0 and kept + cells > self.available(found)

    def acquire(self, tokens: Tokens, salt: str, found: Match) -> KvSequence:
        """Lock a sequence with the part of the match that the pool holds. `load` adds the rest."""
        now, source, state = time.time(), found.source, None
        self._store.touch(found.path, now)
        if found.state:
            self._store.renew(found.state, now)
        if source and not source.locked and source.n_computed == found.shared:
            seq = source
        else:
            seq = next(seq for seq in self._pool.idle() if seq is not source)
            self._evict(seq)
            if source:
                self._memory.share(source.id, seq.id, found.shared)
                self._pool.fork(source, seq, found.shared)
                if self.stateful and found.state is None:
                    state = self._memory.state(source.id)
        seq.loading, seq.n_matched = bool(found.blocks or found.state), found.length
        self._memory.assign(seq.id, tokens)
        self._pool.lock(seq, tokens, salt, now)
        if self._thins_out:  # best before the first new cell is placed, if nobody else waits
            self._choose_leaving()
            alone = sum(each.locked for each in self._pool.sequences) == 1
            self._evict_leaving(math.inf if alone else _EVICTING)
        self.make_room(0)  # a fork's sliding window is a copy
        if state:
            self._memory.set_state(seq.id, state)
        return seq

    def load(self, seq: KvSequence, found: Match) -> Task[Counter[Tier]]:
        """Returns how many tokens each tier gave. What cannot be loaded is simply computed."""
        reused, complete = Counter[Tier]({"kv": seq.n_computed}), False
        try:
            with self._reads.loading(seq):
                complete = yield from self._load(seq, found, reused)
        except (OSError, ValueError) as error:
            log.warning("a cached prompt cannot be used, and is computed again: %s", error)
            # All that follows is computed now, and is better stored afresh than trusted.
            unread = [block.cells for block, end in found.blocks if end > seq.n_computed]
            for suspect in filter(None, [*unread, found.state]):
                self._store.drop(suspect)
        if self.stateful and not complete:  # cells are of no use without the state
            self._clear(seq)
            reused.clear()
        seq.loading = False
        return reused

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

    def keep_checkpoints(self, found: Match, wanted: Checkpoints) -> int:
        """Of those on a prompt's path, keep the pinned, and the nearest before each wanted one.
        Returns the position of the last that the match passes.
        """
        now, entries = time.time(), sorted(states_on(found.path), key=lambda it: it.end)
        ends = [entry.end for entry in entries]
        nearest = {bisect_right(ends, at) - 1 for at in wanted}
        for index, entry in enumerate(entries):
            entry.pinned |= any(near := covered(wanted, entry.end))
            if near or index in nearest or entry is found.state:
                self._store.renew(entry, now)
            elif not entry.pinned:
                self._store.demote(entry)
        return max((it.end for it in entries if it.last_used and it.end <= found.length), default=0)

    def release(self, seq: KvSequence, discard: bool = False, returns: bool = False) -> None:
        """`discard`: its cells may be wrong. `returns`: its client goes on after running a tool."""
        if discard:
            self._purge(seq.tokens, seq.salt)
        seq.expected_until = time.time() + TOOL_SECONDS if returns else 0.0
        if discard or seq.loading:
            self._clear(seq)
        acquired = seq.last_used
        self._pool.note_reach()
        self._pool.unlock(seq, time.time())
        if self.stateful:  # or the copy of its cells, being newer, would evict its checkpoints
            for entry in states_on(self._store.tree.find(seq.tokens, seq.salt)):
                if entry.last_used >= acquired:
                    self._store.renew(entry, seq.last_used)
        if self._thins_out:
            self._choose_leaving()

    def make_room(self, cells: int) -> bool:
        """Evict idle sequences until so many cells are free, if that can be done."""
        pool = self._pool
        if pool.used + cells <= pool.capacity:
            return True
        if pool.active + cells > pool.capacity:
            return False
        for seq in pool.idle():
            if pool.used + cells > pool.capacity:
                self._evict(seq)
        return True

    def forget(self, conversation: Conversation, kept: Sequence[Tokens] = ()) -> list[KvBlock]:
        """Drop it and its branches, but for what others share. Returns the blocks that were cut."""
        salt, needed = conversation.salt, list(kept)
        for seq in (it for it in self._pool.sequences if it.salt == salt and it.n_computed):
            is_prefix = conversation.shares(seq.tokens, salt) == seq.n_computed
            is_kept = seq.locked or any(common(it, seq.tokens) == seq.n_computed for it in kept)
            if not is_kept and (is_prefix or conversation.includes(seq.tokens, salt)):
                self._clear(seq)
            else:
                needed.append(seq.tokens)
        shortened = []
        for block, cut in self._store.tree.unshared(conversation, needed).items():
            for entry in block.entries:
                if cut == block.start or (entry.is_state and entry.end > cut):
                    self._store.drop(entry)
            if cut > block.start:
                block.tokens = block.tokens[: cut - block.start]
                shortened.append(block)
        return shortened

    def erase(self, conversation: Conversation, kept: Sequence[Tokens]) -> Task[None]:
        """Forget it, and leave no trace in the cells and files of the blocks that it shared."""
        shortened = self.forget(conversation, kept)
        for entry in [entry for block in shortened for entry in block.entries]:
            try:
                with suppress(ValueError):  # cells that llama.cpp refuses are of no use anyway
                    yield from self._rewrite(entry)
            finally:
                self._store.drop(entry)
        yield from self._store.removed()

    def write_back(self) -> bool:
        """Do a little of the copying to RAM that is due. Returns whether anything was done."""
        self._store.poll()
        if self._thins_out:
            self._pool.note_reach()
            if self._evict_leaving(_EVICTING):
                return True
        if self._store.is_writing:  # more would evict what has yet to be written
            return False
        for seq in self._due():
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
                self._evict(seq)
        self._store.stamp()
        self._store.flush(deadline)

    @contextmanager
    def mount(
        self, tokens: Tokens, salt: str, parts: Mapping[SlotPart, ReadBlob]
    ) -> Iterator[None]:
        """For a while, a saved slot's cells and last state are matched and loaded like any."""
        tree = PrefixTree("a saved slot")
        for block, end in tree.insert(tokens, salt):
            if read := parts.get(SlotPart("cells", block.start, end)):
                block.cells = CacheEntry(block, end, False, 0, 0, read=read)
            if end == len(tokens) and (read := parts.get(SlotPart("state", end, end))):
                block.states[end] = CacheEntry(block, end, True, 0, 0, read=read)
        self._trees.append(tree)
        try:
            yield
        finally:
            self._trees.remove(tree)

    def import_checkpoint(self, tokens: Tokens, salt: str, state: Blob, pinned: bool) -> None:
        if self._store.make_room(sum(map(len, state)), now := time.time()):
            self._store.put(tokens, salt, state, now, is_state=True).pinned = pinned

    def checkpoints_of(self, tokens: Tokens, salt: str) -> list[CacheEntry]:
        """In order, those before the end that are not superseded."""
        entries = sorted(states_on(self._store.tree.find(tokens, salt)), key=lambda it: it.end)
        return [entry for entry in entries if entry.last_used and entry.end < len(tokens)]

    def read(self, entry: CacheEntry) -> Task[Blob | None]:
        """None if it has been evicted, or is damaged."""
        if entry.blob is None:
            self.reserve(entry.size)
        try:
            return (yield from result(self._store.fetch(entry)))
        except (OSError, ValueError):
            self._store.drop(entry)
            return None

    def share_ram(self, shares: int) -> None:
        self._store.share_ram(shares)

    def reserve(self, size: int) -> None:
        self._store.reserve(size)

    def report(self, stats: Stats) -> None:
        stats.pool_used_tokens, stats.pool_active_tokens = self._pool.used, self._pool.active
        stats.cache_ram_bytes = self._store.ram_bytes
        stats.cache_disk_bytes = self._store.disk_bytes

    def check_integrity(self) -> None:
        """What must hold between any two steps. For tests: it walks everything."""
        assert 0 <= self._pool.active <= self._pool.used <= self.capacity
        for seq in self._pool.sequences:
            assert seq.n_computed <= len(seq.tokens) and (seq.locked or not seq.loading)
            assert seq.n_computed or self._memory.is_empty(seq.id), "cells have leaked"
        self._store.check_integrity()

    def _load(self, seq: KvSequence, found: Match, reused: Counter[Tier]) -> Task[bool]:
        for index, (block, end) in enumerate(found.blocks):
            if not (entry := block.cells) or entry.end < end:
                return False
            ahead = found.blocks[index + 1 : index + 1 + _READ_AHEAD]
            following = [it.cells for it, _ in ahead if it.cells]
            tier: Tier = "disk" if entry.blob is None else "ram"
            blob = yield from self._reads.fetch(seq, entry, following)
            if blob is None or not self.make_room(entry.end - edge(seq.tokens, block.start)):
                return False
            self._memory.add_cells(seq.id, blob, seq.n_computed, end)
            del blob  # or it would stay in RAM while the next is read
            loaded = edge(seq.tokens, end)  # a tile comes with the block in which it ends
            reused[tier] += loaded - seq.n_computed
            seq.n_computed = loaded
            yield True
        if found.state:
            state = yield from self._reads.fetch(seq, found.state)
            if state is None:
                return False
            self._memory.set_state(seq.id, state)
        return True

    def _due(self) -> list[KvSequence]:
        """Those to copy now. While others run, only those that may soon have to leave at once."""
        pool, nearly_full = self._pool, _NEARLY_FULL * self.capacity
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

    def _purge(self, tokens: Tokens, salt: str) -> None:
        """Drop all that a failed computation has read or left, whoever else shares it."""
        for seq in self._pool.idle():
            if seq.salt == salt and common(seq.tokens, tokens):
                self._clear(seq)
        path = self._store.tree.find(tokens, salt)
        for entry in [*states_on(path), *(block.cells for block, _ in path if block.cells)]:
            self._store.drop(entry)

    def _rewrite(self, entry: CacheEntry) -> Task[None]:
        """Replace an entry of a block that was cut with one that ends in time, and has no file."""
        block, blob = entry.block, (yield from self.read(entry))
        if blob and entry.end > block.end:
            blob = self._first_cells(blob, block, entry.end)
        size = sum(map(len, blob or ()))
        if blob and self._store.make_room(size, time.time()) and entry in block.entries:
            self._store.add(replace(entry, end=min(entry.end, block.end), size=size, blob=blob))

    def _first_cells(self, blob: Blob, block: KvBlock, end: int) -> Blob | None:
        """Saved cells are opaque, so they are cut by passing them through the pool."""
        seq, tokens = self._pool.idle()[0], block.prefix()
        self._evict(seq)
        if not self.make_room(end - edge(tokens, block.start)):
            return None
        self._memory.assign(seq.id, tokens)
        try:
            self._memory.add_cells(seq.id, blob, block.start, block.end)
            return self._memory.cells(seq.id, block.start, block.end)
        finally:
            self._clear(seq)

    def _clear(self, seq: KvSequence) -> None:
        self._memory.clear(seq.id)
        self._pool.clear(seq)

    def _evict(self, seq: KvSequence) -> None:
        if seq.n_computed:
            while self._offload_block(seq):
                pass
            self._checkpoint_end(seq)
            self._clear(seq)

    def _choose_leaving(self) -> None:
        chosen = thinning.in_the_way(self._pool, time.time())
        for seq in self._pool.sequences:
            seq.leaving = seq in chosen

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
                self._clear(seq)
        return bool(leaving)

    def _has_copy(self, seq: KvSequence) -> bool:
        ends = (entry.end for entry in states_on(self._store.tree.find(seq.tokens, seq.salt)))
        needs_state = self.stateful and seq.n_computed >= NEAR
        return not self._first_gap(seq) and (not needs_state or seq.n_computed in ends)

    def _checkpoint_end(self, seq: KvSequence) -> None:
        in_tile = edge(seq.tokens, seq.n_computed) < seq.n_computed
        if self.stateful and self._store.ram_budget and seq.n_computed >= NEAR and not in_tile:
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
