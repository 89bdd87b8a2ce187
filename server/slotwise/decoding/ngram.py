"""Drafts from a request's own text: what followed its last few tokens before will follow again.

The guess is scored on every token, drafted or not, so its chances are known at no cost.
"""

from array import array
from collections.abc import Sequence

import numpy as np

from slotwise.decoding.speculation import Draft, Draftable, Drafter

_SHORT, _LONG = 3, 8  # tokens that are looked up
_FACTOR = 0x9E3779B1  # of the rolling hash

# The chance that a match goes on, by the bit length of its own length, before any evidence.
_PRIOR = (0.0, 0.0, 0.4, 0.6, 0.8, 0.92, 0.97)
_PRIOR_WEIGHT = 4.0  # as so many tokens of evidence
_MEMORY = 0.98  # the share of the evidence that outlasts one token
_LONGEST = 2 ** (len(_PRIOR) - 2)


class NgramDrafter(Drafter):
    name = "n-gram lookup"

    def __init__(self, max_length: int, adaptive: bool) -> None:
        """Unless it is `adaptive`, a draft is as long as the match that it continues."""
        self.max_length, self._adaptive = max_length, adaptive
        self._lookups: dict[Draftable, NgramLookup] = {}

    def start(self, request: Draftable) -> None:
        self._lookups[request] = NgramLookup(request.tokens)

    def propose(self, requests: Sequence[Draftable], length: int) -> list[Draft]:
        drafts = []
        for lookup in [self._lookups[request] for request in requests]:
            lookup.catch_up()
            if not lookup.length:
                drafts.append(Draft([]))
            elif self._adaptive:
                drafts.append(Draft(lookup.draft(length), lookup.chance))
            else:
                drafts.append(Draft(lookup.draft(min(length, lookup.length))))
        return drafts

    def finish(self, request: Draftable) -> None:
        del self._lookups[request]


class NgramLookup:
    def __init__(self, tokens: Sequence[int]) -> None:
        """`tokens` is the request's own array, which grows."""
        self._tokens, self._seen = tokens, len(tokens)
        self._short, self._long = _Index(tokens, _SHORT), _Index(tokens, _LONG)
        self._next = 0  # where the match goes on
        self.length = 0  # of the match; 0 when there is none
        self._hits = [_PRIOR_WEIGHT * chance for chance in _PRIOR]
        self._tries = [_PRIOR_WEIGHT] * len(_PRIOR)

    def catch_up(self) -> None:
        while self._seen < len(self._tokens):
            self._seen += 1
            self._follow(self._tokens[self._seen - 1])

    def _follow(self, token: int) -> None:
        short, long = self._short.advance(self._seen), self._long.advance(self._seen)
        if self.length:
            hit, level = self._tokens[self._next] == token, self.length.bit_length()
            self._hits[level] = _MEMORY * self._hits[level] + hit
            self._tries[level] = _MEMORY * self._tries[level] + 1
            if hit:
                self._next, self.length = self._next + 1, min(self.length + 1, _LONGEST)
                return
        self.length = 0
        for end in (long, short):
            if end and (length := self._matching(end)) >= _SHORT:
                self._next, self.length = end, length
                return

    def chance(self, ahead: int) -> float:
        """That the draft's token at this index is right, if those before it are."""
        level = min(self.length + ahead, _LONGEST).bit_length()
        return self._hits[level] / self._tries[level]

    def draft(self, count: int) -> list[int]:
        """A match that runs into the present is a loop, and goes round again."""
        period = list(self._tokens[self._next : self._next + count])
        return (period * (count // len(period) + 1))[:count]

    def _matching(self, end: int) -> int:
        tokens, length, most = self._tokens, 0, min(end, _LONGEST)
        while length < most and tokens[end - 1 - length] == tokens[self._seen - 1 - length]:
            length += 1
        return length


class _Index:
    """Where each run of `width` tokens last ended, by a rolling hash. Runs may collide."""

    def __init__(self, tokens: Sequence[int], width: int) -> None:
        self._tokens, self._width = tokens, width
        size = 1 << (len(tokens) + 8192).bit_length()
        self._mask, self._leaving = size - 1, pow(_FACTOR, width, size)
        padded = np.concatenate([np.zeros(width - 1, np.int64), np.array(tokens, np.int64)])
        hashes = np.zeros(len(tokens), np.int64)
        for offset in range(width):
            hashes = (hashes * _FACTOR + padded[offset : offset + len(tokens)]) & self._mask
        ends = np.zeros(size, np.int32)
        ends[hashes] = np.arange(1, len(tokens) + 1)
        self._ends, self._hash = array("i", ends.tobytes()), int(hashes[-1])

    def advance(self, length: int) -> int:
        """Take in the run that ends at `length`. Returns where it ended before, or 0."""
        tokens = self._tokens
        left = tokens[length - 1 - self._width] * self._leaving if length > self._width else 0
        self._hash = key = (self._hash * _FACTOR + tokens[length - 1] - left) & self._mask
        before, self._ends[key] = self._ends[key], length
        return before
