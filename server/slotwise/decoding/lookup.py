"""Drafts from a request's own text: what followed its last few tokens before will follow again.

The guess is scored on every token, drafted or not, so its chances are known at no cost.
"""

from array import array
from collections.abc import Sequence

SHORTEST, _LONGER = 3, 8  # tokens of a match
_WIDTH = array("i").itemsize

# The chance that a match goes on, by the bit length of its own length, before any evidence.
_PRIOR = (0.0, 0.0, 0.4, 0.6, 0.8, 0.92, 0.97)
_PRIOR_WEIGHT = 4.0
_MEMORY = 0.98
_LONGEST = 2 ** (len(_PRIOR) - 2)


class Lookup:
    def __init__(self, tokens: Sequence[int]) -> None:
        """`tokens` is the request's own array, which grows."""
        self._tokens = tokens
        self._text = bytearray(array("i", tokens))  # for its fast search
        self._next = 0  # where the match goes on
        self.length = 0  # of the match; 0 when there is none
        self._hits = [_PRIOR_WEIGHT * chance for chance in _PRIOR]
        self._tries = [_PRIOR_WEIGHT] * len(_PRIOR)

    def follow(self, token: int) -> None:
        """Note the token that has just been appended."""
        self._text += token.to_bytes(_WIDTH, "little")
        if self.length:
            hit, level = self._tokens[self._next] == token, self.length.bit_length()
            self._hits[level] = _MEMORY * self._hits[level] + hit
            self._tries[level] = _MEMORY * self._tries[level] + 1
            if hit:
                self._next, self.length = self._next + 1, min(self.length + 1, _LONGEST)
                return
        self._search()

    def chance(self, ahead: int) -> float:
        """That the draft's token at this index is right, if those before it are."""
        level = min(self.length + ahead, _LONGEST).bit_length()
        return self._hits[level] / self._tries[level]

    def draft(self, count: int) -> list[int]:
        """A match that runs into the present is a loop, and goes round again."""
        period = list(self._tokens[self._next : self._next + count])
        return (period * -(-count // len(period)))[:count]

    def _search(self) -> None:
        tokens, self.length = self._tokens, 0
        if end := self._find(SHORTEST):
            self._next = end = self._find(_LONGER) or end
            most = min(end, _LONGEST)
            differing = (n for n in range(most) if tokens[end - 1 - n] != tokens[-1 - n])
            self.length = next(differing, most)

    def _find(self, count: int) -> int:
        """Where the last `count` tokens ended the time before, or 0."""
        text = self._text
        needle, limit = text[-count * _WIDTH :], len(text) - _WIDTH
        while (at := text.rfind(needle, 0, limit)) > 0 and at % _WIDTH:
            limit = at + len(needle) - 1
        return at // _WIDTH + count if at >= 0 else 0
