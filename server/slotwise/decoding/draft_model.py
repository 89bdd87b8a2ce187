"""Drafters that run a second context beside the main one: a small model, or the MTP head.

That context catches up lazily, when it is asked for a draft or for its memory, so it costs little
while it is not used.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from slotwise.backend.context import BatchItem, Context, Rows
from slotwise.backend.memory import Bytes, Memory
from slotwise.decoding.speculation import Draft, Draftable, Drafter

_MOST_BEHIND = 64  # tokens
_HEAD_BATCH = 256  # tokens, which attend to each other in vain


@dataclass(slots=True)
class _Backlog:
    # Together one row longer than the tokens: the last goes with the token to come.
    rows: list[Rows]
    tokens: list[int] = field(default_factory=list)
    position: int = 0  # of the first token


class ModelDrafter(Drafter):
    """A small model. Its inputs are tokens alone, so its rows have no columns."""

    name, batched = "draft model", True

    def __init__(self, context: Context, main: Context, max_length: int, p_min: float) -> None:
        self.memory, self.max_length = Memory(context), max_length
        self._context, self._main, self._p_min = context, main, p_min
        # Models of one family pad their vocabularies differently.
        self._n_vocab = min(context.model.vocabulary.size, main.model.vocabulary.size)
        no_row = np.zeros((1, context.input_width), np.float32)
        self._backlogs: dict[int, _Backlog] = defaultdict(lambda: _Backlog([no_row]))

    def observe(self, items: Sequence[BatchItem], kept: Sequence[int]) -> None:
        for item, count in zip(items, kept, strict=True):
            backlog = self._backlogs[item.seq_id]
            if not backlog.tokens:
                backlog.position = item.position
            backlog.tokens += item.tokens[:count]
            if len(backlog.tokens) >= _MOST_BEHIND:
                self.catch_up(item.seq_id)

    def propose(self, requests: Sequence[Draftable], length: int) -> list[Draft]:
        memory, ids = self.memory, [request.seq_id for request in requests]
        behind = sum(len(self._backlogs[id].tokens) + 1 for id in ids)
        if memory.stateful or behind > self._context.n_batch:
            for id in ids:
                self.catch_up(id)
        states = [memory.state(id) if memory.stateful else None for id in ids]
        items, inputs = [], []
        for id, request in zip(ids, requests, strict=True):
            _, tokens, rows = self._take(id)
            tokens.append(request.tokens[-1])
            items.append(BatchItem(id, len(request.tokens) - len(tokens), tokens, 1))
            inputs.append(rows)
        drafts, rows = {id: Draft([]) for id in ids}, np.concatenate(inputs)
        for steps_left in reversed(range(length)):
            logits = self._decode(items, rows)[:, : self._n_vocab]
            best = logits.argmax(axis=1).tolist()
            going = [i for i, token in enumerate(best) if self._is_likely(logits[i], token)]
            for i in going:
                drafts[items[i].seq_id].tokens.append(best[i])
            if not (going and steps_left):
                break
            rows = self._next_rows(items, going)
            items = [BatchItem(items[i].seq_id, items[i].end, [best[i]], 1) for i in going]
        for id, request, state in zip(ids, requests, states, strict=True):
            memory.rewind(id, len(request.tokens) - 1, state)
        return list(drafts.values())

    def catch_up(self, seq_id: int) -> None:
        position, tokens, rows = self._take(seq_id)
        for at in range(0, len(tokens), size := self._context.n_ubatch):
            self._decode([BatchItem(seq_id, position + at, tokens[at : at + size])], rows)

    def carried(self, seq_id: int) -> Bytes:
        """The row that belongs to a sequence's newest position, like a state."""
        return self._backlogs[seq_id].rows[-1][-1:].view(np.uint8).flatten()

    def restart(self, seq_id: int, carried: Bytes | None = None) -> None:
        self._backlogs.pop(seq_id, None)
        if carried is not None and len(carried):
            self._backlogs[seq_id].rows = [carried.view(np.float32)[None]]

    def _take(self, seq_id: int) -> tuple[int, list[int], Rows]:
        backlog = self._backlogs[seq_id]
        rows = np.concatenate(backlog.rows)
        self._backlogs[seq_id] = _Backlog([rows[-1:].copy()])
        return backlog.position, backlog.tokens, rows

    def _decode(self, items: list[BatchItem], rows: Rows) -> Rows:
        def known(item: BatchItem) -> BatchItem:
            return item._replace(tokens=[it if it < self._n_vocab else 0 for it in item.tokens])

        return self._context.decode([known(item) for item in items])

    def _next_rows(self, items: list[BatchItem], going: list[int]) -> Rows:
        return np.empty((len(going), 0), np.float32)

    def _is_likely(self, logits: Rows, token: int) -> bool:
        return not self._p_min or bool(np.exp(logits - logits[token]).sum() * self._p_min <= 1)


class MtpDrafter(ModelDrafter):
    """The model's own head. It reads each token with the hidden row of the position before."""

    name = "MTP head"

    def __init__(self, context: Context, main: Context, max_length: int, p_min: float) -> None:
        super().__init__(context, main, max_length, p_min)
        main.keep_hidden()
        context.keep_hidden()

    def observe(self, items: Sequence[BatchItem], kept: Sequence[int]) -> None:
        hidden, row = self._main.hidden(), 0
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
        for at in range(0, len(tokens), size := min(self._context.n_ubatch, _HEAD_BATCH)):
            item = BatchItem(self.memory.scratch, position + at, tokens[at : at + size])
            self._decode([item], rows[at : at + len(item.tokens)])
            self.memory.share(item.seq_id, seq_id, item.position, item.end)
            self.memory.clear(item.seq_id)

    def _decode(self, items: list[BatchItem], rows: Rows) -> Rows:
        return self._context.decode(items, rows)

    def _next_rows(self, items: list[BatchItem], going: list[int]) -> Rows:
        ends = list(accumulate(len(item.tokens) for item in items))
        return self._context.hidden().take([ends[i] - 1 for i in going], axis=0)
