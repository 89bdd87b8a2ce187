"""Token ids as the cache holds them: arrays append like lists and compare like numpy."""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    Tokens: TypeAlias = array[int]
else:
    Tokens = array


def pack(tokens: Iterable[int] | bytes = b"") -> Tokens:
    return array("i", tokens)


def common(a: Tokens, b: Tokens) -> int:
    """The length of the prefix that both have."""
    length = min(len(a), len(b))
    if not length or a[0] != b[0]:
        return 0
    differs = np.frombuffer(a, np.int32, length) != np.frombuffer(b, np.int32, length)
    first = int(differs.argmax())
    return first if differs[first] else length
