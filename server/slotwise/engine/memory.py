"""The main context's memory and a drafter's, moved as one, so a cache hit serves both.

Ranges are given in cells. The model gets them as positions. A drafter reads each cell of an image
as a blank token, so it counts in cells too.
"""

from slotwise.backend import buffers
from slotwise.backend.memory import Memory
from slotwise.cache.tokens import Tokens
from slotwise.cache.tree import Blob
from slotwise.core.image_tokens import Positions
from slotwise.decoding.draft_model import ContextDrafter


class JointMemory:
    def __init__(self, main: Memory, drafter: ContextDrafter | None) -> None:
        self.main = main
        self._drafter = drafter
        self._positions: dict[int, Positions] = {}
        self._all = [main, drafter.memory] if drafter and drafter.memory else [main]
        self.stateful = any(memory.stateful for memory in self._all)
        self.windowed = any(memory.windowed for memory in self._all)
        self.swa_cache_too_small = any(memory.swa_cache_too_small for memory in self._all)

    def assign(self, seq_id: int, tokens: Tokens) -> None:
        self._positions[seq_id] = Positions(tokens)

    def clear(self, seq_id: int) -> None:
        if self._drafter:
            self._drafter.restart(seq_id)
        for memory in self._all:
            memory.clear(seq_id)

    def share(self, source: int, seq_id: int, length: int) -> None:
        for memory, *span in self._spans(source, 0, length):
            memory.share(source, seq_id, *span)

    def truncate(self, seq_id: int, length: int) -> None:
        for memory, _, end in self._spans(seq_id, 0, length):
            memory.truncate(seq_id, end)
        if self._drafter:
            self._drafter.restart(seq_id)

    def cells(self, seq_id: int, start: int, end: int) -> Blob:
        return tuple(it.cells(seq_id, *span) for it, *span in self._spans(seq_id, start, end))

    def cells_size(self, seq_id: int, start: int, end: int) -> int:
        return sum(it.cells_size(seq_id, *span) for it, *span in self._spans(seq_id, start, end))

    def add_cells(self, seq_id: int, blob: Blob, start: int, end: int) -> None:
        for (memory, *span), part in zip(self._spans(seq_id, start, end), blob, strict=True):
            memory.add_cells(seq_id, part, *span)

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

    def has_buffers(self) -> bool:
        return buffers.are_ready()

    def is_empty(self, seq_id: int) -> bool:
        return all(memory.is_empty(seq_id) for memory in self._current(seq_id))

    def _spans(self, seq_id: int, start: int, end: int) -> list[tuple[Memory, int, int]]:
        """Each memory, with the range as it counts."""
        positions, (main, *drafts) = self._positions[seq_id], self._current(seq_id)
        spans = [(it, positions.edge(start), positions.edge(end)) for it in drafts]
        return [(main, positions.at(start), positions.at(end)), *spans]

    def _current(self, seq_id: int) -> list[Memory]:
        if self._drafter:
            self._drafter.catch_up(seq_id)
        return self._all
