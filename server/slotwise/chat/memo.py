"""Remembers the tokens of recent messages.

An agent sends its whole history with every step. Once the prompt cache has spared the model from
reading it again, tokenizing it again would be most of the wait.
"""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence

SHORTEST = 128  # characters; less is tokenized about as fast as it is looked up


class Memo:
    def __init__(self, tokenize: Callable[[str], list[int]], most_tokens: int = 2**21) -> None:
        self._tokenize = tokenize
        self._room = most_tokens
        self._known: OrderedDict[bytes, array[int]] = OrderedDict()  # the least recent first
        self._lock = threading.Lock()

    def tokens(self, text: str, salt: str | None) -> Sequence[int]:
        """As in the prompt cache, a salt keeps one client from timing what another has sent."""
        if salt is None or len(text) < SHORTEST:
            return self._tokenize(text)
        key = hashlib.sha256(f"{len(salt)} {salt}{text}".encode()).digest()
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
                return self._known[key]
        tokens = array("i", self._tokenize(text))
        with self._lock:
            if self._known.setdefault(key, tokens) is tokens:
                self._room -= _cost(tokens)
            while self._room < 0:
                self._room += _cost(self._known.popitem(last=False)[1])
        return tokens


def _cost(tokens: Sequence[int]) -> int:
    return len(tokens) + 64  # the key and the objects around an entry weigh as much as 64 tokens
