"""Is a model's output sane? It reads a fixed text, and its predictions are judged."""

import logging
from typing import NamedTuple

import numpy as np

from slotwise.backend.context import BatchItem, Context, Rows
from slotwise.backend.memory import Memory
from slotwise.core.errors import StartupError

log = logging.getLogger(__name__)

# It opens with what any model can continue, whatever it was tuned for.
TEXT = (
    "one, two, three, four, five, six, seven, eight, nine, ten, eleven, twelve. "
    "The ferry leaves the harbour at seven in the morning and reaches the island an hour later. "
    "In winter it carries mostly mail, milk and bread, but in summer the deck is full of people "
    "with bicycles. If the wind is too strong, the captain waits until the sea is calm again."
)
NOISE_RANK = 0.1  # a guess ranks the true token at 0.5 of the vocabulary, a model at about 0
TOLERANCE = 0.1  # nats of divergence from the CPU


class Predictions(NamedTuple):
    """Logits by the two kinds of kernel: those for batches, and those for single tokens."""

    batched: Rows
    stepped: Rows
    truth: list[int]  # the token that followed each row

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(rows.max(axis=1)).all() for rows in (self.batched, self.stepped))

    @property
    def is_noise(self) -> bool:
        """By rank, because sound chat models can have any perplexity on plain text."""
        rows = np.concatenate([self.batched, self.stepped])
        ranks = (rows >= rows[np.arange(len(rows)), self.truth, None]).mean(axis=1)
        kinds = np.split(ranks, [len(self.batched)])
        return any(np.median(kind) > NOISE_RANK for kind in kinds)

    def divergence(self, reference: "Predictions") -> float:
        """The mean Kullback-Leibler divergence, for the kind of kernel that is further off."""
        batched = _divergence(reference.batched, self.batched)
        return max(batched, _divergence(reference.stepped, self.stepped))


def read(context: Context, batched: int, stepped: int) -> Predictions:
    """Takes sequence 0, and leaves it empty."""
    tokens = context.model.vocabulary.tokenize(TEXT, add_special=True)[: batched + stepped + 1]
    batched = len(tokens) - 1 - stepped
    for start in range(0, batched, context.n_batch):
        chunk = tokens[start : min(start + context.n_batch, batched)]
        outputs = min(context.outputs, len(chunk))
        rows = context.decode([BatchItem(0, start, chunk, outputs)]).copy()
    steps = [
        context.decode([BatchItem(0, position, [tokens[position]], 1)]).copy()
        for position in range(batched, batched + stepped)
    ]
    Memory(context).clear(0)
    return Predictions(rows, np.concatenate(steps), tokens[batched + 1 - len(rows) :])


def warm_up(context: Context) -> None:
    """Run both kinds of kernel once, so that a broken model or build shows before any reply."""
    reading = read(context, batched=16, stepped=3)
    where = ", ".join(context.model.devices)
    advice = "`slotwise doctor` tells a damaged file from a faulty device"
    if not reading.is_finite:
        raise StartupError(f"the model computes NaN on {where}; {advice}")
    if reading.is_noise:
        log.warning("the model's output on %s looks like noise; %s", where, advice)


def _divergence(reference: Rows, other: Rows) -> float:
    p, q = _log_softmax(reference), _log_softmax(other)
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())


def _log_softmax(rows: Rows) -> Rows:
    shifted: Rows = np.maximum(rows - rows.max(axis=1, keepdims=True), -100)  # bans are -inf
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted
