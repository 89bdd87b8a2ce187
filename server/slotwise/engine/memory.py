"""The main context's memory and a drafter's, moved as one, so a cache hit serves both."""

from slotwise.backend.memory import Memory
from slotwise.cache.tree import Blob
from slotwise.decoding.draft_model import ModelDrafter


class JointMemory:
    def __init__(self, main: Memory, drafter: ModelDrafter | None) -> None:
        self.main = main
        self._drafter = drafter
        self._all = [main, drafter.memory] if drafter else [main]
        self.stateful = any(memory.stateful for memory in self._all)
        self.windowed = any(memory.windowed for memory in self._all)
        self.swa_cache_too_small = any(memory.swa_cache_too_small for memory in self._all)

    def clear(self, seq_id: int) -> None:
        if self._drafter:
            self._drafter.restart(seq_id)
        for memory in self._all:
            memory.clear(seq_id)

    def share(self, source: int, seq_id: int, length: int) -> None:
        for memory in self._current(source):
            memory.share(source, seq_id, 0, length)

    def cells(self, seq_id: int, start: int, end: int) -> Blob:
        return tuple(memory.cells(seq_id, start, end) for memory in self._current(seq_id))

    def cells_size(self, seq_id: int, start: int, end: int) -> int:
        return sum(memory.cells_size(seq_id, start, end) for memory in self._current(seq_id))

    def add_cells(self, seq_id: int, blob: Blob, start: int, end: int) -> None:
        for memory, part in zip(self._current(seq_id), blob, strict=True):
            memory.add_cells(seq_id, part, start, end)

    def state(self, seq_id: int) -> Blob:
        states = [memory.state(seq_id) for memory in self._current(seq_id)]
        return (*states, self._drafter.carried(seq_id)) if self._drafter else tuple(states)

    def state_size(self, seq_id: int) -> int:
        carried = len(self._drafter.carried(seq_id)) if self._drafter else 0
        return carried + sum(memory.state_size(seq_id) for memory in self._current(seq_id))

    def set_state(self, seq_id: int, blob: Blob) -> None:
        for memory, part in zip(self._all, blob, strict=False):
            memory.set_state(seq_id, part)
        if self._drafter:
            self._drafter.restart(seq_id, blob[-1])

    def is_empty(self, seq_id: int) -> bool:
        return all(memory.is_empty(seq_id) for memory in self._current(seq_id))

    def _current(self, seq_id: int) -> list[Memory]:
        if self._drafter:
            self._drafter.catch_up(seq_id)
        return self._all
