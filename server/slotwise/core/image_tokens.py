"""How images appear among token ids, and where their cells lie for the model.

A projector turns an image into *tiles* of embeddings, with text around them. Each cell of a tile
has a negative id drawn from a hash of the image, so caches match images as they match text.

Everywhere else, an offset into a sequence counts cells. The model counts positions, and under
M-RoPE a tile has fewer of those: all its cells share one, and the text after it skips some. So a
tile is shared, saved and removed only as a whole. The ids' two lowest bits hold all that it takes
to get from one count to the other, which is done here alone.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

_ENDS_TILE, _TAKES_POSITION = 1, 2
_SIGN = -(2**31)

FEWEST_CELLS = 4  # in a tile; their 116 bits of hash tell it from every other


def tile_ids(seed: bytes, n_cells: int, n_positions: int) -> list[int]:
    noise = np.frombuffer(hashlib.shake_256(seed).digest(4 * n_cells), "<i4")
    ids = noise & ~(_ENDS_TILE | _TAKES_POSITION) | _SIGN
    ids[:n_positions] |= _TAKES_POSITION
    ids[-1] |= _ENDS_TILE
    found: list[int] = ids.tolist()
    return found


def edge(tokens: Sequence[int], offset: int) -> int:
    """The offset itself, or if it lies inside a tile, that tile's start."""
    while offset and tokens[offset - 1] < 0 and not tokens[offset - 1] & _ENDS_TILE:
        offset -= 1
    return offset


def tile_edges(tokens: Sequence[int]) -> list[int]:
    """In order, the offsets at which tiles start or end."""
    ids = np.array(tokens, np.int32)
    is_cell = ids < 0
    starts = np.flatnonzero(np.diff(is_cell, prepend=False) & is_cell)
    ends = np.flatnonzero(is_cell & (ids & _ENDS_TILE > 0)) + 1
    edges: list[int] = np.union1d(starts, ends).tolist()
    return edges


class Positions:
    """From offsets to positions, for a sequence to which only text will be added.

    An offset inside a tile counts as the tile's start. So of the ranges that a sequence is cut
    into, the one with a tile's last cell holds the whole tile.
    """

    def __init__(self, tokens: Sequence[int] = ()) -> None:
        ids = np.array(tokens, np.int32)
        cells = np.flatnonzero(ids < 0)
        self._tokens = tokens[: cells[-1] + 1] if len(cells) else ()  # up to the last tile's end
        self._without_position: list[int] = cells[ids[cells] & _TAKES_POSITION == 0].tolist()

    def edge(self, offset: int) -> int:
        return edge(self._tokens, offset) if offset < len(self._tokens) else offset

    def at(self, offset: int) -> int:
        offset = self.edge(offset)
        return offset - bisect_left(self._without_position, offset)
