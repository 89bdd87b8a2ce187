"""The engine's step: admit, draft, plan, then for each call decode, sample and take back.

Between steps, every running lane holds exactly its request's first `lane.length` tokens.
"""

import logging
import time
from collections.abc import Callable
from itertools import cycle

from slotwise.backend.context import Piece, Rows
from slotwise.backend.memory import Bytes
from slotwise.cache import marks
from slotwise.core.errors import RequestError
from slotwise.core.events import Event, Failed
from slotwise.core.stats import SlotStats, Stats
from slotwise.decoding.costs import Costs
from slotwise.engine import scheduler
from slotwise.engine.admission import Admission
from slotwise.engine.chores import advance
from slotwise.engine.drafts import Drafts
from slotwise.engine.loading import Parts
from slotwise.engine.messages import Job
from slotwise.engine.scheduler import Call
from slotwise.engine.sequence import Sequence

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, parts: Parts, before_call: Callable[[float], None] = lambda _: None) -> None:
        """`before_call` hears how many seconds the model is about to take."""
        self.parts, self.prefixes = parts, parts.prefixes
        self.admission = Admission(parts.prefixes, parts.settings, parts.served.slots)
        self.events: list[tuple[int, Event]] = []  # for the caller to take
        self.urgent = False  # whether they hold a reply's first token or its end
        self._before_call = before_call
        self._context = context = parts.context
        self._memory = parts.prefixes.memories.main
        self._limits = scheduler.Limits(
            self._memory.longest_call, context.n_ubatch, context.outputs, self._memory.recurrent
        )
        self._costs, self._totals = Costs(), Stats()
        self._drafts = Drafts(parts, self._costs, self._totals)
        self._sequences: dict[int, Sequence] = {}
        self._oldest_first = cycle([False, False, False, True])
        self._may_admit = False  # whether anything has changed that a waiting request cares about

    @property
    def is_busy(self) -> bool:
        return bool(self._sequences)

    def submit(self, id: int, job: Job) -> None:
        try:
            self.enqueue(self.sequence(id, job))
        except Exception as error:
            self.events.append((id, _failure(error)))

    def sequence(self, id: int, job: Job) -> Sequence:
        parts, reply = self.parts, self.parts.replies.start(job.reply)
        vocabulary = self._context.model.vocabulary
        return Sequence(id, job, reply, vocabulary, parts.served.n_ctx, parts.speculation)

    def enqueue(self, sequence: Sequence) -> None:
        self._sequences[sequence.id] = sequence
        self.admission.enqueue(sequence)
        self._may_admit = True

    def cancel(self, id: int) -> None:
        if sequence := self._sequences.pop(id, None):
            self.admission.remove(sequence)
            self._may_admit = self.urgent = True

    def cancel_all(self) -> None:
        for id in list(self._sequences):
            self.cancel(id)

    def step(self) -> bool:
        """Returns whether anything was done; if not, the engine only waits."""
        worked, started = self._may_admit, time.perf_counter()
        if self._may_admit:
            self._may_admit = False
            self.admission.admit()
        for sequence in [each for each in self.admission.running if each.filling]:
            worked = True
            self._fill(sequence, started + scheduler.PACED)
        calls = self._plan()
        streams = sum([each.generated > 0 for each in self.admission.running])
        for call in calls:
            self._run(call)
        if calls:
            self._totals.generated_seconds_total += streams * (time.perf_counter() - started)
        return self.prefixes.tend() or worked or bool(calls) or self._may_admit

    def stats(self) -> Stats:
        stats, lanes, store = self._totals, self.prefixes.lanes, self.prefixes.store
        stats.slots = [
            slot.sequence.stats() if slot.sequence else SlotStats(slot.id)
            for slot in self.admission.slots
        ]
        stats.waiting = len(self.admission.waiting)
        stats.pool_used_tokens, stats.pool_active_tokens = lanes.used, lanes.active
        stats.cache_ram_bytes, stats.cache_disk_bytes = store.ram_bytes, store.disk_bytes
        return stats

    def _fill(self, sequence: Sequence, deadline: float) -> None:
        """Load its cached prefix, for as long as a chunk of prompt may take."""
        assert sequence.filling is not None
        if not sequence.lane.whole:
            self._before_call(scheduler.PACED)
        if (reused := advance(sequence.filling, deadline)) is None:
            return
        sequence.filling, sequence.peak = None, 0
        length = sequence.lane.length
        # A lane that simply goes on has no checkpoint here, to stand in for marks close by.
        near = [lasting for at, lasting in sequence.marks.items() if 0 <= at - length < marks.NEAR]
        if near and length:
            self._checkpoint(sequence, any(near))
        sequence.marks = marks.ahead(sequence.marks, length)
        self._may_admit = True
        if sequence.cached is None and not sequence.held:
            sequence.start(self.events)
            for tier, tokens in reused.items():
                totals = self._totals.reused_tokens_total
                totals[tier] = totals.get(tier, 0) + tokens
            self._end_if_over(sequence)

    def _plan(self) -> list[Call[Sequence]]:
        """The calls of this step, with room in the pool for all of them."""
        running = self.admission.running
        ready = [each for each in running if not each.filling and each.reply.ready]
        if streams := [each for each in ready if _is_draftable(each)]:
            self._drafts.propose(streams)
        oldest_first = next(self._oldest_first)
        while True:
            calls = scheduler.plan(
                ready, self._limits, self._costs, oldest_first, len(ready) < len(running)
            )
            cells = sum([count + len(each.draft) for call in calls for each, count in call])
            if self.prefixes.make_room(cells):
                return calls
            if any(each.draft for each in ready):
                for each in ready:
                    each.draft = []
                continue
            youngest = next(each for each in reversed(running) if not (each.held and not each.gap))
            self.admission.pause(youngest)
            self._totals.pauses_total += 1
            self._may_admit = True
            ready = [each for each in ready if each is not youngest]

    def _run(self, call: Call[Sequence]) -> None:
        pieces, states, width = [], [], 0
        for sequence, count in call:
            lane, draft = sequence.lane, sequence.draft
            tokens = sequence.tokens[lane.length : lane.length + count]
            tokens.extend(draft)
            predicts = lane.length + count == len(sequence.tokens) and not sequence.is_over
            pieces.append(Piece(lane.id, lane.length, tokens, 1 + len(draft) if predicts else 0))
            # A recurrent state cannot take back a long draft, so it is saved beforehand.
            deep = self._memory.recurrent and len(draft) > self._context.rollback
            states.append(self._memory.state(lane.id) if deep else None)
            width += len(tokens)
        self._before_call(self._costs(width))
        started = time.perf_counter()
        logits = self._context.decode(pieces)
        seconds = time.perf_counter() - started
        self._costs.observe(width, seconds)
        if log.isEnabledFor(logging.DEBUG):
            shape = " ".join(f"{len(piece.tokens)}@{piece.position}" for piece in pieces)
            log.debug("decoded %s in %.1f ms", shape, 1000 * seconds)
        self._totals.decodes_total += 1
        self._totals.busy_slots_total += len(self.admission.running)

        follower = self.parts.follower
        hidden = self._context.hidden() if follower and follower.reads_hidden else None
        row = output = 0
        failures: dict[Sequence, Failed] = {}
        for (sequence, _), piece, state in zip(call, pieces, states, strict=True):
            if piece.position < sequence.n_prompt:
                read = min(len(piece.tokens), sequence.n_prompt - piece.position)
                self._totals.prompt_tokens_total += read
                self._totals.prompt_seconds_total += seconds * read / width
            known = len(sequence.tokens)
            try:
                accepted = self._verify(sequence, logits[output : output + piece.outputs])
            except Exception as error:
                accepted, failures[sequence] = 0, _failure(error)
            self._totals.generated_tokens_total += len(sequence.tokens) - known
            kept = self._commit(sequence, piece, accepted, state)
            if follower and kept:
                rows = None if hidden is None else hidden[row : row + kept]
                follower.follow(piece.sequence, piece.position, piece.tokens[:kept], rows)
            row, output = row + len(piece.tokens), output + piece.outputs
        # Only now may states be copied: that could disturb a neighbour's rollback.
        for sequence, _ in call:
            self._follow_up(sequence, failures.get(sequence))

    def _verify(self, sequence: Sequence, logits: Rows) -> int:
        """Generate for as long as the draft agrees with what is generated. Returns how long."""
        tokens, draft = sequence.tokens, sequence.draft
        first = len(tokens)
        if len(logits) and not sequence.generated:
            sequence.report_progress(sequence.n_prompt, self.events)
            self.urgent = True
        for index in range(len(logits)):
            if len(tokens) == first + index:  # or else this token was forced, and is there
                sequence.extend(logits[index], self.events)
            if index == len(draft) or tokens[first + index] != draft[index]:
                return index
            if sequence.is_over and len(tokens) == first + index + 1:
                return index + 1
        return 0

    def _commit(self, sequence: Sequence, piece: Piece, accepted: int, state: Bytes | None) -> int:
        """Take back the rejected part of a draft. Returns how many of the piece's tokens stay."""
        kept = len(piece.tokens)
        if draft := sequence.draft:
            if accepted < len(draft):
                kept = kept - len(draft) + accepted if state is None else 0
                self._memory.rewind(piece.sequence, piece.position + kept, state)
            self._drafts.verified(sequence, accepted)
            sequence.draft = []
        sequence.lane.length += kept
        return kept

    def _follow_up(self, sequence: Sequence, failure: Failed | None) -> None:
        lane = sequence.lane
        if failure:
            self.events.append((sequence.id, failure))
            if failure.status >= 500:  # its cells may be what is wrong
                self.prefixes.empty(lane)
            self.cancel(sequence.id)
            return
        if sequence.marks and lane.length in sequence.marks:
            self._checkpoint(sequence, sequence.marks.pop(lane.length))
            self._may_admit = True
        if sequence.awaited and lane.length >= sequence.awaited:
            sequence.awaited, self._may_admit = 0, True
        if not sequence.generated:
            sequence.report_progress(lane.length, self.events)
        self._end_if_over(sequence)

    def _checkpoint(self, sequence: Sequence, lasting: bool) -> None:
        if self.parts.settings.ctx_checkpoints != 0:
            self.prefixes.checkpoint(sequence.lane, lasting, time.time())

    def _end_if_over(self, sequence: Sequence) -> None:
        read = sequence.generated or sequence.lane.length == sequence.n_prompt
        if sequence.is_over and read and not sequence.held:
            self._totals.longest_sequence = max(self._totals.longest_sequence, len(sequence.tokens))
            try:
                ending = sequence.ending()
            except Exception as error:
                ending = [_failure(error)]
            self.events += [(sequence.id, event) for event in ending]
            self.cancel(sequence.id)


def _is_draftable(sequence: Sequence) -> bool:
    last = len(sequence.tokens) - 1
    return sequence.lane.length == last >= sequence.n_prompt and not sequence.marks


def _failure(error: Exception) -> Failed:
    """One request's trouble, which must not touch its neighbours."""
    if isinstance(error, RequestError):
        return Failed(error.message, error.status)
    log.error("a reply failed", exc_info=error)
    return Failed(f"the reply failed: {type(error).__name__}: {error}")
