"""Buffers for copies of states and cells.

The system takes longer to hand over fresh pages than the copy takes to fill them. So for each size
that recurs, a thread has the next buffer's pages ready, while the device computes.
"""

import mmap
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

_LARGE = 2**23  # bytes; the allocator reuses smaller blocks by itself
_thread = ThreadPoolExecutor(1, "buffers")
# Three sizes recur: a state, a full block, and an odd one.
_spares: LRUCache[int, Future[NDArray[np.uint8]] | None] = LRUCache(3)


def allocate(size: int) -> NDArray[np.uint8]:
    spare = _spares.get(size)
    if size >= _LARGE:
        _spares[size] = _thread.submit(_touched, size) if size in _spares else None
    return spare.result() if spare else np.empty(size, np.uint8)


def _touched(size: int) -> NDArray[np.uint8]:
    buffer = np.empty(size, np.uint8)
    buffer[:: mmap.PAGESIZE] = 0
    return buffer
