"""The files of a cache folder, which all models that use it share fairly.

Room is taken from the model that holds the most, so a busy one cannot push out another's prompts.
That protection lapses for files that have not been used for a day.
"""

import time
from collections import defaultdict
from collections.abc import Iterator

from slotwise.cache.disk import CacheFile
from slotwise.cache.lru import LruHeap

_PROTECTED_SECONDS = 24 * 3600


class DiskShares:
    def __init__(self) -> None:
        self._shares = defaultdict[str, LruHeap[CacheFile]](LruHeap)  # by identity

    @property
    def bytes(self) -> int:
        return sum(share.bytes for share in self._shares.values())

    def __iter__(self) -> Iterator[CacheFile]:
        return iter([file for share in self._shares.values() for file in share])

    def add(self, file: CacheFile) -> None:
        self._shares[file.identity].add(file)

    def discard(self, file: CacheFile) -> None:
        self._shares[file.identity].discard(file)

    def oldest(self) -> CacheFile | None:
        files = filter(None, (share.least() for share in self._shares.values()))
        return min(files, key=lambda file: file.rank, default=None)

    def victim(self, newcomer: CacheFile | None) -> CacheFile | None:
        """The file to make way. None if the newcomer would displace a better one of its own."""

        def held(identity: str) -> int:
            added = newcomer.size if newcomer and newcomer.identity == identity else 0
            return self._shares[identity].bytes + added

        file = self.oldest()
        if file and file.rank[0] > time.time() - _PROTECTED_SECONDS:
            holders = (identity for identity, share in self._shares.items() if share.bytes)
            file = self._shares[max(holders, key=held)].least()
        if file and newcomer and file.identity == newcomer.identity and file.rank >= newcomer.rank:
            return None
        return file
