"""Which of a tier's members to evict first."""

import heapq
from collections.abc import Iterator
from typing import Generic, TypeVar

from slotwise.cache.disk import CacheFile
from slotwise.cache.tree import CacheEntry

T = TypeVar("T", CacheEntry, CacheFile)


class LruHeap(Generic[T]):
    """A set with its total size. A member's rank may rise unannounced; if it falls, add it anew."""

    def __init__(self) -> None:
        self.bytes = 0
        self._members: dict[int, T] = {}
        self._heap: list[tuple[tuple[float, int, bool], int]] = []  # `least` skips stale ones

    def __contains__(self, member: T) -> bool:
        return id(member) in self._members

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._members.values()))

    def add(self, member: T) -> None:
        if member not in self:
            self._members[id(member)] = member
            self.bytes += member.size
        heapq.heappush(self._heap, (member.rank, id(member)))
        if len(self._heap) > 2 * len(self._members) + 64:
            self._heap = sorted((each.rank, key) for key, each in self._members.items())

    def discard(self, member: T) -> None:
        if self._members.pop(id(member), None) is not None:
            self.bytes -= member.size

    def least(self) -> T | None:
        while self._heap:
            rank, key = self._heap[0]
            member = self._members.get(key)
            if member is None:
                heapq.heappop(self._heap)
            elif member.rank != rank:
                heapq.heapreplace(self._heap, (member.rank, key))
            else:
                return member
        return None
