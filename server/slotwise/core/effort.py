"""Bounds the work that one request can cause in a thread. Work that may be long calls `check`.

Time is CPU time, so that a busy machine refuses no more than an idle one.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from slotwise.core.errors import RequestError


class GivenUp(RequestError):
    """The work took too long, or its client has left. Trying it another way is pointless."""


@dataclass
class _Limit:
    deadline: float  # in CPU time
    earliest: float  # by the clock, which is ten times cheaper to read
    reason: str
    param: str | None


class _Thread(threading.local):
    limit: _Limit | None = None
    unwanted: threading.Event | None = None
    charged = 0.0


_thread = _Thread()


def spent() -> float:
    """The CPU seconds of this thread, and of the processes that have worked for it."""
    return time.thread_time() + _thread.charged


def charge(seconds: float) -> None:
    _thread.charged += seconds


def check() -> None:
    if _thread.unwanted and _thread.unwanted.is_set():
        raise GivenUp("the client has left", status=499)
    limit = _thread.limit
    if limit and time.monotonic() >= limit.earliest and spent() >= limit.deadline:
        raise GivenUp(limit.reason, param=limit.param)


@contextmanager
def limited(seconds: float, reason: str, param: str | None = None) -> Iterator[None]:
    """Within another limit, that one alone applies."""
    outer = _thread.limit
    _thread.limit = outer or _Limit(spent() + seconds, time.monotonic() + seconds, reason, param)
    try:
        yield
    finally:
        _thread.limit = outer


@contextmanager
def until(unwanted: threading.Event) -> Iterator[None]:
    _thread.unwanted = unwanted
    try:
        check()
        yield
    finally:
        _thread.unwanted = None
