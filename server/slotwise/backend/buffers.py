"""Buffers for copies of states and cells.

The system takes longer to hand over fresh pages than the copy takes to fill them. So a buffer of a
size that recurs is used again, and a thread has the pages of the next few ready.
"""

import mmap
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_LARGE = 2**23  # bytes; the allocator reuses smaller blocks by itself
_SPARE = 2**27  # bytes of each size that are kept, or one buffer; copies come in bursts
_thread = ThreadPoolExecutor(1, "buffers")
# Three sizes recur: a state, a full block, and an odd one.
_spares: LRUCache[int, deque[Bytes | Future[Bytes]]] = LRUCache(3)


def allocate(size: int) -> Bytes:
    if size < _LARGE:
        return np.empty(size, np.uint8)
    if size not in _spares:
        _spares[size] = deque(maxlen=max(1, _SPARE // size) + 1)
        return np.empty(size, np.uint8)
    spares = _spares[size]
    spare = spares.pop() if spares else np.empty(size, np.uint8)
    while len(spares) < max(1, _SPARE // size):
        spares.appendleft(_thread.submit(_touched, size))
    pages = spare.result() if isinstance(spare, Future) else spare
    # Through a memoryview, so that slices of the buffer keep it alive, and not just its pages.
    buffer = np.frombuffer(pages.data, np.uint8)
    weakref.finalize(buffer, _give_back, weakref.ref(spares), pages)
    return buffer


def _give_back(home: weakref.ref[deque[Bytes | Future[Bytes]]], pages: Bytes) -> None:
    if (spares := home()) is not None:
        spares.append(pages)


def _touched(size: int) -> Bytes:
    buffer = np.empty(size, np.uint8)
    buffer[:: mmap.PAGESIZE] = 0
    return buffer
