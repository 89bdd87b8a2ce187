"""What a context remembers of each sequence, in two parts that are moved separately.

Cells are attention's keys and values, one for each token: any range can be shared or copied.
The state is whatever exists only for a sequence's newest position, that is, recurrent layers and
sliding windows. A dense model has none.

llama.cpp's own copy hands over the source's newest state whatever the range, and forgets a pending
rollback; neither is an error. So here cells always move without the state, and the state moves
only as a saved copy.
"""

import ctypes
from typing import Any, NamedTuple

import llama_cpp
import numpy as np

from slotwise.backend.buffers import Bytes, allocate
from slotwise.backend.context import BatchItem, Context

_WHOLE, _STATE_ONLY = 0, llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_STATE_ON_DEVICE = _STATE_ONLY | llama_cpp.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE


class Snapshot(NamedTuple):
    """A state to go back to. One on the device lasts until its sequence's next."""

    data: Bytes
    part: int


class Memory:
    """The context's last sequence id is used as scratch space."""

    def __init__(self, context: Context) -> None:
        self._context = context.pointer
        self._memory = llama_cpp.llama_get_memory(context.pointer)
        self.scratch = context.sequences - 1
        self.recurrent = context.model.is_recurrent and not context.mtp
        self.windowed = context.model.n_swa > 0 and not context.mtp
        self.stateful = self.recurrent or self.windowed
        # The windows' own cache is no larger than the pool, so it may not fit one each.
        windows = context.model.n_swa * context.sequences + context.n_ubatch
        self.swa_cache_too_small = self.windowed and windows > context.n_ctx
        # llama.cpp places all micro-batches before it runs any. Placing a later one can drop
        # cells that are still in the window of an earlier one, and that is not an error either.
        self.max_batch = context.n_ubatch if self.windowed else context.n_batch
        self._empty_size = self._size(self.scratch, _WHOLE)
        # Loading these drops a sequence's state and keeps its cells. An empty window would be
        # skipped on loading, so that one holds a single token.
        self._blanks = [self.state(self.scratch)] if self.recurrent else []
        if self.windowed:
            context.decode([BatchItem(self.scratch, 0, [0])])
            self._blanks.insert(0, self.state(self.scratch))
            self.clear(self.scratch)

    def clear(self, sequence: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, self._checked(sequence), -1, -1)

    def snapshot(self, sequence: int, on_device: bool = False) -> Snapshot:
        """On the device it takes memory for each sequence id, and must always be of one size."""
        part = _STATE_ON_DEVICE if on_device and not self.windowed else _STATE_ONLY
        return Snapshot(self._save(sequence, part), part)

    def rewind(self, sequence: int, length: int, snapshot: Snapshot | None = None) -> None:
        """Go back to `length`. Without a snapshot from that point, only within the last batch."""
        if snapshot:
            self._load(sequence, *snapshot)
        if not llama_cpp.llama_memory_seq_rm(self._memory, self._checked(sequence), length, -1):
            raise RuntimeError(f"sequence {sequence} cannot go back to position {length}")

    def share(self, source: int, target: int, start: int, end: int) -> None:
        """Add a range of cells to `target` without copying them. It is left without a state."""
        source, target = self._checked(source), self._checked(target)
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, start, end)
        for blank in self._blanks:
            self._load(target, blank, _STATE_ONLY)

    def truncate(self, sequence: int, end: int) -> None:
        """Keep its cells before a position. It is left without a state."""
        self.share(sequence, self.scratch, 0, end)
        self.clear(sequence)
        self.share(self.scratch, sequence, 0, end)
        self.clear(self.scratch)

    def cells(self, sequence: int, start: int, end: int) -> Bytes:
        self.share(sequence, self.scratch, start, end)
        try:
            return self._save(self.scratch, _WHOLE)
        finally:
            self.clear(self.scratch)

    def cells_size(self, sequence: int, start: int, end: int) -> int:
        self.share(sequence, self.scratch, start, end)
        try:
            return self._size(self.scratch, _WHOLE)
        finally:
            self.clear(self.scratch)

    def add_cells(self, sequence: int, cells: Bytes, start: int, end: int) -> None:
        """Take a range from saved cells. The pool needs room for all of them, for a moment."""
        try:
            self._load(self.scratch, cells, _WHOLE)
            self.share(self.scratch, sequence, start, end)
        finally:
            self.clear(self.scratch)

    def state(self, sequence: int) -> Bytes:
        return self._save(sequence, _STATE_ONLY) if self.stateful else np.empty(0, np.uint8)

    def state_size(self, sequence: int) -> int:
        return self._size(sequence, _STATE_ONLY) if self.stateful else 0

    def set_state(self, sequence: int, state: Bytes) -> None:
        if self.stateful:
            self._load(sequence, state, _STATE_ONLY)

    def is_empty(self, sequence: int) -> bool:
        """A sequence that holds anything at all is larger than one that never did."""
        return self._size(sequence, _WHOLE) == self._empty_size

    def _size(self, sequence: int, part: int) -> int:
        measure = llama_cpp.llama_state_seq_get_size_ext
        return int(measure(self._context, self._checked(sequence), part))

    def _save(self, sequence: int, part: int) -> Bytes:
        data = allocate(self._size(sequence, part))
        get = llama_cpp.llama_state_seq_get_data_ext
        if not get(self._context, _pointer(data), len(data), sequence, part):
            raise RuntimeError(f"llama.cpp could not save sequence {sequence}")
        return data

    def _load(self, sequence: int, data: Bytes, part: int) -> None:
        load = llama_cpp.llama_state_seq_set_data_ext
        if not load(self._context, _pointer(data), len(data), self._checked(sequence), part):
            raise ValueError("llama.cpp refused the saved data")

    def _checked(self, sequence: int) -> int:
        if not 0 <= sequence <= self.scratch:
            raise ValueError(f"sequence ids run from 0 to {self.scratch}, got {sequence}")
        return sequence


def _pointer(data: Bytes) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
