"""The KV tier: llama.cpp's sequence ids, each running a request or keeping an idle prefix.

llama.cpp does not say how many cells are free, so they are counted here. Sequences share only
leading cells, so each adds its length less the most that it shares with any sequence before it.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from slotwise.cache.tokens import Tokens, pack
from slotwise.cache.tree import KvBlock


@dataclass(eq=False, slots=True)
class KvSequence:
    id: int
    tokens: Tokens = field(default_factory=pack)  # may run ahead of `n_computed`
    n_computed: int = 0
    n_matched: int = 0  # tokens of its prompt that the cache had
    reach: int = 0  # about how far into the pool its cells lie
    n_offloaded: int = 0  # tokens that the RAM tier has taken or refused
    cursor: KvBlock | None = None  # the last stored block, where the search for a gap resumes
    salt: str = ""
    locked: bool = False  # by a running request
    loading: bool = False  # it has cells but no state yet, so nobody may share it
    leaving: bool = False  # it is idle, and is cleared as soon as RAM has a copy
    last_used: float = 0.0
    expected_until: float = 0.0  # by then, an agent that has gone to run a tool is likely back


class KvPool:
    def __init__(self, n_sequences: int, capacity: int, sharing: bool = True) -> None:
        """Without `sharing`, a fork counts as a copy."""
        self.capacity, self._sharing = capacity, sharing
        self.sequences = [KvSequence(id) for id in range(n_sequences)]
        self._shared = np.zeros((n_sequences, n_sequences), np.int64)  # cells, for each pair
        self._overlap = self._locked_overlap = 0

    @property
    def used(self) -> int:
        return sum([seq.n_computed for seq in self.sequences]) - self._overlap

    @property
    def active(self) -> int:
        """The cells that would remain if every idle sequence were cleared."""
        return sum([seq.n_computed for seq in self.sequences if seq.locked]) - self._locked_overlap

    def cells_of(self, sequences: Sequence[KvSequence]) -> int:
        ids = [seq.id for seq in sequences]
        overlap = np.tril(self._shared[np.ix_(ids, ids)]).max(axis=1, initial=0).sum()
        return sum(seq.n_computed for seq in sequences) - int(overlap)

    def note_reach(self) -> None:
        """New cells fill the holes first, so they lie about as high as the pool is full."""
        used = self.used
        for seq in self.sequences:
            if seq.locked:
                seq.reach = max(seq.reach, used)

    def idle(self) -> list[KvSequence]:
        """Those that could be taken: the empty ones, then the least recently used."""
        idle = (seq for seq in self.sequences if not seq.locked)
        return sorted(idle, key=lambda seq: (seq.n_computed > 0, seq.last_used))

    def expected(self) -> list[KvSequence]:
        now = time.time()
        return [seq for seq in self.sequences if seq.n_computed and seq.expected_until > now]

    def active_share(self, seq: KvSequence) -> int:
        """How many of a sequence's cells belong to running requests."""
        if seq.locked and self._sharing:
            return seq.n_computed
        shares = (int(self._shared[seq.id, it.id]) for it in self.sequences if it.locked)
        return max(shares, default=0)

    def lock(self, seq: KvSequence, tokens: Tokens, salt: str, now: float) -> None:
        seq.tokens, seq.salt, seq.n_offloaded = tokens, salt, 0
        seq.expected_until = 0.0
        seq.locked, seq.leaving, seq.cursor, seq.last_used = True, False, None, now
        self._recount()

    def unlock(self, seq: KvSequence, now: float) -> None:
        seq.tokens, seq.locked, seq.last_used = seq.tokens[: seq.n_computed], False, now
        seq.cursor = None  # all its blocks must hear of the new date
        self._recount()

    def fork(self, source: KvSequence, seq: KvSequence, length: int) -> None:
        if self._sharing:
            shared = np.minimum(self._shared[source.id], length)
            shared[source.id], shared[seq.id] = length, 0
            self._shared[seq.id] = self._shared[:, seq.id] = shared
        seq.n_computed, seq.reach = length, source.reach - (source.n_computed - length)
        self._recount()

    def truncate(self, seq: KvSequence, length: int) -> None:
        self._shared[seq.id] = self._shared[:, seq.id] = np.minimum(self._shared[seq.id], length)
        seq.n_computed, seq.reach = length, seq.reach - (seq.n_computed - length)
        self._recount()

    def clear(self, seq: KvSequence) -> None:
        self._shared[seq.id] = self._shared[:, seq.id] = 0
        seq.n_computed, seq.loading, seq.leaving, seq.cursor = 0, False, False, None
        seq.reach = 0
        self._recount()

    def _recount(self) -> None:
        earlier = np.tril(self._shared)
        locked = np.array([seq.locked for seq in self.sequences])
        self._overlap = int(earlier.max(axis=1).sum())
        self._locked_overlap = int((earlier * locked).max(axis=1)[locked].sum())
