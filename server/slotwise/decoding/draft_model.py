"""Drafters that run a second context beside the main one: a small model, or a head.

That context catches up lazily, when it is asked for a draft or for its memory, so it costs little
while it is not used.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from slotwise.backend.buffers import Bytes
from slotwise.backend.context import BatchItem, Context, Rows
from slotwise.backend.memory import Memory, Snapshot
from slotwise.decoding.sampler import best_tokens
from slotwise.decoding.speculation import DraftStep

_MOST_BEHIND = 64  # tokens
_HEAD_BATCH = 256  # tokens, which attend to each other in vain


@dataclass(slots=True)
class _Backlog:
    # Together one row longer than the tokens: the last goes with the token to come.
    rows: list[Rows]
    tokens: list[int] = field(default_factory=list)
    position: int = 0  # of the first token


class ContextDrafter:
    """A `Drafter` whose memory, if it has any, the cache moves with the model's."""

    name: str
    depth: int
    memory: Memory | None = None

    def observe(self, items: Sequence[BatchItem], kept: Sequence[int]) -> None:
        raise NotImplementedError

    def drafting(self, weighed: bool) -> AbstractContextManager[DraftStep]:
        raise NotImplementedError

    def catch_up(self, seq_id: int) -> None:
        """Bring a sequence's cells level with the model's."""

    def carried(self, seq_id: int) -> Bytes:
        """What belongs to a sequence's newest position, like a state."""
        return np.empty(0, np.uint8)

    def restart(self, seq_id: int, carried: Bytes | None = None) -> None:
        """The sequence's memory has been cleared, or restored with what was carried."""


class ModelDrafter(ContextDrafter):
    """A small model. Its inputs are tokens alone, so its rows have no columns."""

    name = "draft model"
    memory: Memory
    catches_up_while_drafting = True  # in the first step, which saves a batch

    def __init__(self, context: Context, main: Context, depth: int, width: int = 0) -> None:
        self.memory, self.depth = Memory(context), depth
        self._context, self._main = context, main
        # Models of one family pad their vocabularies differently.
        self._n_vocab = min(context.model.vocabulary.size, main.model.vocabulary.size)
        no_row = np.zeros((1, width), np.float32)
        self._backlogs: dict[int, _Backlog] = defaultdict(lambda: _Backlog([no_row]))

    def observe(self, items: Sequence[BatchItem], kept: Sequence[int]) -> None:
        for item, count in zip(items, kept, strict=True):
            backlog = self._backlogs[item.seq_id]
            if not backlog.tokens:
                backlog.position = item.position
            backlog.tokens += item.tokens[:count]
            if len(backlog.tokens) >= _MOST_BEHIND:
                self.catch_up(item.seq_id)

    @contextmanager
    def drafting(self, weighed: bool) -> Iterator[DraftStep]:
        starts: dict[int, tuple[int, Snapshot | None]] = {}
        ends: dict[int, int] = {}  # of each sequence's item in the last batch

        def step(inputs: Mapping[int, tuple[int, int]]) -> list[tuple[int, float]]:
            if starts:
                items = [BatchItem(id, at, [token], 1) for id, (at, token) in inputs.items()]
                rows = self._own_rows([ends[id] - 1 for id in inputs])
            else:
                items, rows = self._with_backlogs(inputs)
                for id, (at, _) in inputs.items():
                    starts[id] = at, self.memory.snapshot(id) if self.memory.stateful else None
            end = 0
            for item in items:
                ends[item.seq_id] = end = end + len(item.tokens)
            return best_tokens(self._decode(items, rows)[:, : self._n_vocab], weighed)

        yield step
        for id, (position, snapshot) in starts.items():
            self.memory.rewind(id, position, snapshot)

    def catch_up(self, seq_id: int) -> None:
        position, tokens, rows = self._take(seq_id)
        for at in range(0, len(tokens), size := self._context.n_ubatch):
            self._decode([BatchItem(seq_id, position + at, tokens[at : at + size])], rows)

    def carried(self, seq_id: int) -> Bytes:
        return self._backlogs[seq_id].rows[-1][-1:].view(np.uint8).flatten()

    def restart(self, seq_id: int, carried: Bytes | None = None) -> None:
        self._backlogs.pop(seq_id, None)
        if carried is not None and len(carried):
            self._backlogs[seq_id].rows = [carried.view(np.float32)[None]]

    def _with_backlogs(self, inputs: Mapping[int, tuple[int, int]]) -> tuple[list[BatchItem], Rows]:
        behind = sum([len(self._backlogs[id].tokens) + 1 for id in inputs])
        can_share_batch = self.catches_up_while_drafting and not self.memory.stateful
        items, rows = [], []
        for id, (position, newest) in inputs.items():
            if not can_share_batch or behind > self._context.n_batch:
                self.catch_up(id)
            _, tokens, observed = self._take(id)
            rows.append(self._inputs(observed))
            items.append(BatchItem(id, position - len(tokens), [*tokens, newest], 1))
        return items, np.concatenate(rows)

    def _take(self, seq_id: int) -> tuple[int, list[int], Rows]:
        backlog = self._backlogs[seq_id]
        rows = np.concatenate(backlog.rows)
        self._backlogs[seq_id] = _Backlog([rows[-1:].copy()])
        return backlog.position, backlog.tokens, rows

    def _inputs(self, rows: Rows) -> Rows:
        """What the context reads, for rows that were observed."""
        return rows

    def _decode(self, items: list[BatchItem], rows: Rows) -> Rows:
        def known(item: BatchItem) -> BatchItem:
            return replace(item, tokens=[it if it < self._n_vocab else 0 for it in item.tokens])

        return self._context.decode([known(item) for item in items])

    def _own_rows(self, indices: list[int]) -> Rows:
        """What the context's last batch left at these tokens, for the next step to read."""
        return np.empty((len(indices), 0), np.float32)


