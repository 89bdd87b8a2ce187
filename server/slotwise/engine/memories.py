"""The main context's memory and its follower's, moved as one, so a cache hit serves both."""

from slotwise.backend.memory import Memory
from slotwise.cache.tree import Blob
from slotwise.decoding.follower import Follower


class Memories:
    def __init__(self, main: Memory, follower: Follower | None) -> None:
        self.main = main
        self._follower = follower
        self._all = [main, follower.memory] if follower else [main]
        self.stateful = any(memory.stateful for memory in self._all)
        self.windowed = any(memory.windowed for memory in self._all)
        self.cramped = any(memory.cramped for memory in self._all)

    def clear(self, lane: int) -> None:
        if self._follower:
            self._follower.restart(lane)
        for memory in self._all:
            memory.clear(lane)

    def share(self, source: int, lane: int, length: int) -> None:
        for memory in self._current(source):
            memory.share(source, lane, 0, length)

    def cells(self, lane: int, start: int, end: int) -> Blob:
        return tuple(memory.cells(lane, start, end) for memory in self._current(lane))

    def cells_size(self, lane: int, start: int, end: int) -> int:
        return sum(memory.cells_size(lane, start, end) for memory in self._current(lane))

    def add_cells(self, lane: int, blob: Blob, start: int, end: int) -> None:
        for memory, part in zip(self._current(lane), blob, strict=True):
            memory.add_cells(lane, part, start, end)

    def state(self, lane: int) -> Blob:
        states = [memory.state(lane) for memory in self._current(lane)]
        return (*states, self._follower.carried(lane)) if self._follower else tuple(states)

    def state_size(self, lane: int) -> int:
        carried = len(self._follower.carried(lane)) if self._follower else 0
        return carried + sum(memory.state_size(lane) for memory in self._current(lane))

    def set_state(self, lane: int, blob: Blob) -> None:
        for memory, part in zip(self._all, blob, strict=False):
            memory.set_state(lane, part)
        if self._follower:
            self._follower.restart(lane, blob[-1])

    def is_empty(self, lane: int) -> bool:
        return all(memory.is_empty(lane) for memory in self._current(lane))

    def _current(self, lane: int) -> list[Memory]:
        if self._follower:
            self._follower.catch_up(lane)
        return self._all
