"""A vocabulary by its prefixes: a token can fit a grammar only if those that it starts with do.

llama.cpp tries each token that it is asked about against each open alternative, which for a whole
vocabulary and a thousand labels takes seconds.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from slotwise.decoding.token_text import TokenText


class TokenTree:
    def __init__(self, token_text: TokenText) -> None:
        pieces = token_text.pieces
        ends = token_text.vocabulary.end_tokens  # these fit by their id, whatever their text
        root = len(pieces)
        parents, depths = [root] * root, [0] * root
        above = [(b"", root)]
        for token in sorted(set(range(root)) - ends, key=pieces.__getitem__):
            piece = pieces[token]
            while not piece.startswith(above[-1][0]):
                above.pop()
            parents[token], depths[token] = above[-1][1], len(above) - 1
            # llama.cpp may refuse half a character, and yet allow the whole.
            if piece and piece.decode(errors="ignore").encode() == piece:
                above.append((piece, token))
        self._parents, depth = np.array(parents), np.array(depths)
        self._levels = [np.flatnonzero(depth == each) for each in range(depth.max() + 1)]

    def allowed(self, judge: Callable[[NDArray[np.int64]], NDArray[np.bool_]]) -> NDArray[np.bool_]:
        """What `judge` would say of all tokens."""
        allowed = np.zeros(len(self._parents) + 1, np.bool_)
        allowed[-1] = True  # the root
        for level in self._levels:
            tokens = level[allowed[self._parents[level]]]
            if not len(tokens):
                break
            allowed[tokens] = judge(tokens)
        return allowed[:-1]