class HeadDrafter(ModelDrafter):
    """One layer, which reads each token with a row that the model left at the position before."""

    first_cell = 0  # its position

    def __init__(self, context: Context, main: Context, depth: int, width: int) -> None:
        super().__init__(context, main, depth, width)
        context.keep_hidden()

    def observe(self, items: Sequence[BatchItem], kept: Sequence[int]) -> None:
        hidden, row = self._observed(), 0
        for item, count in zip(items, kept, strict=True):
            if count:
                self._backlogs[item.seq_id].rows.append(hidden[row : row + count])
            row += len(item.tokens)
        super().observe(items, kept)

    def catch_up(self, seq_id: int) -> None:
        """A head has one layer, so its cells do not depend on attention. Computed apart from the
        sequence, they cost the same at any depth.
        """
        position, tokens, rows = self._take(seq_id)
        first, size = max(0, self.first_cell - position), min(self._context.n_ubatch, _HEAD_BATCH)
        for at in range(first, len(tokens), size):
            item = BatchItem(self.memory.scratch, position + at, tokens[at : at + size])
            self._decode([item], self._inputs(rows[at : at + len(item.tokens)]))
            self.memory.share(item.seq_id, seq_id, item.position, item.end)
            self.memory.clear(item.seq_id)

    def _observed(self) -> Rows:
        """A row for each token of the model's last batch."""
        raise NotImplementedError

    def _decode(self, items: list[BatchItem], rows: Rows) -> Rows:
        return self._context.decode(items, rows)

    def _own_rows(self, indices: list[int]) -> Rows:
        return self._context.hidden().take(indices, axis=0)


class MtpDrafter(HeadDrafter):
    """The head that was trained with the model, on its hidden rows."""

    name = "MTP head"

    def __init__(self, context: Context, main: Context, depth: int) -> None:
        super().__init__(context, main, depth, context.input_width)
        main.keep_hidden()

    def _observed(self) -> Rows:
        return self._main.hidden()
