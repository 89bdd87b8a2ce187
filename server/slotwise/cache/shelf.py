"""A set of items with their total size, which can name its least valuable one."""

import heapq
from collections.abc import Iterator
from typing import Any, Generic, Protocol, TypeVar


class Ranked(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def rank(self) -> Any: ...


T = TypeVar("T", bound=Ranked)


class Shelf(Generic[T]):
    """An item's rank may rise unannounced. After lowering it, add the item again."""

    def __init__(self) -> None:
        self.bytes = 0
        self._items: dict[int, T] = {}
        self._heap: list[tuple[Any, int]] = []  # holds stale entries, which `least` skips

    def __contains__(self, item: T) -> bool:
        return id(item) in self._items

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._items.values()))

    def add(self, item: T) -> None:
        if item not in self:
            self._items[id(item)] = item
            self.bytes += item.size
        heapq.heappush(self._heap, (item.rank, id(item)))
        if len(self._heap) > 2 * len(self._items) + 64:
            self._heap = sorted((each.rank, key) for key, each in self._items.items())

    def discard(self, item: T) -> None:
        if self._items.pop(id(item), None) is not None:
            self.bytes -= item.size

    def least(self) -> T | None:
        while self._heap:
            rank, key = self._heap[0]
            item = self._items.get(key)
            if item is None:
                heapq.heappop(self._heap)
            elif item.rank != rank:
                heapq.heapreplace(self._heap, (item.rank, key))
            else:
                return item
        return None
