"""The engine's step: schedule, submit, collect, update. Requests go in, and events come out."""

import time
from collections.abc import Callable

from slotwise.core.events import Event, Failed
from slotwise.core.stats import SlotStats, Stats
from slotwise.engine.batching import PACED, BatchLimits
from slotwise.engine.generator import TokenGenerator
from slotwise.engine.images import ImageEncoder
from slotwise.engine.loading import LoadedModel
from slotwise.engine.messages import Job
from slotwise.engine.request import Request, Status
from slotwise.engine.runner import Runner, as_failure
from slotwise.engine.scheduler import Batch, Output, Scheduler, Slot


class EngineCore:
    def __init__(
        self, loaded: LoadedModel, before_wait: Callable[[float], None] = lambda _: None
    ) -> None:
        """`before_wait` hears how many seconds the engine is about to spend on one thing."""
        self._loaded, self._before_wait, self._totals = loaded, before_wait, Stats()
        self._cache, self._speculator = loaded.cache, loaded.speculator
        context, memory = loaded.context, loaded.memory.main
        self._images = loaded.images
        limits = BatchLimits(
            memory.max_batch,
            context.n_ubatch,
            context.outputs,
            memory.recurrent,
            whole_tiles=bool(self._images and not self._images.is_causal),
            converts=context.converts_if_wide,
            drains=context.pipelined and loaded.drafts.reads_model,
        )
        n_slots = loaded.served.slots
        self.scheduler = Scheduler(loaded.cache, loaded.settings, n_slots, limits, loaded.costs)
        self._runner = Runner(loaded, self._totals)
        self._generators = self._runner.generators
        self._requests: dict[int, Request] = {}  # those of clients
        self.events: list[tuple[int, Event]] = []  # for the caller to take
        self.urgent = False  # whether they hold a reply's first token or its end

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, id: int, job: Job) -> None:
        try:
            self._loaded.context.model.vocabulary.check(job.prompt.text_tokens)
            request = Request(id, job, self._loaded.served.n_ctx)
            self._loaded.adapters.require(request.adapters)
        except Exception as error:
            self.events.append((id, as_failure(error)))
        else:
            self._requests[id] = request
            self.scheduler.add(request)

    def cancel(self, id: int) -> None:
        if request := self._requests.get(id):
            self._finish(request)

    def cancel_all(self) -> None:
        for request in [*self.scheduler.waiting, *self.scheduler.running]:
            self._finish(request)

    def step(self) -> bool:
        """Returns whether anything was done; if not, the engine only waits."""
        scheduler, runner, started = self.scheduler, self._runner, time.perf_counter()
        if changed := scheduler.may_admit:
            self._admit()
        if scheduler.loads:
            self._load()
        encoding = self._encode(self._images) if self._images else []
        blocked = [each for each, it in self._generators.items() if not it.reply.ready]
        if self._loaded.adapters.files:
            scheduler.take_turns(blocked, encoding)
        streams = scheduler.draftable() if self._speculator.takes_turn() else []
        drafts = self._speculator.propose(streams, self._cache.make_room) if streams else {}
        batches = scheduler.schedule(drafts, blocked, encoding)
        n_streams = len([each for each in scheduler.running if each.n_generated])
        for batch in batches:
            seconds = self._loaded.costs(sum([len(it.item.tokens) for it in batch]))
            self._before_wait(runner.blocking * seconds)
            pending = runner.submit(batch)
            self._before_wait((1 - runner.blocking) * seconds)  # events leave while a GPU works
            outputs = runner.collect(pending)
            scheduler.update(batch, outputs)
            self._report(batch, outputs)
            if any(output.failure for output in outputs):
                self._loaded.replies.forget_grammars()
        if batches:
            self._totals.generated_seconds_total += n_streams * (time.perf_counter() - started)
        return self._cache.write_back() or changed or bool(batches) or scheduler.may_admit

    def stats(self) -> Stats:
        stats = self._totals
        stats.slots = [self._slot_stats(slot) for slot in self.scheduler.slots]
        stats.waiting = len(self.scheduler.waiting)
        stats.preemptions_total = self.scheduler.n_preemptions
        self._cache.report(stats)
        if self._images:
            self._images.report(stats)
        return stats

    def _admit(self) -> None:
        for request in self.scheduler.admit():
            if request.id not in self._requests or request in self._generators:
                continue  # it has no client, or is back from a preemption
            try:
                self._generators[request] = TokenGenerator(request, self._loaded)
            except Exception as error:
                self.events.append((request.id, as_failure(error)))
                self._finish(request)

    def _load(self) -> None:
        """Load cached prefixes, and start the replies of those that are complete."""
        if self.events and any(request.sequence.loading for request in self.scheduler.loads):
            self._before_wait(PACED)
        for request in self.scheduler.load():
            if generator := self._generators.get(request):
                if not generator.has_started:
                    self._totals.count_reused(request.reused)
                    generator.start(request.reused.total())
                self._flush(request)  # the cache may have held all that was asked for

    def _encode(self, images: ImageEncoder) -> list[Request]:
        """Keep the encoder at work. Returns the requests that must wait for it."""
        running = self.scheduler.running
        with_images = [it for it in running if it.has_tiles_left and it.status is Status.RUNNING]
        images.prepare(with_images)
        waiting = []
        for request in with_images:
            try:
                if request.is_at_tile and not images.is_ready(request):
                    waiting.append(request)
            except Exception as error:
                self.events.append((request.id, as_failure(error)))
                self._finish(request)
        return waiting

    def _report(self, batch: Batch, outputs: list[Output]) -> None:
        self._totals.busy_slots_total += len(self.scheduler.running)
        for each, output in zip(batch, outputs, strict=True):
            if generator := self._generators.get(each.request):
                if not generator.tokens and not output.failure:
                    generator.report_progress(each.item.end)
                elif len(output.tokens) == len(generator.tokens):  # these are its first
                    self.urgent = True
                self._flush(each.request, output.failure)

    def _flush(self, request: Request, failure: Failed | None = None) -> None:
        """Pass on a reply's events, and end it if it has failed or is done."""
        generator, done = self._generators[request], request.is_done
        if done and not failure:
            self._totals.longest_sequence = max(self._totals.longest_sequence, len(request.tokens))
            try:
                generator.finish()
            except Exception as error:
                generator.events.append(as_failure(error))
        if failure:
            generator.events.append(failure)
        self.events += [(request.id, event) for event in generator.events]
        generator.events.clear()
        if done or failure:  # after a fault of the server's, its cells may be what is wrong
            self._finish(request, discard=failure is not None and failure.status == 500)

    def _finish(self, request: Request, discard: bool = False) -> None:
        self._requests.pop(request.id, None)
        generator = self._generators.pop(request, None)
        returns = generator is not None and generator.reply.reason == "tool_calls"
        self.scheduler.finish(request, discard, returns)
        self.urgent = True

    def _slot_stats(self, slot: Slot) -> SlotStats:
        if not (request := slot.request):
            return SlotStats(slot.id)
        generator, prompt = self._generators.get(request), request.n_prompt
        cached = generator.n_cached if generator else 0
        computed = max(0, min(request.sequence.n_computed, prompt) - cached)
        most = request.max_length - prompt
        return SlotStats(slot.id, request.id, prompt, cached, computed, request.n_generated, most)
