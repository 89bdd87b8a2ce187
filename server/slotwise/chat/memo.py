"""Remembers recent results, since an agent sends its whole history and its tools with every step.

Once the prompt cache has spared the model from reading them again, preparing them again would be
most of the wait.
"""

import hashlib
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from cachetools import LRUCache, cached

P = ParamSpec("P")
T = TypeVar("T")


def memoized(
    function: Callable[P, T], room: int, size: Callable[[T], int] = lambda _: 1
) -> Callable[P, T]:
    """Arguments may be unhashable or large: only a digest of their `repr` is kept."""

    def key(*args: object, **kwargs: object) -> bytes:
        return hashlib.sha256(repr((args, kwargs)).encode()).digest()

    return cached(LRUCache(room, size), key, threading.Lock())(function)
