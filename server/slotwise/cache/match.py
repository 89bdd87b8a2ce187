"""The longest prefix of a prompt that need not be computed, and where its parts lie."""

from typing import NamedTuple

from slotwise.cache.lanes import Lane, Lanes
from slotwise.cache.tokens import Tokens, common
from slotwise.cache.tree import Item, Path, Tree, checkpoints

_WORTH_LOADING = 1 / 16  # the least useful share of a chunk


class Match(NamedTuple):
    length: int = 0
    lane: Lane | None = None
    shared: int = 0  # the first cells come from the lane
    chunks: Path = []  # noqa: RUF012 - and the others from these
    state: Item | None = None  # None: the lane's own, or none is needed
    known: int = 0  # where the prompt parts from all that was seen before
    path: Path = []  # noqa: RUF012
    peak: int = 0  # cells held for a moment, since a chunk is loaded whole


def find(tokens: Tokens, salt: str, most: int, lanes: Lanes, tree: Tree, stateful: bool) -> Match:
    """A stateful model resumes only at a checkpoint, or where a lane happens to stand."""
    peers = [lane for lane in lanes if lane.salt == salt and lane.length and lane.whole]
    held = {lane: min(common(lane.tokens, tokens), lane.length, most) for lane in peers}
    shared = max(held.values(), default=0)
    path = tree.find(tokens, salt)
    known = max(shared, path[-1][1] if path else 0)
    chunks = _continuation(path, shared, most)

    state = None
    if stateful:
        reach = chunks[-1][1] if chunks else shared
        states = (item for item in checkpoints(path) if item.end <= reach)
        state = max(states, key=lambda item: item.end, default=None)
        standing = [lane for lane in peers if held[lane] == lane.length]
        lane = max(standing, key=lambda lane: (lane.length, not lane.busy), default=None)
        if lane and (state is None or lane.length >= state.end):
            return Match(lane.length, lane, lane.length, [], None, known, path)
        length = state.end if state else 0
    else:
        if chunks and _is_mostly_waste(chunks, shared):
            chunks.pop()
        length = chunks[-1][1] if chunks else shared

    shared = min(shared, length)
    chunks = [
        (chunk, min(end, length)) for chunk, end in chunks if max(chunk.start, shared) < length
    ]
    if _peak(chunks, shared) > lanes.cells:  # so the first chunk must not repeat shared cells
        shared = chunks[0][0].start
    # Best is an idle lane that simply goes on. Next is a running one, whose cells must stay anyway.
    sources = [lane for lane in peers if held[lane] >= shared > 0]
    lane = max(sources, key=lambda it: (it.length == shared and not it.busy, it.busy), default=None)
    return Match(length, lane, shared, chunks, state, known, path, _peak(chunks, shared))


def _continuation(path: Path, reach: int, most: int) -> Path:
    """The saved cells that follow `reach` without a gap."""
    chunks = []
    for chunk, end in path:
        if chunk.cells and chunk.start <= reach < (end := min(end, chunk.cells.end, most)):
            chunks.append((chunk, reach := end))
    return chunks


def _peak(chunks: Path, shared: int) -> int:
    ends = (it.cells.end + max(0, shared - it.start) for it, _ in chunks if it.cells)
    return max(ends, default=0)


def _is_mostly_waste(chunks: Path, shared: int) -> bool:
    chunk, end = chunks[-1]
    return end - max(chunk.start, shared) < _WORTH_LOADING * len(chunk.tokens)
