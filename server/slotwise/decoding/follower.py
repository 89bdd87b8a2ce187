"""Drafts from a second context that follows the main one: the MTP head, or a small model.

It catches up lazily, when it is asked for a draft or for its memory, so it costs little while the
governor leaves it unused. An MTP head reads each token together with the main model's hidden row
from the position before.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from slotwise.backend.context import Context, Piece, Rows
from slotwise.backend.memory import Bytes, Memory

_MOST_BEHIND = 64  # tokens
_HEAD_PASS = 256  # tokens, which attend to each other in vain


@dataclass(slots=True)
class _Backlog:
    # Together one row longer than the tokens: the last goes with the token to come.
    rows: list[Rows]
    tokens: list[int] = field(default_factory=list)
    position: int = 0  # of the first token


class Follower:
    def __init__(self, context: Context, main: Context, least_likely: float) -> None:
        self.memory = Memory(context)
        self._context = context
        self._head = context.mtp
        self._pass = min(context.n_ubatch, _HEAD_PASS) if self._head else context.n_ubatch
        self._least_likely = least_likely
        # Models of one family pad their vocabularies differently.
        self._tokens = min(context.model.vocabulary.size, main.model.vocabulary.size)
        self._no_row = np.zeros((1, context.model.n_embd_out if self._head else 0), np.float32)
        self._backlogs: dict[int, _Backlog] = defaultdict(lambda: _Backlog([self._no_row]))
        if self._head:
            main.keep_hidden()
            context.keep_hidden()

    @property
    def reads_hidden(self) -> bool:
        return self._head

    def follow(self, lane: int, position: int, tokens: Sequence[int], rows: Rows | None) -> None:
        """Note tokens that the main context has computed for good."""
        backlog = self._backlogs[lane]
        if not backlog.tokens:
            backlog.position = position
        backlog.tokens += tokens
        if rows is not None:
            backlog.rows.append(rows)
        if len(backlog.tokens) >= _MOST_BEHIND:
            self.catch_up(lane)

    def catch_up(self, lane: int) -> None:
        position, tokens, rows = self._take(lane)
        # A head has one layer, so its cells do not depend on attention. Computed apart from the
        # lane, they cost the same at any depth.
        apart = self.memory.scratch if self._head else lane
        for at in range(0, len(tokens), self._pass):
            end = min(at + self._pass, len(tokens))
            self._decode([Piece(apart, position + at, tokens[at:end])], rows[at:end])
            if self._head:
                self.memory.share(apart, lane, position + at, position + end)
                self.memory.clear(apart)

    def propose(self, heads: Sequence[tuple[int, int, int]], depth: int) -> list[list[int]]:
        """A draft for each lane, position and token not yet computed there."""
        behind = sum(len(self._backlogs[lane].tokens) + 1 for lane, _, _ in heads)
        if self.memory.stateful or behind > self._context.n_batch:
            for lane, _, _ in heads:
                self.catch_up(lane)
        states = [self.memory.state(lane) if self.memory.stateful else None for lane, _, _ in heads]
        pieces, inputs = [], []
        for lane, position, token in heads:
            _, tokens, rows = self._take(lane)
            pieces.append(Piece(lane, position - len(tokens), [*tokens, token], 1))
            inputs.append(rows)
        drafts: dict[int, list[int]] = {lane: [] for lane, _, _ in heads}
        rows = np.concatenate(inputs)
        for steps_left in reversed(range(depth)):
            logits = self._decode(pieces, rows)[:, : self._tokens]
            best = logits.argmax(axis=1).tolist()
            going = [i for i, token in enumerate(best) if self._is_likely(logits[i], token)]
            for i in going:
                drafts[pieces[i].sequence].append(best[i])
            if not (going and steps_left):
                break
            if self._head:
                ends = list(accumulate(len(piece.tokens) for piece in pieces))
                rows = self._context.hidden().take([ends[i] - 1 for i in going], axis=0)
            pieces = [_after(pieces[i], best[i]) for i in going]
        for (lane, position, _), state in zip(heads, states, strict=True):
            self.memory.rewind(lane, position, state)
        return list(drafts.values())

    def carried(self, lane: int) -> Bytes:
        """The hidden row that belongs to a lane's newest position, like a state."""
        return self._backlogs[lane].rows[-1][-1:].view(np.uint8).flatten()

    def restart(self, lane: int, carried: Bytes | None = None) -> None:
        self._backlogs.pop(lane, None)
        if carried is not None and self._head:
            self._backlogs[lane].rows = [carried.view(np.float32)[None]]

    def _take(self, lane: int) -> tuple[int, list[int], Rows]:
        backlog = self._backlogs[lane]
        rows = np.concatenate(backlog.rows)
        self._backlogs[lane] = _Backlog([rows[-1:].copy()])
        return backlog.position, backlog.tokens, rows

    def _decode(self, pieces: list[Piece], rows: Rows) -> Rows:
        if self._head:
            return self._context.decode(pieces, rows)
        known = [[t if t < self._tokens else 0 for t in piece.tokens] for piece in pieces]
        return self._context.decode(
            [p._replace(tokens=t) for p, t in zip(pieces, known, strict=True)]
        )

    def _is_likely(self, logits: Rows, token: int) -> bool:
        if not self._least_likely:
            return True
        return bool(np.exp(logits - logits[token]).sum() * self._least_likely <= 1)


def _after(piece: Piece, token: int) -> Piece:
    return Piece(piece.sequence, piece.position + len(piece.tokens), [token], 1)
