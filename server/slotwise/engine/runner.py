"""Runs the scheduler's batches: decode, sample, and roll back the rejected part of each draft."""

import logging
import time
from typing import NamedTuple

from msgspec.structs import replace

from slotwise.backend.context import BatchItem, Rows
from slotwise.backend.memory import Snapshot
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
    snapshots: list[Snapshot | None]  # for each item
    started: float
    submitted: float
    is_new_mix: bool  # of adapters, so that its time includes reserving the graphs again


class Runner:
    def __init__(self, loaded: LoadedModel, totals: Stats) -> None:
        self._context, self._memory = loaded.context, loaded.memory.main
        self._costs, self._drafter, self._totals = loaded.costs, loaded.speculator.drafter, totals
        self._on_device, self._images = loaded.drafts.snapshots, loaded.images
        self._adapters = loaded.adapters
        self._without_outputs = 0  # batches in a row
        self.blocking = 1.0  # the share of the last pass that `submit` took: all, on a CPU
        self.generators: dict[Request, TokenGenerator] = {}  # a request without one only prefills

    def submit(self, batch: Batch) -> PendingBatch:
        """Returns while the device works. Until `collect`, nothing else may use the context."""
        snapshots = [self._snapshot(each) for each in batch]
        started = time.perf_counter()
        first = batch[0]
        is_new_mix = first.request.adapters != self._adapters.applied
        self._adapters.apply(self._context.pointer, first.request.adapters)
        if self._images and first.request.is_at_tile:
            self._context.submit_tile(self._images.tile(first.request, first.item), _placed(first))
        else:
            self._context.submit([_placed(each) for each in batch])
        return PendingBatch(batch, snapshots, started, time.perf_counter(), is_new_mix)

    def collect(self, pending: PendingBatch) -> list[Output]:
        """Copy no state before this returns: that could disturb a neighbour's rollback."""
        batch, snapshots, started, submitted, is_new_mix = pending
        # Several GPUs work on consecutive chunks at once, so only the first of them is waited for.
        # The time of each later one, and of the batch that ends them, is partly another's.
        before = self._without_outputs if self._context.pipelined else 0
        self._without_outputs = 0 if any(it.item.outputs for it in batch) else before + 1
        logits = self._context.collect(wait=self._without_outputs < 2)
        is_timed = max(before, self._without_outputs) < 2 and not is_new_mix
        self._account(batch, seconds := time.perf_counter() - started, is_timed)
        self.blocking = (submitted - started) / seconds
        outputs, row = [], 0
        for each, snapshot in zip(batch, snapshots, strict=True):
            outputs.append(self._verify(each, logits[row : row + each.item.outputs], snapshot))
            row += each.item.outputs
        if self._drafter:
            self._drafter.observe(
                [_blanked(it.item) for it in batch], [it.n_kept for it in outputs]
            )
        return outputs

    def _snapshot(self, scheduled: Scheduled) -> Snapshot | None:
        """A recurrent state can take back tokens only if the whole item is within its rollback."""
        item, is_long = scheduled.item, len(scheduled.item.tokens) > self._context.rollback + 1
        if not (self._memory.recurrent and scheduled.draft and is_long):
            return None
        started = time.perf_counter()
        snapshot = self._memory.snapshot(item.seq_id, self._on_device)
        self._costs.observe_copy(time.perf_counter() - started)
        return snapshot

    def _verify(self, scheduled: Scheduled, logits: Rows, snapshot: Snapshot | None) -> Output:
        request, item, draft = scheduled.request, scheduled.item, scheduled.draft
        if not item.outputs:
            return Output(len(item.tokens))
        generator, accepted, failure = self.generators[request], 0, None
        known, kept = len(generator.tokens), len(item.tokens)
        try:
            if request.is_scoring:
                generator.score_prompt(item.position, logits)
            if scheduled.samples:
                accepted = generator.generate(logits[-1 - len(draft) :], draft)
        except Exception as error:
            failure = as_failure(error)
        if accepted < len(draft):
            kept = 0 if snapshot else kept - len(draft) + accepted
            self._memory.rewind(item.seq_id, request.positions.at(item.position + kept), snapshot)
        if draft:
            self._totals.count_draft(len(draft), accepted)
        self._totals.generated_tokens_total += len(generator.tokens) - known
        return Output(kept, generator.tokens[known:], generator.has_stopped, failure)

    def _account(self, batch: Batch, seconds: float, is_timed: bool) -> None:
        width, totals = sum([len(each.item.tokens) for each in batch]), self._totals
        if is_timed:
            outputs = sum([it.item.outputs for it in batch])
            self._costs.observe(width, seconds, (len(batch), outputs))
        totals.decodes_total += 1
        for each in batch:
            if (unread := each.request.n_prompt - each.item.position) > 0:
                read = min(len(each.item.tokens), unread)
                totals.prompt_tokens_total += read
                totals.prompt_seconds_total += seconds * read / width
        if log.isEnabledFor(logging.DEBUG):
            shape = " ".join(f"{len(it.item.tokens)}@{it.item.position}" for it in batch)
            log.debug("decoded %s in %.1f ms", shape, 1000 * seconds)


def _placed(scheduled: Scheduled) -> BatchItem:
    """Its item as the model counts: by positions, of which an image has fewer than cells."""
    request, item = scheduled.request, scheduled.item
    if not request.job.prompt.images:
        return item
    return replace(item, position=request.positions.at(item.position))


def _blanked(item: BatchItem) -> BatchItem:
    """As a drafter reads it."""
    return replace(item, tokens=[0] * len(item.tokens)) if item.tokens[0] < 0 else item


def as_failure(error: Exception) -> Failed:
    """One request's trouble, which must not touch its neighbours."""
    if isinstance(error, RequestError):
        return Failed(error.message, error.status)
    log.error("a reply failed", exc_info=error)
    return Failed(f"the reply failed: {type(error).__name__}: {error}")
