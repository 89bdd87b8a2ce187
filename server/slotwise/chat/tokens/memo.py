"""Remembers the tokens of recent messages.

An agent sends its whole history with every step. Once the prompt cache has spared the model from
reading it again, tokenizing it again would be most of the wait.
"""

import hashlib
import threading
from array import array
from collections.abc import Callable, Sequence

from cachetools import LRUCache, cached

SHORTEST = 128  # characters; less is tokenized about as fast as it is looked up


class Memo:
    def __init__(self, tokenize: Callable[[str], list[int]], most_tokens: int = 2**21) -> None:
        @cached(LRUCache(most_tokens, getsizeof=_cost), key=_key, lock=threading.Lock())
        def remembered(text: str, salt: str) -> Sequence[int]:
            return array("i", tokenize(text))

        self._tokenize = tokenize
        self._remembered = remembered

    def tokens(self, text: str, salt: str | None) -> Sequence[int]:
        """As in the prompt cache, a salt keeps one client from timing what another has sent."""
        if salt is None or len(text) < SHORTEST:
            return self._tokenize(text)
        return self._remembered(text, salt)


def _key(text: str, salt: str) -> bytes:
    return hashlib.sha256(f"{len(salt)} {salt}{text}".encode()).digest()


def _cost(tokens: Sequence[int]) -> int:
    return len(tokens) + 64  # the key and the objects around an entry weigh as much as 64 tokens
