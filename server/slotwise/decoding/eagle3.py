"""EAGLE3: a head in a file of its own, which reads three of the model's layers."""

from collections.abc import Sequence

from slotwise.backend.context import Context, Rows
from slotwise.backend.features import FeatureBatch, Features
from slotwise.decoding.draft_model import HeadDrafter


class Eagle3Drafter(HeadDrafter):
    """It was trained with each cell one position earlier, which RoPE cannot tell. Here a cell
    stands at its token's position, so that the cache can move it with the model's.
    """

    name = "EAGLE3 head"
    first_cell = 1  # the first token has no row before it
    catches_up_while_drafting = False  # its graph yields logits for every token or none

    def __init__(self, context: Context, main: Context, depth: int, layers: Sequence[int]) -> None:
        self._features = Features(main, layers, hidden_last=True)
        self._batch = FeatureBatch(context)
        super().__init__(context, main, depth, self._features.width)

    def _observed(self) -> Rows:
        return self._features.read()

    def _inputs(self, rows: Rows) -> Rows:
        return self._batch.fuse(rows)
