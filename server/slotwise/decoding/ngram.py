"""Guesses from a request's own text: what followed its last few tokens before will follow again.

There is no index to build or keep, since numpy scans 100,000 tokens in some 30 microseconds.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import numpy as np

from slotwise.decoding.chances import Chance, Guess

_LONGEST = 32  # tokens that are compared
_MOST_MATCHES = 24
_BACK = np.arange(1, _LONGEST + 1)
_SURE = 128  # tokens; a longer match is no more likely to go on
_SHARES = 4  # kinds of majority


class Lookup:
    """Earlier matches of the text's end vote on each next token, the longer with more weight."""

    def __init__(self, end_tokens: Container[int]) -> None:
        self._end_tokens = end_tokens
        self._chances: dict[tuple[int, int, int], Chance] = {}

    def guesses(self, tokens: Sequence[int], draft: Sequence[int] = ()) -> Iterator[Guess]:
        """What follows the tokens and then the draft. `tokens` is an array, or this is slow."""
        matches, draft, ahead = _matches(tokens, draft), list(draft), 0
        while matches and not (draft and draft[-1] in self._end_tokens):
            ballots = defaultdict[int, list[tuple[int, int]]](list)
            for end, length in matches:  # one that runs into the present is a loop, and goes on
                at = end + ahead
                token = tokens[at] if at < len(tokens) else draft[at - len(tokens)]
                ballots[token].append((end, length))
            share = 1.0
            if len(ballots) > 1:
                votes = {it: sum([n**3 for _, n in voters]) for it, voters in ballots.items()}
                token = max(votes, key=votes.__getitem__)
                matches, share = ballots[token], votes[token] / sum(votes.values())
            if token < 0:  # a cell of an image
                return
            yield Guess(token, self._chance(matches[0][1] + ahead, len(matches), share))
            draft.append(token)
            ahead += 1

    def _chance(self, length: int, voters: int, share: float) -> Chance:
        kind = min(length, _SURE).bit_length(), min(voters, 4).bit_length(), int(_SHARES * share)
        if kind not in self._chances:
            self._chances[kind] = Chance(share * length / (length + 2 / voters))
        return self._chances[kind]


def _matches(tokens: Sequence[int], draft: Sequence[int]) -> list[tuple[int, int]]:
    """Where the end of the text occurred before, and how long each match is, the longest first."""
    text = np.asarray(tokens)
    backwards = [*tokens[-_LONGEST:], *draft][: -_LONGEST - 1 : -1]
    ends = (text[: len(text) - (not draft)] == backwards[0]).nonzero()[0] + 1
    for back, token in enumerate(backwards[1:], 2):
        if len(ends) <= _MOST_MATCHES:
            break
        if not len(longer := ends[text.take(ends - back, mode="clip") == token]):
            break
        ends = longer
    if not len(ends := ends[: -_MOST_MATCHES - 1 : -1]):
        return []
    same = text.take(ends[:, None] - _BACK[: len(backwards)], mode="clip") == backwards
    lengths = np.logical_and.accumulate(same, axis=1).sum(axis=1).tolist()
    shortest = max(lengths) // 3  # the votes of shorter ones would not count
    found = [it for it in zip(ends.tolist(), lengths, strict=True) if it[1] >= shortest]
    return sorted(found, key=lambda match: -match[1])
