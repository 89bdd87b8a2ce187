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
    """Its result, if it ends before time.perf_counter() reaches the deadline."""
    try:
        while True:
            if not next(task):
                time.sleep(0.0002)
            if time.perf_counter() >= deadline:
                return None
    except StopIteration as done:
        value: T = done.value
        return value
