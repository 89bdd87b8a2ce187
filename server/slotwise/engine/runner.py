"""Runs the scheduler's batches: decode, sample, and roll back the rejected part of each draft."""

import logging
import time
from typing import NamedTuple

from slotwise.backend.context import Rows
from slotwise.backend.memory import Bytes
from slotwise.core.errors import RequestError
from slotwise.core.events import Failed
from slotwise.core.stats import Stats
from slotwise.engine.generator import TokenGenerator
from slotwise.engine.loading import LoadedModel
from slotwise.engine.request import Request
from slotwise.engine.scheduler import Batch, Output, Scheduled

log = logging.getLogger(__name__)


class PendingBatch(NamedTuple):
    batch: Batch
    states: list[Bytes | None]  # for each item, the state to roll back to, if it needs a copy
    started: float


class Runner:
    def __init__(self, loaded: LoadedModel, totals: Stats) -> None:
        self._context, self._memory = loaded.context, loaded.memory.main
        self._costs, self._speculator, self._totals = loaded.costs, loaded.speculator, totals
        self.generators: dict[Request, TokenGenerator] = {}  # a request without one only prefills

    def submit(self, batch: Batch) -> PendingBatch:
        """Returns while the device works. Until `collect`, nothing else may use the context."""
        states = []
        for _, item, draft, _ in batch:  # a recurrent state cannot take back a long draft
            deep = self._memory.recurrent and len(draft) > self._context.rollback
            states.append(self._memory.state(item.seq_id) if deep else None)
        started = time.perf_counter()
        self._context.submit([each.item for each in batch])
        return PendingBatch(batch, states, started)

    def collect(self, pending: PendingBatch) -> list[Output]:
        """Copy no state before this returns: that could disturb a neighbour's rollback."""
        batch, states, started = pending
        logits = self._context.collect()
        self._account(batch, time.perf_counter() - started)
        outputs, row = [], 0
        for each, state in zip(batch, states, strict=True):
            outputs.append(self._verify(each, logits[row : row + each.item.outputs], state))
            row += each.item.outputs
        items, kept = [each.item for each in batch], [output.n_kept for output in outputs]
        for drafter in self._speculator.drafters:
            drafter.observe(items, kept)
        return outputs

    def _verify(self, scheduled: Scheduled, logits: Rows, state: Bytes | None) -> Output:
        request, item, draft, samples = scheduled
        if not item.outputs:
            return Output(len(item.tokens))
        generator, accepted, failure = self.generators[request], 0, None
        known, kept = len(generator.tokens), len(item.tokens)
        try:
            if request.is_scoring:
                generator.score_prompt(item.position, logits)
            if samples:
                accepted = generator.generate(logits[-1 - len(draft) :], draft)
        except Exception as error:
            failure = as_failure(error)
        if accepted < len(draft):
            kept = kept - len(draft) + accepted if state is None else 0
            self._memory.rewind(item.seq_id, item.position + kept, state)
        if draft:
            self._speculator.verified(request, len(draft), accepted)
            self._totals.count_draft(len(draft), accepted)
        self._totals.generated_tokens_total += len(generator.tokens) - known
        return Output(kept, generator.tokens[known:], generator.is_over, failure)

    def _account(self, batch: Batch, seconds: float) -> None:
        width, totals = sum([len(each.item.tokens) for each in batch]), self._totals
        self._costs.observe(width, seconds)
        totals.decodes_total += 1
        for request, item, _, _ in batch:
            if item.position < request.n_prompt:
                read = min(item.end, request.n_prompt) - item.position
                totals.prompt_tokens_total += read
                totals.prompt_seconds_total += seconds * read / width
        if log.isEnabledFor(logging.DEBUG):
            shape = " ".join(f"{len(item.tokens)}@{item.position}" for _, item, _, _ in batch)
            log.debug("decoded %s in %.1f ms", shape, 1000 * seconds)


def as_failure(error: Exception) -> Failed:
    """One request's trouble, which must not touch its neighbours."""
    if isinstance(error, RequestError):
        return Failed(error.message, error.status)
    log.error("a reply failed", exc_info=error)
    return Failed(f"the reply failed: {type(error).__name__}: {error}")
