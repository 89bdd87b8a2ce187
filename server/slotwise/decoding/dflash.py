"""DFlash and its variants, which guess a whole block of tokens in one pass.

Their cells are made from the inputs of some of the model's layers, right after each batch. A block
is the newest token and then masks, which all attend to each other and are removed at once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count

import numpy as np
from msgspec.structs import replace

from slotwise.backend.context import BatchItem, Context, Rows
from slotwise.backend.features import FeatureBatch, Features, Placed
from slotwise.backend.memory import Memory
from slotwise.decoding.draft_model import ContextDrafter
from slotwise.decoding.sampler import best_token, best_tokens
from slotwise.decoding.speculation import DraftStep

# From a guess's place in the block and the token before it, to the guess and its probability.
BlockGuesser = Callable[[int, int], tuple[int, float]]


class DFlashDrafter(ContextDrafter):
    name = "DFlash drafter"
    memory: Memory

    def __init__(self, context: Context, main: Context, depth: int, layers: Sequence[int]) -> None:
        self._context, self._metadata = context, context.model.vocabulary.metadata
        context.set_causal(self._metadata.get("dflash.attention.causal") == "true")
        self.memory, self.depth = Memory(context), depth
        self._features, self._batch = Features(main, layers), FeatureBatch(context)
        self._features.keep_on_device(context)
        self._masks = [context.model.vocabulary.mask or 0] * depth

    def observe(self, items: Sequence[BatchItem], kept: Sequence[int]) -> None:
        places, row = [], 0
        for item, n_kept in zip(items, kept, strict=True):
            places += [Placed(row + i, item.seq_id, item.position + i) for i in range(n_kept)]
            row += len(item.tokens)
        self._batch.inject(places, self._features)

    @contextmanager
    def drafting(self, weighed: bool) -> Iterator[DraftStep]:
        blocks: dict[int, BlockGuesser] = {}
        places = count()

        def step(inputs: Mapping[int, tuple[int, int]]) -> list[tuple[int, float]]:
            if (place := next(places)) == 0:
                blocks.update(zip(inputs, self._blocks(inputs), strict=True))
            return [blocks[id](place, token) for id, (_, token) in inputs.items()]

        yield step

    def _blocks(self, inputs: Mapping[int, tuple[int, int]]) -> Iterator[BlockGuesser]:
        items = [BatchItem(id, at, [token, *self._masks]) for id, (at, token) in inputs.items()]
        at_once = min(self._context.n_ubatch, self._context.outputs) // len(items[0].tokens)
        for at in range(0, len(items), at_once):
            blocks = self._decode(items[at : at + at_once])
            for item in items[at : at + at_once]:
                self.memory.rewind(item.seq_id, item.position)
            yield from blocks

    def _decode(self, items: list[BatchItem]) -> list[BlockGuesser]:
        return [_fixed(best_tokens(rows[1:])) for rows in self._logits(items)]

    def _logits(self, items: list[BatchItem]) -> list[Rows]:
        """The graph yields logits for every token or none."""
        rows = self._context.decode([replace(item, outputs=len(item.tokens)) for item in items])
        return np.split(rows, len(items))


class DSparkDrafter(DFlashDrafter):
    """Each guess leans on the one before. It may have a head that says how sure each is."""

    name = "DSpark drafter"

    def __init__(self, context: Context, main: Context, depth: int, layers: Sequence[int]) -> None:
        super().__init__(context, main, depth, layers)
        # Usually the newest token's own row is the first guess.
        self._first = int(self._metadata.get("dflash.sample_from_anchor") == "false")
        self._masks = self._masks[: depth - 1 + self._first]
        self._has_confidence = context.model.transcript.mentions("loading tensor conf_proj.weight")
        if self._has_confidence:
            context.keep_hidden()

    def _decode(self, items: list[BatchItem]) -> list[BlockGuesser]:
        blocks = [best_tokens(rows) for rows in self._logits(items)]
        if self._has_confidence:
            confidences = iter(self._context.hidden()[:, 0].tolist())
            blocks = [[(token, next(confidences)) for token, _ in block] for block in blocks]
        return [_fixed(block[self._first :]) for block in blocks]


class DFlash2Drafter(DFlashDrafter):
    """It yields a few candidates for each place, and a score for each pair of neighbours."""

    name = "DFlash2 drafter"

    def __init__(self, context: Context, main: Context, depth: int, layers: Sequence[int]) -> None:
        super().__init__(context, main, depth, layers)
        self._top_k = int(self._metadata["dflash.selector_top_k"])
        context.keep_hidden()

    def _decode(self, items: list[BatchItem]) -> list[BlockGuesser]:
        self._context.decode(items)
        return [self._walk(rows[1:]) for rows in np.split(self._context.hidden(), len(items))]

    def _walk(self, lattice: Rows) -> BlockGuesser:
        k = self._top_k
        candidates, scores = lattice[:, :k], lattice[:, k : k + k * k].reshape(-1, k, k)

        def guess(place: int, before: int) -> tuple[int, float]:
            # The lookup may have put a token there that is no candidate; any row then does.
            previous = int((candidates[place - 1] == before).argmax()) if place else 0
            choice, probability = best_token(scores[place, previous])
            return int(candidates[place, choice]), probability

        return guess


def _fixed(guesses: list[tuple[int, float]]) -> BlockGuesser:
    return lambda place, _: guesses[place]
