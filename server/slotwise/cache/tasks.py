"""Work that is spread over the engine's steps, so that no stream waits for it.

A task is a generator. It yields True after doing something and False while it only waits.
"""

import time
from collections.abc import Generator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

Task = Generator[bool, None, T]


def result(future: Future[T]) -> Task[T]:
    while not future.done():
        yield False
    return future.result()


def advance(task: Task[T], deadline: float) -> T | None:
    """Its result, if it ends before it has to wait or time.perf_counter() reaches the deadline."""
    try:
        while next(task) and time.perf_counter() < deadline:
            pass
    except StopIteration as done:
        value: T = done.value
        return value
    return None
