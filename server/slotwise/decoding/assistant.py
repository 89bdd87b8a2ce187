"""Gemma 4's assistant: a head that attends to the model's own cells, and so keeps none."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from slotwise.backend.buffers import Bytes
from slotwise.backend.context import BatchItem, Context, Rows
from slotwise.decoding.draft_model import ContextDrafter
from slotwise.decoding.sampler import best_tokens
from slotwise.decoding.speculation import DraftStep


class AssistantDrafter(ContextDrafter):
    name = "assistant"

    def __init__(self, context: Context, main: Context, depth: int) -> None:
        self.depth, self._context, self._main = depth, context, main
        no_row = np.zeros(context.input_width, np.float32)
        self._newest: dict[int, Rows] = defaultdict(lambda: no_row)  # each sequence's hidden row
        # Rows for every token would make a prompt pass through the layers that share their cells.
        main.keep_hidden(outputs_only=True)
        context.keep_hidden()

    def observe(self, items: Sequence[BatchItem], kept: Sequence[int]) -> None:
        hidden, end = self._main.hidden(), 0
        for item, count in zip(items, kept, strict=True):
            end += item.outputs
            if (dropped := len(item.tokens) - count) < item.outputs:
                self._newest[item.seq_id] = hidden[end - 1 - dropped]

    @contextmanager
    def drafting(self, weighed: bool) -> Iterator[DraftStep]:
        """Every token of a draft is read at the position of its first."""
        positions: dict[int, int] = {}
        rows = self._newest.copy()

        def step(inputs: Mapping[int, tuple[int, int]]) -> list[tuple[int, float]]:
            items = [
                BatchItem(id, positions.setdefault(id, position), [token], 1)
                for id, (position, token) in inputs.items()
            ]
            logits = self._context.decode(items, np.stack([rows[id] for id in inputs]))
            rows.update(zip(inputs, self._context.hidden(), strict=True))
            return best_tokens(logits, weighed)

        yield step

    def restart(self, seq_id: int, carried: Bytes | None = None) -> None:
        self._newest.pop(seq_id, None)
