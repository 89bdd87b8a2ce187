"""Work that is spread over the engine's steps, so that no stream waits for it.

A chore is a generator. It yields True after doing something and False while it only waits.
"""

from collections.abc import Generator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

Chore = Generator[bool, None, T]


def result(future: Future[T]) -> Chore[T]:
    while not future.done():
        yield False
    return future.result()
