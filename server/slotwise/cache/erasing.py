"""Takes a conversation out of every tier, and leaves what others share with it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from slotwise.cache.conversation import Conversation
from slotwise.cache.memory import KvMemory
from slotwise.cache.offload import Offloader
from slotwise.cache.pool import KvPool
from slotwise.cache.store import OffloadStore
from slotwise.cache.tasks import Task
from slotwise.cache.tokens import Tokens, common
from slotwise.cache.tree import Blob, CacheEntry, KvBlock, states_on
from slotwise.core.image_tokens import edge


class Eraser:
    def __init__(
        self, memory: KvMemory, pool: KvPool, store: OffloadStore, offloader: Offloader
    ) -> None:
        self._memory, self._pool, self._store, self._offloader = memory, pool, store, offloader

    def forget(self, conversation: Conversation, kept: Sequence[Tokens] = ()) -> list[KvBlock]:
        """Drop it and its branches, but for what others share. Returns the blocks that were cut."""
        salt, needed = conversation.salt, list(kept)
        for seq in (it for it in self._pool.sequences if it.salt == salt and it.n_computed):
            is_prefix = conversation.shares(seq.tokens, salt) == seq.n_computed
            is_kept = seq.locked or any(common(it, seq.tokens) == seq.n_computed for it in kept)
            if not is_kept and (is_prefix or conversation.includes(seq.tokens, salt)):
                self._offloader.clear(seq)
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

    def purge(self, tokens: Tokens, salt: str) -> None:
        """Drop all that a failed computation has read or left, whoever else shares it."""
        for seq in self._pool.idle():
            if seq.salt == salt and common(seq.tokens, tokens):
                self._offloader.clear(seq)
        path = self._store.tree.find(tokens, salt)
        for entry in [*states_on(path), *(block.cells for block, _ in path if block.cells)]:
            self._store.drop(entry)

    def _rewrite(self, entry: CacheEntry) -> Task[None]:
        """Replace an entry of a block that was cut with one that ends in time, and has no file."""
        block, blob = entry.block, (yield from self._store.read(entry))
        if blob and entry.end > block.end:
            blob = self._first_cells(blob, block, entry.end)
        size = sum(map(len, blob or ()))
        if blob and self._store.make_room(size, time.time()) and entry in block.entries:
            self._store.add(replace(entry, end=min(entry.end, block.end), size=size, blob=blob))

    def _first_cells(self, blob: Blob, block: KvBlock, end: int) -> Blob | None:
        """Saved cells are opaque, so they are cut by passing them through the pool."""
        seq, tokens = self._pool.idle()[0], block.prefix()
        self._offloader.evict(seq)
        if not self._offloader.make_room(end - edge(tokens, block.start)):
            return None
        self._memory.assign(seq.id, tokens)
        try:
            self._memory.add_cells(seq.id, blob, block.start, block.end)
            return self._memory.cells(seq.id, block.start, block.end)
        finally:
            self._offloader.clear(seq)
