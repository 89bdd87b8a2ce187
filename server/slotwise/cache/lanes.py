"""The KV tier. A lane is one of llama.cpp's sequence ids, running a request or keeping a prefix.

llama.cpp does not say how many cells are free, so they are counted here. Lanes share only leading
cells, so each lane adds its length less the most that it shares with any lane before it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from slotwise.cache.tokens import Tokens, pack


@dataclass(eq=False, slots=True)
class Lane:
    id: int
    tokens: Tokens = field(default_factory=pack)  # may run ahead of `length`
    length: int = 0  # tokens computed
    salt: str = ""
    busy: bool = False
    whole: bool = True  # false while it is being filled, when it has cells but no state
    used: float = 0.0
    offered: int = 0  # tokens that the RAM tier has taken or refused


class Lanes:
    def __init__(self, count: int, cells: int, sharing: bool = True) -> None:
        """Without `sharing`, a fork counts as a copy."""
        self.cells, self._sharing = cells, sharing
        self._lanes = [Lane(id) for id in range(count)]
        self._shared = np.zeros((count, count), np.int64)
        self._overlap = self._busy_overlap = 0

    def __iter__(self) -> Iterator[Lane]:
        return iter(self._lanes)

    @property
    def used(self) -> int:
        return sum([lane.length for lane in self._lanes]) - self._overlap

    @property
    def active(self) -> int:
        """The cells that would remain if every idle lane were cleared."""
        return sum([lane.length for lane in self._lanes if lane.busy]) - self._busy_overlap

    def idle(self) -> list[Lane]:
        """Those that could be taken: the empty ones, then the longest unused."""
        lanes = (lane for lane in self._lanes if not lane.busy)
        return sorted(lanes, key=lambda lane: (lane.length > 0, lane.used))

    def active_share(self, lane: Lane) -> int:
        """How many of a lane's cells belong to running requests."""
        if lane.busy and self._sharing:
            return lane.length
        return max((int(self._shared[lane.id, it.id]) for it in self if it.busy), default=0)

    def occupy(self, lane: Lane, tokens: Tokens, salt: str, now: float) -> None:
        lane.tokens, lane.salt, lane.busy, lane.used, lane.offered = tokens, salt, True, now, 0
        self._recount()

    def release(self, lane: Lane, now: float) -> None:
        lane.tokens, lane.busy, lane.used = lane.tokens[: lane.length], False, now
        self._recount()

    def fork(self, source: Lane, lane: Lane, length: int) -> None:
        shared = np.minimum(self._shared[source.id], length)
        shared[source.id], shared[lane.id] = length, 0
        self._shared[lane.id] = self._shared[:, lane.id] = shared * self._sharing
        lane.length = length
        self._recount()

    def clear(self, lane: Lane) -> None:
        self._shared[lane.id] = self._shared[:, lane.id] = 0
        lane.length, lane.whole = 0, True
        self._recount()

    def _recount(self) -> None:
        earlier = np.tril(self._shared)
        busy = np.array([lane.busy for lane in self._lanes])
        self._overlap = int(earlier.max(axis=1).sum())
        self._busy_overlap = int((earlier * busy).max(axis=1)[busy].sum())
