"""The prefix cache over all tiers: match, acquire, load, checkpoint, release.

It evicts by itself, through `offload`.
"""

import logging
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from slotwise.cache import match
from slotwise.cache.checkpoints import Checkpoints, covered
from slotwise.cache.conversation import Conversation
from slotwise.cache.erasing import Eraser
from slotwise.cache.match import Match
from slotwise.cache.memory import KvMemory
from slotwise.cache.offload import Offloader
from slotwise.cache.pool import KvPool, KvSequence
from slotwise.cache.reads import Reads
from slotwise.cache.slot_file import SlotPart
from slotwise.cache.store import OffloadStore
from slotwise.cache.tasks import Task, result
from slotwise.cache.tokens import Tokens, common
from slotwise.cache.tree import Blob, CacheEntry, PrefixTree, ReadBlob, states_on
from slotwise.core.image_tokens import edge
from slotwise.core.stats import Stats, Tier

log = logging.getLogger(__name__)

TOOL_SECONDS = 0.2  # most of an agent's tools take less, and swapping it out and in takes more
_READ_AHEAD = 2  # blocks, so that the disk works while the model does


class PrefixCache:
    def __init__(
        self, memory: KvMemory, pool: KvPool, store: OffloadStore, stride: int, defragments: bool
    ) -> None:
        self.stateful, self.capacity = memory.stateful, pool.capacity
        self._memory, self._pool, self._store = memory, pool, store
        self._offloader = Offloader(memory, pool, store, stride, defragments)
        self._eraser = Eraser(memory, pool, store, self._offloader)
        self._trees = [store.tree]  # and those of mounted files
        self._reads = Reads(store)

    @property
    def is_writing(self) -> bool:
        return self._store.is_writing

    @property
    def state_size(self) -> int:
        return self._offloader.state_size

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
        if len(expected) == len(self._pool.idle()):  # it needs one of their sequence ids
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
        elif (seq := self._pool.idle()[0]) is source:  # a fork would evict a more recent one
            self._offloader.evict_after(seq, found.shared)
        else:
            self._offloader.evict(seq)
            if source:
                self._memory.share(source.id, seq.id, found.shared)
                self._pool.fork(source, seq, found.shared)
                if self.stateful and found.state is None:
                    state = self._memory.state(source.id)
        seq.loading, seq.n_matched = bool(found.blocks or found.state), found.length
        self._memory.assign(seq.id, tokens)
        self._pool.lock(seq, tokens, salt, now)
        if self._offloader.defragments:
            self._offloader.defragment()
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
            self._offloader.clear(seq)
            reused.clear()
        seq.loading = False
        return reused

    def checkpoint(self, seq: KvSequence, pinned: bool, used: float) -> None:
        self._offloader.checkpoint(seq, pinned, used)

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
        kept = (it.end for it in entries if not it.is_superseded and it.end <= found.length)
        return max(kept, default=0)

    def release(self, seq: KvSequence, discard: bool = False, returns: bool = False) -> None:
        """`discard`: its cells may be wrong. `returns`: its client goes on after running a tool."""
        if discard:
            self._eraser.purge(seq.tokens, seq.salt)
        seq.expected_until = time.time() + TOOL_SECONDS if returns else 0.0
        if discard or seq.loading:
            self._offloader.clear(seq)
        acquired = seq.last_used
        self._pool.note_reach()
        self._pool.unlock(seq, time.time())
        # Its cells will be stored with this time. Older checkpoints would be evicted for them.
        if self.stateful:
            for entry in states_on(self._store.tree.find(seq.tokens, seq.salt)):
                if entry.last_used >= acquired:
                    self._store.renew(entry, seq.last_used)
        if self._offloader.defragments:
            self._offloader.choose_leaving()

    def make_room(self, cells: int) -> bool:
        return self._offloader.make_room(cells)

    def forget(self, conversation: Conversation) -> None:
        self._eraser.forget(conversation)

    def erase(self, conversation: Conversation, kept: Sequence[Tokens]) -> Task[None]:
        return self._eraser.erase(conversation, kept)

    def write_back(self) -> bool:
        return self._offloader.write_back()

    def save_slowly(self) -> Task[None]:
        return self._offloader.save_slowly()

    def save_all(self, deadline: float) -> None:
        self._offloader.save_all(deadline)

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

    def import_checkpoint(
        self, seq: KvSequence, position: int, pinned: bool, read: ReadBlob
    ) -> Task[None]:
        """From a saved slot. One that cannot be read is left out, since it only saves work."""
        self._store.reserve(self._memory.state_size(seq.id))
        with suppress(OSError, ValueError):
            state = yield from result(read())
            if self._store.make_room(sum(map(len, state)), now := time.time()):
                entry = self._store.put(seq.tokens[:position], seq.salt, state, now, is_state=True)
                entry.pinned = pinned

    def checkpoints_of(self, tokens: Tokens, salt: str) -> Checkpoints:
        """In order, those before the end that are not superseded."""
        entries = sorted(states_on(self._store.tree.find(tokens, salt)), key=lambda it: it.end)
        return {e.end: e.pinned for e in entries if not e.is_superseded and e.end < len(tokens)}

    def export(self, seq: KvSequence, part: SlotPart) -> Task[Blob | None]:
        """For a saved slot. None for a checkpoint that has been evicted."""
        if part.kind == "cells":
            self._store.reserve(self._memory.cells_size(seq.id, part.start, part.end))
            return self._memory.cells(seq.id, part.start, part.end)
        if part.end == seq.n_computed:
            self._store.reserve(self._memory.state_size(seq.id))
            return self._memory.state(seq.id)
        for entry in states_on(self._store.tree.find(seq.tokens, seq.salt)):
            if entry.end == part.end:
                return (yield from self._store.read(entry))
        return None

    def share_ram(self, shares: int) -> None:
        self._store.share_ram(shares)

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
