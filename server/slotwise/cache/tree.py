"""The index of what RAM and disk hold: one prefix tree over token ids for each salt.

A node is a chunk of tokens, and its saved cells cannot be cut in two. So nodes are never split:
a child may branch off anywhere inside its parent.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from slotwise.cache.tokens import Tokens, common, pack

CHUNK = 1024  # tokens; copying one is a short pause, and a long prompt is not too many files

Blob = tuple[NDArray[np.uint8], ...]  # one part for each context


@dataclass(eq=False, slots=True)
class Chunk:
    id: bytes  # stands for the model, the salt and every token up to the chunk's end
    parent: "Chunk | None"
    start: int
    tokens: Tokens
    children: "dict[tuple[int, int], Chunk]" = field(default_factory=dict)  # by position, token
    cells: "Item | None" = None
    states: "dict[int, Item]" = field(default_factory=dict)  # checkpoints, by position

    @property
    def items(self) -> "list[Item]":
        return [*self.states.values(), *([self.cells] if self.cells else [])]


@dataclass(eq=False, slots=True)
class Item:
    """A chunk's cells up to `end`, or the state at `end`. It is in RAM, on disk, or both."""

    chunk: Chunk
    end: int
    is_state: bool
    size: int
    used: float
    blob: Blob | None = None
    lasting: bool = False  # a checkpoint that later turns do not supersede

    @property
    def rank(self) -> tuple[float, int, bool]:
        """The lowest goes first. Nothing outranks the cells that it depends on."""
        return self.used, -self.chunk.start, not self.is_state


Path = list[tuple[Chunk, int]]  # each chunk, and the position up to which it is followed


def checkpoints(path: Path) -> list[Item]:
    """Those on the path, and not further along a chunk that it leaves."""
    return [item for chunk, end in path for at, item in chunk.states.items() if at <= end]


def chunk_id(parent: bytes, start: int, tokens: Tokens) -> bytes:
    return hashlib.sha256(b"%b%16d%b" % (parent, start, tokens.tobytes())).digest()[:16]


class Tree:
    def __init__(self, identity: str) -> None:
        self._identity = identity
        self._roots: dict[bytes, Chunk] = {}

    def find(self, tokens: Tokens, salt: str) -> Path:
        path: Path = []
        chunk, position = self._roots.get(self._root_id(salt)), 0
        while chunk and position < len(tokens):
            if chunk := chunk.children.get((position, tokens[position])):
                ours = tokens[position : position + len(chunk.tokens)]
                position += len(ours) if ours == chunk.tokens else common(ours, chunk.tokens)
                path.append((chunk, position))
        return path

    def insert(self, tokens: Tokens, salt: str) -> Path:
        """The caller prunes the last chunk, in case nothing was stored."""
        path = self.find(tokens, salt)
        chunk, position = path[-1] if path else (self.root(self._root_id(salt)), 0)
        for start in range(position, len(tokens), CHUNK):
            chunk = self.attach(chunk, start, tokens[start : start + CHUNK])
            path.append((chunk, start + len(chunk.tokens)))
        return path

    def root(self, id: bytes) -> Chunk:
        return self._roots.setdefault(id, Chunk(id, None, 0, pack()))

    def attach(self, parent: Chunk, start: int, tokens: Tokens) -> Chunk:
        """The child that starts so, which has other tokens if there was one already."""
        child = Chunk(chunk_id(parent.id, start, tokens), parent, start, tokens)
        return parent.children.setdefault((start, tokens[0]), child)

    def prune(self, chunk: Chunk | None) -> None:
        """Remove a chunk that holds nothing, and the ancestors that were there for it alone."""
        while chunk and not (chunk.cells or chunk.states or chunk.children):
            if chunk.parent:
                chunk.parent.children.pop((chunk.start, chunk.tokens[0]), None)
            else:
                self._roots.pop(chunk.id, None)
            chunk = chunk.parent

    def chunks(self) -> Iterator[Chunk]:
        unseen = list(self._roots.values())
        while unseen:
            yield (chunk := unseen.pop())
            unseen += chunk.children.values()

    def _root_id(self, salt: str) -> bytes:
        return hashlib.sha256(f"{self._identity}:{salt}".encode()).digest()[:16]
