"""Blobs on their way to the pool. Those from disk take RAM, so all loads share one allowance."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

from slotwise.cache.pool import KvSequence
from slotwise.cache.store import OffloadStore
from slotwise.cache.tasks import Task, result
from slotwise.cache.tree import Blob, CacheEntry

_SHARE = 0.25  # of the RAM budget


class Reads:
    def __init__(self, store: OffloadStore) -> None:
        self._store = store
        self._started: dict[KvSequence, dict[CacheEntry, Future[Blob]]] = {}

    @contextmanager
    def loading(self, seq: KvSequence) -> Iterator[None]:
        """What was read ahead for the sequence is let go at the end."""
        self._started[seq] = {}
        try:
            yield
        finally:
            del self._started[seq]

    def fetch(
        self, seq: KvSequence, entry: CacheEntry, following: Sequence[CacheEntry] = ()
    ) -> Task[Blob | None]:
        """An entry that was evicted meanwhile is a miss, and casts no doubt on the others."""
        own = self._started[seq]
        if entry not in own:  # whoever waits must hold nothing
            own.clear()
        while not self._start(seq, entry):
            yield False
        for each in following:
            if not self._start(seq, each):
                break
        try:
            return (yield from result(own[entry]))
        except (OSError, ValueError):
            if entry in entry.block.entries:
                raise
            return None
        finally:
            del own[entry]

    def _start(self, seq: KvSequence, entry: CacheEntry) -> bool:
        """False if other reads take too much RAM. One can always run, however large it is."""
        if entry in self._started[seq]:
            return True
        if entry.blob is None:
            taken = sum(it.size for each in self._started.values() for it in each if not it.blob)
            if taken and taken + entry.size > _SHARE * self._store.ram_budget:
                return False
            self._store.reserve(taken + entry.size)
        self._started[seq][entry] = self._store.fetch(entry)
        return True
