"""The index of what RAM and disk hold: one prefix tree over token ids for each salt.

A node is a block of tokens, and its saved cells cannot be cut in two. So nodes are never split:
a child may branch off anywhere inside its parent. Erasing may cut off a node's end.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from slotwise.cache.conversation import Conversation
from slotwise.cache.tokens import Tokens, common, pack

BLOCK_TOKENS = 1024  # copying one is quick, and a long prompt is not too many files

Blob = tuple[NDArray[np.uint8], ...]  # one part for each context
ReadBlob = Callable[[], Future[Blob]]


@dataclass(eq=False, slots=True)
class KvBlock:
    id: bytes  # stands for the model, the salt and every token up to its end before any cut
    parent: "KvBlock | None"
    start: int
    tokens: Tokens
    children: "dict[tuple[int, int], KvBlock]" = field(default_factory=dict)  # by position, token
    cells: "CacheEntry | None" = None
    states: "dict[int, CacheEntry]" = field(default_factory=dict)  # checkpoints, by position

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def prefix(self) -> Tokens:
        """Every token up to its end."""
        tokens, block = self.tokens, self
        while block.parent:
            tokens = block.parent.tokens[: block.start - block.parent.start] + tokens
            block = block.parent
        return tokens

    @property
    def entries(self) -> "list[CacheEntry]":
        return [*self.states.values(), *([self.cells] if self.cells else [])]


@dataclass(eq=False, slots=True)
class CacheEntry:
    """A block's cells up to `end`, or the state at `end`. It is in RAM, on disk, or both."""

    block: KvBlock
    end: int
    is_state: bool
    size: int
    last_used: float
    blob: Blob | None = None
    pinned: bool = False  # a checkpoint that later turns do not supersede
    read: ReadBlob | None = None  # only in a saved slot's tree

    @property
    def is_superseded(self) -> bool:
        """By a later checkpoint. The store marks that with the oldest time, so it goes first."""
        return not self.last_used

    @property
    def rank(self) -> tuple[float, int, bool]:
        """The lowest is evicted first. Among equals, cells outlast all that is built on them."""
        return self.last_used, -self.block.start, not self.is_state


TreePath = list[tuple[KvBlock, int]]  # each block, and the position up to which it is followed


def states_on(path: TreePath) -> list[CacheEntry]:
    """The checkpoints on the path, and not further along a block that it leaves."""
    return [entry for block, end in path for at, entry in block.states.items() if at <= end]


def block_id(parent: bytes, start: int, tokens: Tokens) -> bytes:
    return hashlib.sha256(b"%b%16d%b" % (parent, start, tokens.tobytes())).digest()[:16]


class PrefixTree:
    def __init__(self, identity: str) -> None:
        self._identity = identity
        self._roots: dict[bytes, KvBlock] = {}

    def find(self, tokens: Tokens, salt: str, after: KvBlock | None = None) -> TreePath:
        """With `after`, a block that lies wholly on the path, only the rest of the path."""
        path: TreePath = []
        block = after or self._roots.get(self._root_id(salt))
        position = block.end if block else 0
        while block and position < len(tokens):
            if block := block.children.get((position, tokens[position])):
                ours = tokens[position : position + len(block.tokens)]
                position += len(ours) if ours == block.tokens else common(ours, block.tokens)
                path.append((block, position))
        return path

    def insert(self, tokens: Tokens, salt: str, after: KvBlock | None = None) -> TreePath:
        """The caller must store something in the last block."""
        first = after or self.root(self._root_id(salt))
        path = self.find(tokens, salt, first)
        block, position = path[-1] if path else (first, first.end)
        for start in range(position, len(tokens), BLOCK_TOKENS):
            block = self.attach(block, start, tokens[start : start + BLOCK_TOKENS])
            path.append((block, block.end))
        return path

    def root(self, id: bytes) -> KvBlock:
        return self._roots.setdefault(id, KvBlock(id, None, 0, pack()))

    def attach(self, parent: KvBlock, start: int, tokens: Tokens, id: bytes = b"") -> KvBlock:
        """The child that starts so, which has other tokens if there was one already."""
        child = KvBlock(id or block_id(parent.id, start, tokens), parent, start, tokens)
        return parent.children.setdefault((start, tokens[0]), child)

    def unshared(self, conversation: Conversation, kept: Iterable[Tokens]) -> dict[KvBlock, int]:
        """A conversation's blocks, children first, and in each where nothing else needs the rest.

        Prompts are needed if they are `kept`, or leave the conversation before its opening ends.
        """
        salt, opening = conversation.salt, conversation.opening
        path = self.find(conversation.tokens[: opening or None], salt)
        own = [block for block, end in path if end in (block.end, opening)]
        if path and path[-1][1] == opening:
            branches = [it for it in path[-1][0].children.values() if it.start >= opening]
            own += _with_descendants(branches)
        needed: dict[KvBlock, int] = {}
        for block, end in (step for tokens in kept for step in self.find(tokens, salt)):
            needed[block] = max(end, needed.get(block, 0))
        cuts: dict[KvBlock, int] = {}
        for block in sorted(own, key=lambda block: -block.start):
            forks = [it.start for it in block.children.values() if cuts.get(it) != it.start]
            cuts[block] = max([needed.get(block, block.start), *forks])
        return {block: cut for block, cut in cuts.items() if cut < block.end}

    def prune(self, block: KvBlock | None) -> None:
        """Remove a block that holds nothing, and the ancestors that were there for it alone."""
        while block and not (block.cells or block.states or block.children):
            if block.parent:
                block.parent.children.pop((block.start, block.tokens[0]), None)
            else:
                self._roots.pop(block.id, None)
            block = block.parent

    def blocks(self) -> Iterator[KvBlock]:
        return _with_descendants(self._roots.values())

    def _root_id(self, salt: str) -> bytes:
        return hashlib.sha256(f"{self._identity}:{salt}".encode()).digest()[:16]


def _with_descendants(blocks: Iterable[KvBlock]) -> Iterator[KvBlock]:
    unseen = list(blocks)
    while unseen:
        yield (block := unseen.pop())
        unseen += block.children.values()
