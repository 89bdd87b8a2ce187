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

from slotwise.core.cores import yield_to_other_threads

Bytes = NDArray[np.uint8]
_Spares = deque[Bytes | Future[Bytes]]

_LARGE = 2**22  # bytes; the allocator reuses smaller blocks by itself
_SPARE = 2**27  # bytes of each size that are kept, or one buffer; copies come in bursts
_thread = ThreadPoolExecutor(1, "buffers", initializer=yield_to_other_threads)
_spares: LRUCache[int, _Spares] = LRUCache(4)  # a state, a full block, and a drafter's of each
_seen_once: LRUCache[int, None] = LRUCache(8)
_ordered: set[Future[Bytes]] = set()


def allocate(size: int) -> Bytes:
    if size < _LARGE:
        return np.empty(size, np.uint8)
    if size in _seen_once:
        del _seen_once[size]
        expect(size)
    if size not in _spares:
        _seen_once[size] = None
        return _cut_to_size(size)
    pages = _take(size)
    # Through a memoryview, so that slices of the buffer keep it alive, and not just its pages.
    buffer = np.frombuffer(pages.data, np.uint8)
    weakref.finalize(buffer, _give_back, weakref.ref(_spares[size]), pages)
    return buffer


def expect(size: int) -> None:
    """Keep buffers of this size ready from now on."""
    if size >= _LARGE and size not in _spares:
        _spares[size] = deque(maxlen=max(1, _SPARE // size) + 1)
        _restock(size)


def are_ready() -> bool:
    """Whether the thread has caught up, so that the next buffer has its pages."""
    return not _ordered


def _take(size: int) -> Bytes:
    spare = _spares[size][-1]
    if isinstance(spare, Future) and not spare.done():  # the thread may lack a core for long
        return np.empty(size, np.uint8)
    spare = _spares[size].pop()
    _restock(size)
    return spare.result() if isinstance(spare, Future) else spare


def _restock(size: int) -> None:
    spares = _spares[size]
    while len(spares) < max(1, _SPARE // size):
        spares.appendleft(order := _thread.submit(_touched, size, weakref.ref(spares)))
        _ordered.add(order)
        order.add_done_callback(_ordered.discard)


def _cut_to_size(size: int) -> Bytes:
    """An odd size takes a somewhat larger spare, and returns the rest of it to the system."""
    if not (larger := min((it for it in _spares if size < it < 3 * size), default=0)):
        return np.empty(size, np.uint8)
    pages = _take(larger)
    pages.resize(size, refcheck=False)
    return pages


def _give_back(home: weakref.ref[_Spares], pages: Bytes) -> None:
    if (spares := home()) is not None:
        spares.append(pages)


def _touched(size: int, home: weakref.ref[_Spares]) -> Bytes:
    buffer = np.empty(size, np.uint8)
    if home() is not None:  # or else its size has been forgotten since
        buffer[:: mmap.PAGESIZE] = 0
    return buffer
