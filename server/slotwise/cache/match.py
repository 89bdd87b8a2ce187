"""The longest prefix of a prompt that need not be computed, and where its parts lie."""

from typing import NamedTuple

from slotwise.cache.pool import KvPool, KvSequence
from slotwise.cache.tokens import Tokens, common
from slotwise.cache.tree import CacheEntry, TreePath, states_on
from slotwise.core.image_tokens import edge

_WORTH_LOADING = 1 / 16  # the least useful share of a block


class Match(NamedTuple):
    length: int = 0
    source: KvSequence | None = None
    shared: int = 0  # the first cells come from the source
    blocks: TreePath = []  # noqa: RUF012 - and the others from these
    state: CacheEntry | None = None  # None: the source's own, or none is needed
    known: int = 0  # where the prompt diverges from all that was seen before
    path: TreePath = []  # noqa: RUF012
    peak: int = 0  # cells held for a moment, since a block is loaded whole


def find(
    tokens: Tokens, salt: str, most: int, pool: KvPool, path: TreePath, stateful: bool
) -> Match:
    """A stateful model resumes only at a checkpoint, or at the very end of a sequence. None
    resumes inside a tile of an image.
    """
    peers = [it for it in pool.sequences if it.salt == salt and it.n_computed and not it.loading]
    held = {it: edge(tokens, min(common(it.tokens, tokens), it.n_computed, most)) for it in peers}
    shared = max(held.values(), default=0)
    known = max(shared, path[-1][1] if path else 0)
    blocks = _continuation(path, shared, most)
    if blocks and not stateful and _is_mostly_waste(tokens, blocks, shared):
        blocks.pop()
    length, state = edge(tokens, blocks[-1][1]) if blocks else shared, None
    if stateful:
        states = (entry for entry in states_on(path) if entry.end <= length)
        state = max(states, key=lambda entry: entry.end, default=None)
        length = state.end if state else 0
        prefixes = [seq for seq in peers if held[seq] == seq.n_computed]
        seq = max(prefixes, key=lambda seq: (seq.n_computed, not seq.locked), default=None)
        if seq and seq.n_computed >= length:
            return Match(seq.n_computed, seq, seq.n_computed, [], None, known, path)

    shared = min(shared, length)
    blocks = [(it, min(end, length)) for it, end in blocks if max(it.start, shared) < length]
    if _peak(tokens, blocks, shared) > pool.capacity:
        # There is no room for the first block to repeat shared cells.
        shared = edge(tokens, blocks[0][0].start)

    def merit(seq: KvSequence) -> tuple[bool, bool]:
        """Best is an idle one that simply goes on, then a running one, whose cells stay anyway."""
        return seq.n_computed == shared and not seq.locked, seq.locked

    source = max((seq for seq in peers if held[seq] >= shared > 0), key=merit, default=None)
    return Match(length, source, shared, blocks, state, known, path, _peak(tokens, blocks, shared))


def _continuation(path: TreePath, reach: int, most: int) -> TreePath:
    """The saved cells that follow `reach` without a gap."""
    blocks = []
    for block, followed in path:
        end = min(followed, block.cells.end, most) if block.cells else 0
        if block.start <= reach < end:
            blocks.append((block, end))
            reach = end
    return blocks


def _peak(tokens: Tokens, blocks: TreePath, shared: int) -> int:
    ends = (it.cells.end + max(0, shared - edge(tokens, it.start)) for it, _ in blocks if it.cells)
    return max(ends, default=0)


def _is_mostly_waste(tokens: Tokens, blocks: TreePath, shared: int) -> bool:
    block, end = blocks[-1]
    return end - max(edge(tokens, block.start), shared) < _WORTH_LOADING * len(block.tokens)
